"""Batches: scenes drawn from the recipe's sources, with what befalls objects in real footage."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from gatrack.geometry import Box, Point
from gatrack.video import Pixels, read_image
from gatrack_model.networks.fast.network import CROP_SIZE
from gatrack_model.training import augment, scenes
from gatrack_model.training.distributed import SINGLE_PROCESS, World
from gatrack_model.training.recipe import FastRecipe
from gatrack_model.training.scenes import Plot, View, around, pick
from gatrack_model.training.sources import read_tracks, readable
from gatrack_model.training.tracks import Sighting, fingerprint

VIEWS = 3
_SOON_SHARE = 0.7
_GONE_SHARE = 0.2
_HIDDEN_SHARE = 0.09
_WIDE_SHARE = 0.16
_MISTAKEN_SHARE = 0.1
# The shares of objects with 0, 1 and 2 views of a stranger, in each third of a run. Two teach the
# network that a recent view can lie; kept up to the end, they make it drop targets that change.
_STRANGER_SHARES = (None, (0.84, 0.08, 0.08), (0.865, 0.12, 0.015))


class Batch(NamedTuple):
    crops: Tensor  # (objects, VIEWS, CROP_SIZE, CROP_SIZE, 3) uint8
    boxes: Tensor  # (objects, VIEWS, 4) centre and size
    believed: Tensor  # (objects, VIEWS, 4), the boxes as a tracker might have found them
    present: Tensor  # (objects, VIEWS) bool
    memorable: Tensor  # (objects,) bool: whether a tracker would keep the last view as recent


class Batches(Dataset[Batch]):
    """Batch n depends on the seed, n and the world, so a resumed run sees what a whole one does."""

    def __init__(self, recipe: FastRecipe, cache: Path, world: World = SINGLE_PROCESS) -> None:
        self._world = world
        self._recipe = recipe
        self._draws: list[Callable[[Generator, Plot], list[View]]] = []
        self._backgrounds: list[Path] = []
        self._sprites: list[Sighting] = []
        self.fingerprint, shares = 0, []
        for stills in recipe.stills:
            photos = scenes.Photos(stills)
            self._draws += [photos.still, partial(photos.pasted, self._backgrounds)]
            shares += [stills.share, stills.paste_share]
            self.fingerprint += fingerprint(photos.sightings)
            self._sprites += photos.sprites
            self._backgrounds += photos.images
        for index, sequences in enumerate(recipe.sequences):
            tracks = read_tracks(sequences, cache / str(index))
            self.fingerprint += fingerprint(tracks)
            self._draws.append(scenes.Films(tracks).filmed)
            shares.append(sequences.share)
        self._shares = np.array(shares) / sum(shares)

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng((self._recipe.seed, step, self._world.rank))
        shares = _STRANGER_SHARES[min(3 * step // self._recipe.steps, 2)]
        objects = [
            readable(partial(self._object, rng, shares))
            for _ in self._world.shard(self._recipe.objects_per_step)
        ]
        batch: Batch = default_collate(objects)
        return batch

    def _object(self, rng: Generator, stranger_shares: tuple[float, ...] | None) -> Batch:
        plot = Plot(*(rng.random() < share for share in (_SOON_SHARE, _GONE_SHARE, _WIDE_SHARE)))
        if stranger_shares and (strangers := int(rng.choice(3, p=stranger_shares))):
            plot = Plot(soon=True, gone=False, wide=False, strangers=strangers)
        views = self._draws[rng.choice(len(self._draws), p=self._shares)](rng, plot)
        palette, mirrored = augment.random_palette(rng), rng.random() < 0.5
        lightings = [augment.random_lighting(rng, palette) for _ in views]
        if plot.soon:
            lightings[2] = 0.7 * lightings[1] + 0.3 * lightings[2]
        resolution = rng.uniform(0.15, 0.7) if rng.random() < 0.22 else 1
        crops, boxes, believed = [], [], []
        for index, (crop, box, decoy) in enumerate(views):
            stranger = None if box else decoy
            hidden = index == 2 and not plot.wide and rng.random() < _HIDDEN_SHARE
            if box:
                box = (
                    self._hide(rng, crop, box) if hidden else self._obstruct(rng, crop, box, index)
                )
            own_resolution = rng.uniform(0.25, 0.8) if rng.random() < 0.12 else resolution
            if index == 2 and plot.wide:
                own_resolution = min(2 * own_resolution, 1)
            crop = augment.degrade(rng, crop, lightings[index], own_resolution)
            crops.append(cv2.flip(crop, 1) if mirrored else crop)
            boxes.append(box)
            believed.append(_believed(rng, box, decoy) if index and box else box or stranger)
        return Batch(
            torch.from_numpy(np.stack(crops)),
            _as_tensor(boxes, mirrored),
            _as_tensor(believed, mirrored),
            torch.tensor([box is not None for box in boxes]),
            torch.tensor(believed[2] is not None and not plot.wide),
        )

    def _hide(self, rng: Generator, crop: Pixels, box: Box) -> Box | None:
        """The surroundings stay, so they must not be taken as proof of the object."""
        if rng.random() < 0.25:
            return augment.end_frame(rng, crop, box, rng.uniform(1.05, 1.4))
        width, height = rng.uniform(1, 1.6, 2) * box[2:]
        area = Box.from_center(box.center, width, height)
        augment.cover(rng, crop, area, self._texture(rng, crop, box))
        return None

    def _obstruct(self, rng: Generator, crop: Pixels, box: Box, index: int) -> Box:
        """As the benchmarks label it, a box stays whole behind things, but ends with the frame."""
        chance = rng.random() / (0.3 if index else 0.05)
        if chance < 0.15:
            return augment.end_frame(rng, crop, box, rng.uniform(-0.3, 0.5)) or box
        if chance < 0.4:
            side = pick(rng, (-1, 1)) * rng.uniform(0.55, 0.95) * box.width
            area = box._replace(x=box.x + side, y=box.y + rng.uniform(-0.5, 0.5) * box.height)
            augment.cover(rng, crop, area, self._texture(rng, crop, box))
        elif chance < 1 and self._sprites:
            scale = rng.uniform(0.6, 1.2) * min(box.area**0.5 / 50, 1)
            center = box.center + around(rng, rng.uniform(0.4, 0.8)) * box[2:]
            scenes.random_sprite(rng, self._sprites, scale).paste(crop, Point(*center))
        return box

    def _texture(self, rng: Generator, crop: Pixels, box: Box) -> Pixels:
        """A plain colour, another photo, or a corner of this crop that is far from the object."""
        choice = rng.random()
        if choice < 0.2:
            return np.full_like(
                crop, (rng.uniform(0, 215) + rng.uniform(0, 40, 3)).astype(np.uint8)
            )
        if choice < 0.65 and self._backgrounds:
            source = read_image(pick(rng, self._backgrounds))
        else:
            side = CROP_SIZE // 3
            rows, columns = (
                np.s_[:side] if at > CROP_SIZE / 2 else np.s_[-side:] for at in box.center[::-1]
            )
            source = cv2.repeat(crop[rows, columns], 2, 2).astype(np.uint8)
        return np.asarray(cv2.resize(source, (CROP_SIZE, CROP_SIZE)), np.uint8)


def _believed(rng: Generator, box: Box, decoy: Box | None) -> Box:
    """So rough in size that the network cannot copy it, and now and then on the wrong thing."""
    if rng.random() < _MISTAKEN_SHARE:
        shift = around(rng, rng.uniform(0.4, 1.3)) * box[2:]
        box = decoy or Box.from_center(Point(*(box.center + shift)), box.width, box.height)
    center = box.center + rng.normal(0, 0.09, 2) * box[2:]
    width, height = np.exp(rng.normal(0, 0.15) + rng.normal(0, 0.15, 2)) * box[2:]
    return Box.from_center(Point(*center), width, height)


def _as_tensor(boxes: list[Box | None], mirrored: bool) -> Tensor:
    rows = [(*box.center, box.width, box.height) if box else (0, 0, 1, 1) for box in boxes]
    return torch.tensor(
        [(CROP_SIZE - x if mirrored else x, *rest) for x, *rest in rows], dtype=torch.float32
    )
