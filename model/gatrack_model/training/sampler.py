"""Drawing three views of one object: a template and two searches, the last sometimes empty."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from gatrack.errors import DatasetError
from gatrack.geometry import Box, Point
from gatrack.video import Pixels, read_image
from gatrack_model.crops import warp
from gatrack_model.fast.network import CROP_SIZE
from gatrack_model.training import augment
from gatrack_model.training.augment import Matrix, Sprite
from gatrack_model.training.recipe import Recipe
from gatrack_model.training.sources import Sighting, read_stills, read_tracks

VIEWS = 3
_ABSENT_SHARE = 0.22
_REBOXED_SHARE = 0.3
_MIN_SPRITE_SIZE = 28
_MIRROR = np.diag([-1.0, 1.0])
_CROP = Box(0, 0, CROP_SIZE, CROP_SIZE)
_CROP_SHAPE = (CROP_SIZE, CROP_SIZE, 3)

View = tuple[Pixels, Box | None]
T = TypeVar("T")


class Batch(NamedTuple):
    crops: Tensor  # (objects, VIEWS, CROP_SIZE, CROP_SIZE, 3) uint8
    boxes: Tensor  # (objects, VIEWS, 4) centre and size
    present: Tensor  # (objects, VIEWS) bool


class Batches(Dataset[Batch]):
    """Batch n depends on the seed and n alone, so a resumed run sees what a whole one would."""

    def __init__(self, recipe: Recipe, cache: Path) -> None:
        self._recipe = recipe
        self._draws: list[Callable[[Generator], list[View]]] = []
        self._backgrounds: list[Path] = []
        self._sprites: list[Sighting] = []
        shares = []
        for stills in recipe.stills:
            sightings = read_stills(stills)
            sprites = [s for s in sightings if s.polygons and s.size >= _MIN_SPRITE_SIZE]
            if stills.paste_share and not sprites:
                raise DatasetError(f"{stills.annotations} has no polygons for its paste_share")
            by_category = defaultdict(list)
            for sprite in sprites:
                by_category[sprite.category].append(sprite)
            # Tiny objects are blurred, and the crop around a huge one is mostly padding.
            weights = np.cumsum([min(s.size / 48, 1, 90 / s.size) ** 2 for s in sightings])
            self._draws.append(partial(self._still, sightings, weights / weights[-1]))
            self._draws.append(partial(self._pasted, sprites, by_category))
            shares += [stills.share, stills.paste_share]
            self._sprites += sprites
            self._backgrounds += dict.fromkeys(sighting.image for sighting in sightings)
        for index, sequences in enumerate(recipe.sequences):
            tracks = list(read_tracks(sequences, cache / str(index)))
            self._draws.append(partial(self._filmed, tracks))
            shares.append(sequences.share)
        self._shares = np.array(shares) / sum(shares)

    def __len__(self) -> int:
        return self._recipe.steps

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng((self._recipe.seed, step))
        count = self._recipe.objects_per_step
        views = [view for _ in range(count) for view in self._object(rng)]
        boxes = [(*box.center, box.width, box.height) if box else (0, 0, 1, 1) for _, box in views]
        return Batch(
            torch.from_numpy(np.stack([crop for crop, _ in views])).view(
                count, VIEWS, *_CROP_SHAPE
            ),
            torch.tensor(boxes, dtype=torch.float32).view(count, VIEWS, 4),
            torch.tensor([box is not None for _, box in views]).view(count, VIEWS),
        )

    def _object(self, rng: Generator) -> list[View]:
        views = self._draws[rng.choice(len(self._draws), p=self._shares)](rng)
        palette, mirrored = augment.random_palette(rng), rng.random() < 0.5
        resolution = rng.uniform(0.2, 0.7) if rng.random() < 0.2 else 1
        finished: list[View] = []
        for index, (crop, box) in enumerate(views):
            if box and rng.random() < (0.25 if index else 0.04):
                self._occlude(rng, crop, box)
            own_resolution = rng.uniform(0.25, 0.8) if rng.random() < 0.12 else resolution
            crop = augment.degrade(rng, crop, palette, own_resolution)
            if mirrored:
                crop = np.asarray(cv2.flip(crop, 1), np.uint8)
                box = box._replace(x=CROP_SIZE - box.x - box.width) if box else None
            finished.append((crop, box))
        return finished

    def _still(self, sightings: list[Sighting], shares: Matrix, rng: Generator) -> list[View]:
        sighting = sightings[int(np.searchsorted(shares, rng.random()))]
        image = read_image(sighting.image)
        if rng.random() < _REBOXED_SHARE:
            sighting = _reboxed(rng, sighting)
        return [self._framed(rng, image, sighting, index, 1.0) for index in range(VIEWS)]

    def _filmed(self, tracks: list[list[Sighting]], rng: Generator) -> list[View]:
        track = _pick(rng, tracks)
        first, reach = int(rng.integers(len(track))), _pick(rng, (15, 60, 200))
        nearby = track[max(0, first - reach) : first + reach]
        sightings = [track[first], *(_pick(rng, nearby) for _ in range(VIEWS - 1))]
        return [self._framed(rng, read_image(s.image), s, i, 0.4) for i, s in enumerate(sightings)]

    def _framed(
        self, rng: Generator, image: Pixels, sighting: Sighting, index: int, strength: float
    ) -> View:
        """A view of an object where it was photographed."""
        pose = augment.random_pose(rng, strength)
        if index and rng.random() < 0.2 * strength:
            pose = pose @ _MIRROR
        center, scale = _framing(rng, index)
        if _is_absent(rng, index):
            # Try for a crop of the same scene that just misses the object.
            for _ in range(6):
                away = _around(rng, _CROP.center, rng.uniform(150, 230))
                matrix, box = augment.place(sighting, pose, away, scale)
                x, y = np.linalg.solve(matrix[:, :2], _CROP.center - matrix[:, 2])
                if not box.intersection(_CROP) and 0 < x < image.shape[1] and 0 < y < len(image):
                    return warp(image, matrix, CROP_SIZE), None
        matrix, box = augment.place(sighting, pose, center, scale)
        return warp(image, matrix, CROP_SIZE), box

    def _pasted(
        self, sprites: list[Sighting], by_category: dict[int, list[Sighting]], rng: Generator
    ) -> list[View]:
        """An object that moves against its background, among others of its kind."""
        target = _pick(rng, sprites)
        cutout = augment.cut_out(read_image(target.image), target)
        others = []
        for _ in range(rng.integers(1, 4)):
            other = target if rng.random() < 0.2 else _pick(rng, by_category[target.category])
            if other is not target:
                others.append((augment.cut_out(read_image(other.image), other), other))
            else:
                tint = np.diag(np.exp(rng.permutation([-0.45, 0, 0.3])))
                others.append((augment.recolour(cutout, tint), target))
        scene = read_image(_pick(rng, self._backgrounds))
        views: list[View] = []
        for index in range(VIEWS):
            if index and rng.random() < 0.5:
                scene = read_image(_pick(rng, self._backgrounds))
            crop = _backdrop(rng, scene)
            center, scale = _framing(rng, index)
            for pixels, other in others:
                if rng.random() < 0.7:
                    sprite = _moved(rng, pixels, other, scale * rng.uniform(0.7, 1.3))
                    sprite.paste(crop, _around(rng, center, rng.uniform(30, 110)))
            absent = _is_absent(rng, index)
            box = None if absent else _moved(rng, cutout, target, scale).paste(crop, center)
            views.append((crop, box))
        return views

    def _occlude(self, rng: Generator, crop: Pixels, box: Box) -> None:
        """Hide part of the object. Its box stays whole, as the benchmarks label it."""
        if not self._sprites:
            return
        occluder = _pick(rng, self._sprites)
        cutout = augment.cut_out(read_image(occluder.image), occluder)
        dx, dy = _around(rng, Point(0, 0), rng.uniform(0.4, 0.8))
        center = Point(box.center.x + dx * box.width, box.center.y + dy * box.height)
        _moved(rng, cutout, occluder, rng.uniform(0.6, 1.2)).paste(crop, center)


def _pick(rng: Generator, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]


def _reboxed(rng: Generator, sighting: Sighting) -> Sighting:
    """Users mark parts of objects and draw loose boxes; the network must keep to their choice."""
    box = sighting.box
    left, top, right, bottom = rng.uniform(-0.12, 0.28, 4) * (2 * box[2:])
    part = Box(box.x + left, box.y + top, box.width - left - right, box.height - top - bottom)
    return replace(sighting, box=part, polygons=())


def _is_absent(rng: Generator, index: int) -> bool:
    return index == VIEWS - 1 and rng.random() < _ABSENT_SHARE


def _around(rng: Generator, center: Point, distance: float) -> Point:
    angle = rng.uniform(0, 2 * math.pi)
    return Point(center.x + distance * math.cos(angle), center.y + distance * math.sin(angle))


def _framing(rng: Generator, index: int) -> tuple[Point, float]:
    """Where the object sits and how large: a template is framed well, a search is not."""
    reach, spread = (_pick(rng, (0.12, 0.25, 0.4)), 0.2) if index else (0.015, 0.04)
    x, y = CROP_SIZE * (0.5 + rng.uniform(-reach, reach, 2))
    return Point(x, y), math.exp(spread * np.clip(rng.normal(), -2.5, 2.5))


def _moved(rng: Generator, cutout: Pixels, sighting: Sighting, scale: float) -> Sprite:
    pose = augment.random_pose(rng, 2.2 if rng.random() < 0.2 else 0.9)
    if rng.random() < 0.15:
        pose = pose @ _MIRROR
    return augment.draw_sprite(rng, cutout, sighting, pose, scale, _pick(rng, (0, 2.5, 4.5)))


def _backdrop(rng: Generator, scene: Pixels) -> Pixels:
    height, width = scene.shape[:2]
    side = min(height, width) * rng.uniform(0.5, 1)
    # Reaching a little past the edge shows the padding that targets near a border have.
    left, top = rng.uniform(-0.1 * side, (width - 0.9 * side, height - 0.9 * side))
    return warp(scene, np.array([[1, 0, -left], [0, 1, -top]]) * (CROP_SIZE / side), CROP_SIZE)
