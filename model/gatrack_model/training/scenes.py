"""Three views of one object: where it was marked, and two later ones that may be moments apart."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.random import Generator

from gatrack.errors import DatasetError
from gatrack.geometry import Box, Point
from gatrack.video import Pixels, read_image
from gatrack_model.networks.fast.network import CROP_SIZE
from gatrack_model.tracking.crops import warp
from gatrack_model.training import augment
from gatrack_model.training.augment import Matrix, Sprite
from gatrack_model.training.recipe import StillsSource
from gatrack_model.training.sources import read_stills
from gatrack_model.training.tracks import Sighting, Track

_REBOXED_SHARE = 0.3
_TWIN_SHARE = 0.3
_MIN_SPRITE_SIZE = 28
_MIRROR = np.diag([-1.0, 1.0])
_CROP = Box(0, 0, CROP_SIZE, CROP_SIZE)

T = TypeVar("T")
Shot = tuple[Pixels, Sighting]


class Plot(NamedTuple):
    """How the last view differs from the one before."""

    soon: bool
    gone: bool
    wide: bool
    """Seen from afar, as in a sweep for a lost target."""
    strangers: int = 0
    """So many of the last views centre on something else, as when a tracker has gone astray."""


class View(NamedTuple):
    crop: Pixels
    box: Box | None
    decoy: Box | None = None
    """Another object, which a tracker might have taken for this one."""


class _Layout(NamedTuple):
    """Where a pasted object stands in its scene, and the others around it."""

    scene: Pixels
    zoom: float
    anchor: Matrix
    places: Matrix
    sizes: Matrix
    """Zero for those that stay away."""

    @classmethod
    def random(cls, rng: Generator, scene: Pixels, count: int, wide: bool) -> Self:
        return cls(
            scene,
            CROP_SIZE / (min(scene.shape[:2]) * rng.uniform(0.4, 0.9)),
            rng.uniform(0.25, 0.75, 2) * scene.shape[1::-1],
            np.array([around(rng, rng.uniform(30, 300 if wide else 110)) for _ in range(count)]),
            rng.uniform(0.7, 1.3, count) * (rng.random(count) < 0.75),
        )

    def moments_later(self, rng: Generator) -> Self:
        speed = pick(rng, (3, 8, 20))
        places = self.places + rng.normal(0, speed, self.places.shape)
        return self._replace(
            places=places, anchor=self.anchor + rng.normal(0, speed, 2) / self.zoom
        )

    def backdrop(self, center: Point, scale: float) -> Pixels:
        zoom = self.zoom * max(scale, 0.7)
        matrix = np.column_stack([np.eye(2) * zoom, center - self.anchor * zoom])
        return warp(self.scene, matrix, CROP_SIZE)


class Photos:
    def __init__(self, source: StillsSource) -> None:
        self.sightings = sightings = read_stills(source)
        self.images = list(dict.fromkeys(sighting.image for sighting in sightings))
        self.sprites = [s for s in sightings if s.polygons and s.size >= _MIN_SPRITE_SIZE]
        if source.paste_share and not self.sprites:
            raise DatasetError(f"{source.annotations} has no polygons for its paste_share")
        self._kin, self._sprite_kin = (_grouped(s, "category") for s in (sightings, self.sprites))
        self._neighbours = _grouped(sightings, "image")
        # Tiny objects are blurred, and the crop around a huge one is mostly padding.
        weights = np.cumsum([min(s.size / 48, 1, 90 / s.size) ** 2 for s in sightings])
        self._shares = weights / weights[-1]

    def still(self, rng: Generator, plot: Plot) -> list[View]:
        sighting = self.sightings[int(np.searchsorted(self._shares, rng.random()))]
        image = read_image(sighting.image)
        stranger = self._stranger(rng, image, sighting) if plot.strangers else None
        if rng.random() < _REBOXED_SHARE:
            sighting = _reboxed(rng, sighting)
        poses = _poses(rng, plot, 2.2 if sighting.polygons and rng.random() < 0.2 else 1)
        shots = [(image, sighting)] * 3
        if stranger:
            return _with_strangers(rng, plot, shots, [stranger] * plot.strangers, poses)
        views = _photographed(rng, plot, shots, poses)
        if plot.gone and (views[2].box or rng.random() < 0.6):
            other = pick(rng, self._kin[sighting.category])
            if other.image != sighting.image:
                matrix, _ = augment.place(other, poses[2], *_framing(rng, 2, plot))
                views[2] = View(warp(read_image(other.image), matrix, CROP_SIZE), None)
        return views

    def _stranger(self, rng: Generator, image: Pixels, sighting: Sighting) -> Shot | None:
        """The hardest to tell from an object is one of its kind in the same photo."""
        apart = [s for s in self._neighbours[sighting.image] if _is_apart(s.box, sighting.box)]
        choices = [s for s in apart if s.category == sighting.category] or apart
        other = pick(rng, choices) if choices else _spot_beside(rng, image, sighting)
        if (
            other
            and rng.random() < 0.75
            and (rest := _erased(rng, image, sighting.box)) is not None
        ):
            return rest, other
        other = pick(rng, self._kin[sighting.category])
        return None if other.image == sighting.image else (read_image(other.image), other)

    def pasted(self, backgrounds: list[Path], rng: Generator, plot: Plot) -> list[View]:
        """An object that moves against its background, among others of its kind."""
        target = pick(rng, self.sprites)
        cast = [_cut_out(target)]
        for _ in range(rng.integers(3, 6) if plot.wide else rng.integers(1, 4)):
            if rng.random() < _TWIN_SHARE:
                # Only their places a moment ago tell the faintly tinted ones apart.
                tint = rng.permutation([-0.45, 0, 0.3]) * (rng.random() if plot.soon else 1)
                cast.append((augment.recolour(cast[0][0], np.diag(np.exp(tint))), target))
            else:
                cast.append(_cut_out(pick(rng, self._sprite_kin[target.category])))
        poses = [_poses(rng, plot, 3 if rng.random() < 0.25 else 0.9) for _ in cast]
        stranger = None
        if plot.strangers and (other := pick(rng, self._sprite_kin[target.category])) is not target:
            stranger = _cut_out(other)
        bend_px = pick(rng, (0, 2.5, 4.5))
        layout = _Layout.random(rng, read_image(pick(rng, backgrounds)), len(cast), wide=False)
        views: list[View] = []
        for index in range(3):
            if index == 2 and plot.soon and not plot.wide:
                layout = layout.moments_later(rng)
            elif index:
                scene = read_image(pick(rng, backgrounds)) if rng.random() < 0.5 else layout.scene
                layout = _Layout.random(rng, scene, len(cast), wide=index == 2 and plot.wide)
            center, scale = _framing(rng, index, plot)
            crop, decoy = layout.backdrop(center, scale), None
            for member in np.flatnonzero(layout.sizes[1:]) + 1:
                pose, size = poses[member][index], scale * layout.sizes[member]
                sprite = augment.draw_sprite(rng, *cast[member], pose, size, bend_px)
                box = sprite.paste(crop, Point(*(center + scale * layout.places[member])))
                decoy = decoy if cast[member][1] is target else box
            if index >= 3 - plot.strangers and stranger:
                sprite = augment.draw_sprite(rng, *stranger, poses[0][index], scale, bend_px)
                views.append(View(crop, None, sprite.paste(crop, center)))
            elif index == 2 and plot.gone:
                views.append(View(crop, None))
            else:
                sprite = augment.draw_sprite(rng, *cast[0], poses[0][index], scale, bend_px)
                views.append(View(crop, sprite.paste(crop, center), decoy))
        return views


class Films:
    def __init__(self, tracks: list[Track]) -> None:
        self._tracks = tracks
        # A long track shows more than a short one, but far less than in proportion.
        weights = np.sqrt([len(track) for track in tracks]).cumsum()
        self._shares = weights / weights[-1]

    def filmed(self, rng: Generator, plot: Plot) -> list[View]:
        track = self._tracks[int(np.searchsorted(self._shares, rng.random()))]
        frames = [int(rng.integers(len(track)))]
        for reach in pick(rng, (15, 60, 200)), pick(rng, (2, 5, 12)) if plot.soon else 60:
            nearby = range(max(0, frames[-1] - reach), min(frames[-1] + reach + 1, len(track)))
            frames.append(pick(rng, nearby))
        shots = [(read_image(track[frame].image), track[frame]) for frame in frames]
        poses = _poses(rng, plot, 0.4)
        if plot.strangers and (spot := _spot_beside(rng, *shots[2])):
            rests = [_erased(rng, image, seen.box) for image, seen in shots[-plot.strangers :]]
            if strangers := [(rest, spot) for rest in rests if rest is not None]:
                return _with_strangers(rng, plot, shots, strangers * 2, poses)
        return _photographed(rng, plot, shots, poses)


def random_sprite(rng: Generator, sprites: list[Sighting], scale: float) -> Sprite:
    shot = _cut_out(pick(rng, sprites))
    return augment.draw_sprite(rng, *shot, augment.random_pose(rng, 1), scale, 0)


def pick(rng: Generator, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]


def around(rng: Generator, distance: float) -> Matrix:
    """A step of this length in any direction."""
    angle = rng.uniform(0, 2 * math.pi)
    return np.array([distance * math.cos(angle), distance * math.sin(angle)])


def _cut_out(sighting: Sighting) -> Shot:
    return augment.cut_out(read_image(sighting.image), sighting), sighting


def _grouped(sightings: list[Sighting], field: str) -> dict[object, list[Sighting]]:
    groups = defaultdict(list)
    for sighting in sightings:
        groups[getattr(sighting, field)].append(sighting)
    return groups


def _poses(rng: Generator, plot: Plot, strength: float) -> list[Matrix]:
    first, *later = (augment.random_pose(rng, strength) for _ in range(3))
    later = [pose @ _MIRROR if rng.random() < 0.2 * min(strength, 1) else pose for pose in later]
    if plot.soon:
        later[1] = augment.random_pose(rng, min(strength, 1) / 2) @ later[0]
    return [first, *later]


def _photographed(rng: Generator, plot: Plot, shots: list[Shot], poses: list[Matrix]) -> list[View]:
    """Views of an object where it stood. One that should be gone stays if no crop can miss it."""
    views = []
    for index, ((image, sighting), pose) in enumerate(zip(shots, poses, strict=True)):
        center, scale = _framing(rng, index, plot)
        matrix, box = augment.place(sighting, pose, center, scale)
        missing = _missing(rng, image, matrix, box) if index == 2 and plot.gone else None
        if missing is None:
            views.append(View(warp(image, matrix, CROP_SIZE), box))
        else:
            views.append(View(warp(image, missing, CROP_SIZE), None))
    return views


def _with_strangers(
    rng: Generator, plot: Plot, shots: list[Shot], strangers: list[Shot], poses: list[Matrix]
) -> list[View]:
    kept = 3 - plot.strangers
    views = _photographed(rng, plot, shots[:kept] + strangers[: plot.strangers], poses)
    return views[:kept] + [View(view.crop, None, view.box) for view in views[kept:]]


def _is_apart(box: Box, other: Box) -> bool:
    shared = box.intersection(other)
    return not shared or shared.area < 0.1 * min(box.area, other.area)


def _spot_beside(rng: Generator, image: Pixels, sighting: Sighting) -> Sighting | None:
    """A busy piece of the background, of the object's size."""
    box, picture = sighting.box, Box(0, 0, *image.shape[1::-1])
    centers = (box.center + around(rng, rng.uniform(1.5, 6)) * box[2:] for _ in range(6))
    spots = (Box.from_center(Point(*center), box.width, box.height) for center in centers)
    inside = [seen for spot in spots if (seen := spot.intersection(picture)) and min(seen[2:]) > 4]

    def contrast(spot: Box) -> float:
        left, top, right, bottom = map(round, spot.xyxy)
        return float(image[top:bottom, left:right].std())

    return Sighting(sighting.image, max(inside, key=contrast)) if inside else None


def _erased(rng: Generator, image: Pixels, box: Box) -> Pixels | None:
    """The picture with the box filled from one side, or None if there is too little beside it."""
    if box.width > 0.35 * image.shape[1]:
        return None
    rest = image.copy()
    augment.cover(rng, rest, box, np.roll(image, round(pick(rng, (-1.4, 1.4)) * box.width), 1))
    return rest


def _missing(rng: Generator, image: Pixels, matrix: Matrix, box: Box) -> Matrix | None:
    """A view of the same scene that just misses the object."""
    for _ in range(6):
        center = _CROP.center + around(rng, rng.uniform(150, 260))
        moved = np.column_stack([matrix[:, :2], matrix[:, 2] + center - box.center])
        x, y = np.linalg.solve(moved[:, :2], _CROP.center - moved[:, 2])
        seen = Box.from_center(Point(*center), box.width, box.height).intersection(_CROP)
        if not seen and 0 < x < image.shape[1] and 0 < y < len(image):
            return moved
    return None


def _reboxed(rng: Generator, sighting: Sighting) -> Sighting:
    """Users mark parts of objects and draw loose boxes; the network must keep to their choice."""
    box = sighting.box
    left, top, right, bottom = rng.uniform(-0.12, 0.28, 4) * (2 * box[2:])
    part = Box(box.x + left, box.y + top, box.width - left - right, box.height - top - bottom)
    return replace(sighting, box=part, polygons=())


def _framing(rng: Generator, index: int, plot: Plot) -> tuple[Point, float]:
    """Where the object sits and how large: a template is framed well, a search is not."""
    reach, spread = (pick(rng, (0.12, 0.25, 0.42)), 0.2) if index else (0.015, 0.04)
    scale = math.exp(spread * np.clip(rng.normal(), -2.5, 2.5))
    if index == 2 and plot.wide:
        reach, scale = 0.46, rng.uniform(0.33, 0.65)
    x, y = CROP_SIZE * (0.5 + rng.uniform(-reach, reach, 2))
    return Point(x, y), scale
