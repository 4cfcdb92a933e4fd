"""The labelled objects that clips are made of, as arrays. Their pixels are in `stock.py`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from gatrack.errors import DatasetError
from gatrack_model.training.heads import heads_of
from gatrack_model.training.recipe import FastRecipe, SequencesSource, StillsSource
from gatrack_model.training.sources import read_stills, read_tracks
from gatrack_model.training.tracks import Sighting, Track

Floats = NDArray[np.float64]

_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
ROUNDED_SQUARE: Floats = np.sign(_CIRCLE) * np.abs(_CIRCLE) ** 0.75
"""Without a polygon, this predicts a turned object's box better than its corners do."""
# Of data that does not fit, a track gives so many frames, so far apart.
_EXCERPT, _EXCERPT_STRIDE = 32, 3
# So many heads are cut out, if they are large enough, so that one can pass before another.
_PASTED_HEADS = 0.2


class Source(NamedTuple):
    subjects: Sequence[Track | Sighting]
    share: float
    paste_share: float


def read_sources(recipe: FastRecipe, cache: Path) -> list[Source]:
    tracks = (read_tracks(table, cache / str(n)) for n, table in enumerate(recipe.sequences))
    stills = map(_sources, recipe.stills, map(read_stills, recipe.stills))
    return list(chain(*stills, *map(_sources, recipe.sequences, tracks)))


def _sources(
    table: StillsSource | SequencesSource, found: Sequence[Track | Sighting]
) -> Iterator[Source]:
    if table.paste_share and not any(_can_paste(_excerpt(each, None)) for each in found):
        raise DatasetError(f"{table.annotations} has no polygons for its paste_share")
    yield Source(found, table.share, table.paste_share)
    if table.head_share:
        if not (heads := list(heads_of(found))):
            raise DatasetError(f"{table.annotations} outlines no person whose head can be made out")
        yield Source(
            heads, table.head_share * (1 - _PASTED_HEADS), table.head_share * _PASTED_HEADS
        )


def count_sightings(sources: list[Source]) -> int:
    subjects = (subject for source in sources for subject in source.subjects)
    return sum(len(each) if isinstance(each, Track) else 1 for each in subjects)


class Lottery:
    """Draws takes by weight."""

    def __init__(self, takes: NDArray[np.int64], weights: Floats) -> None:
        self._takes, self._bounds = takes, weights.cumsum()
        self.weight = float(weights.sum())

    def draw(self, rng: Generator) -> int:
        return int(self._takes[self._bounds.searchsorted(rng.random() * self._bounds[-1])])


class Repertoire:
    """A *take* is one object's sightings, in order of time. A photo's object has just one."""

    def __init__(self, sources: list[Source], most_sightings: int, rng: Generator) -> None:
        """If the sources hold more than `most_sightings`, `rng` chooses among them."""
        self.sightings: list[Sighting] = []
        self.takes: list[range] = []
        kept, filmed, pasted = most_sightings / count_sightings(sources), [], []
        shares = sum(source.share + source.paste_share for source in sources)
        for source in sources:
            room = most_sightings * (source.share + source.paste_share) / shares
            takes, first = [], len(self.sightings)
            for index in rng.permutation(len(source.subjects)):
                takes.append(_excerpt(source.subjects[index], rng if kept < 1 else None))
                self.takes.append(range(len(self.sightings), len(self.sightings) + len(takes[-1])))
                self.sightings += takes[-1]
                if kept < 1 and len(self.sightings) - first >= room:
                    break
            # A long track shows more than a short one, but far less than in proportion.
            lengths = np.sqrt([len(take) for take in takes])
            # A photo's tiny objects are blurred, and a crop around a huge one is mostly padding.
            sized = [min(t[0].size / 48, 1, 90 / t[0].size) if len(t) == 1 else 1 for t in takes]
            weights, pastable = lengths * np.square(sized), lengths * list(map(_can_paste, takes))
            filmed.append(source.share * weights / weights.sum())
            pasted.append(source.paste_share * pastable / max(pastable.sum(), 1))

        self.boxes = np.array([(*each.box.center, *each.box[2:]) for each in self.sightings])
        self.outlines = np.stack(list(map(_outline, self.sightings)))
        """Points around each sighting, where its box reaches from -1 to 1."""
        self.outlined = np.array([bool(each.polygons) for each in self.sightings])
        firsts = [self.sightings[take[0]] for take in self.takes]
        self.categories = [each.category for each in firsts]
        self.places = [
            each.image if len(t) == 1 else each.image.parent
            for each, t in zip(firsts, self.takes, strict=True)
        ]
        """Takes from one place may show each other's objects."""
        self.neighbours: dict[Path, list[int]] = defaultdict(list)
        for take, place in enumerate(self.places):
            self.neighbours[place].append(take)
        self.filmed = self._lotteries(np.concatenate(filmed))
        self.pasted = self._lotteries(np.concatenate(pasted))
        """By category. Under None, all."""
        self.at_home = set(np.concatenate(filmed).nonzero()[0].tolist())
        self.pastable = set(np.concatenate(pasted).nonzero()[0].tolist())

    def _lotteries(self, weights: Floats) -> dict[str | None, Lottery]:
        categories = np.array(self.categories)
        groups = {name: (categories == name) & (weights > 0) for name in set(self.categories)}
        return {
            name: Lottery(among.nonzero()[0], weights[among])
            for name, among in (groups | {None: weights > 0}).items()
            if among.any()
        }


def _excerpt(subject: Track | Sighting, rng: Generator | None) -> list[Sighting]:
    """Without `rng`, the whole."""
    if isinstance(subject, Sighting):
        return [subject]
    frames = range(len(subject))
    if rng and len(frames) > _EXCERPT:
        first = rng.integers(max(len(frames) - _EXCERPT * _EXCERPT_STRIDE, 0) + 1)
        frames = frames[first::_EXCERPT_STRIDE][:_EXCERPT]
    return [subject[frame] for frame in frames]


def _can_paste(take: list[Sighting]) -> bool:
    return all(each.can_paste for each in take)


def _outline(sighting: Sighting) -> Floats:
    if not sighting.polygons:
        return ROUNDED_SQUARE
    points = np.concatenate(sighting.polygons).astype(float)
    points = 2 * (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1) - 1
    outline: Floats = points[(points @ _CIRCLE.T).argmax(0)]
    return outline
