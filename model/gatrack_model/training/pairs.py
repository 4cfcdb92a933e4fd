"""The papers' batches: a template and a search from nearby frames, or from unrelated ones."""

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
from gatrack.video import read_image
from gatrack_model.tracking.crops import search_side, warp
from gatrack_model.tracking.published import TEMPLATE_SIZE
from gatrack_model.training.distributed import SINGLE_PROCESS, World
from gatrack_model.training.recipe import PaperRecipe
from gatrack_model.training.shots import pick
from gatrack_model.training.sources import read_stills, read_tracks, readable
from gatrack_model.training.tracks import Sighting, Track, fingerprint

_COLOUR_SHIFT = 3.0


class Pairs(NamedTuple):
    """Boxes are x1, y1, x2, y2 in crop pixels, where a pixel's centre is its index."""

    templates: Tensor
    template_boxes: Tensor
    searches: Tensor
    boxes: Tensor
    related: Tensor
    """Whether the search shows the template's object."""
    seeds: Tensor
    """For what a loss draws, so that a resumed run draws the same."""


class _Jitter(NamedTuple):
    shift_px: float
    scale: float
    blurred_share: float


_TEMPLATE_JITTER, _SEARCH_JITTER = _Jitter(4, 0.05, 0), _Jitter(64, 0.18, 0.2)


class PairBatches(Dataset[Pairs]):
    """A pair depends on the seed, the step and its place in the batch, and not on the rank."""

    def __init__(
        self, recipe: PaperRecipe, search_size: int, cache: Path, world: World = SINGLE_PROCESS
    ) -> None:
        self._recipe = recipe
        self._search_size = search_size
        self._world = world
        self._sources: list[tuple[list[Track] | list[Sighting], int]] = [
            *((read_stills(source, with_polygons=False), 0) for source in recipe.stills),
            *(
                (read_tracks(source, cache / str(index)), source.frame_range)
                for index, source in enumerate(recipe.sequences)
            ),
        ]
        self.fingerprint = sum(fingerprint(subjects) for subjects, _ in self._sources)
        shares = np.array([s.share for s in recipe.stills] + [s.share for s in recipe.sequences])
        self._shares = shares / shares.sum()

    def __getitem__(self, step: int) -> Pairs:
        places = self._world.shard(self._recipe.objects_per_step)
        generators = (np.random.default_rng((self._recipe.seed, step, n)) for n in places)
        batch: Pairs = default_collate([readable(partial(self._pair, rng)) for rng in generators])
        return batch

    def _pair(self, rng: Generator) -> Pairs:
        subject, marked, searched = self._draw(rng)
        other = subject
        if rng.random() < self._recipe.unrelated_share:
            other, _, searched = self._draw(rng)
        grey = rng.random() < self._recipe.grey_share
        return Pairs(
            *_crop(rng, marked, TEMPLATE_SIZE, _TEMPLATE_JITTER, grey),
            *_crop(rng, searched, self._search_size, _SEARCH_JITTER, grey),
            torch.tensor(other is subject),
            torch.tensor(rng.integers(2**62)),
        )

    def _draw(self, rng: Generator) -> tuple[Track | Sighting, Sighting, Sighting]:
        """An object, and two sightings of it."""
        subjects, frame_range = self._sources[rng.choice(len(self._sources), p=self._shares)]
        subject = subjects[rng.integers(len(subjects))]
        if isinstance(subject, Sighting):
            return subject, subject, subject
        first = int(rng.integers(len(subject)))
        return subject, subject[first], subject[pick(rng, subject.near(first, frame_range))]


def _crop(
    rng: Generator, seen: Sighting, size: int, jitter: _Jitter, grey: bool
) -> tuple[Tensor, Tensor]:
    image, box = read_image(seen.image), seen.box
    zoom = 2 * TEMPLATE_SIZE / search_side(*box[2:]) / (1 + jitter.scale * rng.uniform(-1, 1, 2))
    center = size / 2 + jitter.shift_px * rng.uniform(-1, 1, 2)
    origin, padding = center - zoom * box.center, tuple(map(int, cv2.mean(image)[:3]))
    crop: cv2.typing.MatLike = warp(image, zoom.tolist(), origin.tolist(), size, padding)
    if rng.random() < jitter.blurred_share:
        length = 2 * int(rng.integers(2, 23)) + 1
        crop = cv2.blur(crop, pick(rng, [(1, length), (length, 1)]))
    mixing = np.tile([0.114, 0.587, 0.299], (3, 1)) if grey else np.eye(3)
    crop = cv2.transform(crop, np.column_stack([mixing, rng.normal(0, _COLOUR_SHIFT, 3)]))
    placed = Box.from_center(Point(*(center - 0.5)), *(zoom * box[2:]))
    return torch.from_numpy(crop), torch.tensor(placed.xyxy, dtype=torch.float32)
