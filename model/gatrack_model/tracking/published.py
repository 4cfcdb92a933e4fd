"""How SiamGAT and CGACD crop and move: one search a frame, on whole pixels, and never a loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from gatrack.geometry import Box, Point
from gatrack.video import Pixels
from gatrack_model.tracking import motion
from gatrack_model.tracking.crops import Window, search_side
from gatrack_model.tracking.searcher import MIN_TARGET_SIDE, Search, Searcher
from gatrack_model.tracking.values import Array

TEMPLATE_SIZE = 127
# A padded copy of a wider window could take gigabytes. Sampling it in place differs by rounding.
_MAX_COPIED_SIDE = 2048


class Conventions(NamedTuple):
    first_pixel: Callable[[float], int]
    """A crop's first column or row, from its centre less half its side."""
    center_shift: float
    """From the middle of a marked box to the centre that is tracked."""
    min_side: float


CONVENTIONS = {
    "siamgat": Conventions(math.floor, center_shift=-0.5, min_side=MIN_TARGET_SIDE),
    "cgacd": Conventions(lambda edge: round(edge - 0.5), center_shift=0, min_side=10),
}


@dataclass(frozen=True, slots=True)
class PixelWindow(Window):
    """A window on whole pixels, resized with no smoothing, as the authors do."""

    canvas_size: int
    """A smaller crop lies at the top left of this, so that all of a model's inputs are alike."""
    padding: tuple[int, ...] | None
    """None for the mean of the frame that is cut."""

    def cut(self, frame: Pixels, padding: tuple[int, ...] = (), reduction: int = 1) -> Pixels:
        area = frame.shape[0] * frame.shape[1]
        padding = self.padding or tuple(int(total // area) for total in cv2.sumElems(frame)[:3])
        side, size, (left, top) = round(self.side), self.crop_size, map(round, self.corner)
        canvas = np.full((self.canvas_size, self.canvas_size, 3), padding, np.uint8)
        seen = frame[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
        x, y = max(-left, 0), max(-top, 0)
        if seen.size and side <= _MAX_COPIED_SIDE:
            borders = y, side - y - seen.shape[0], x, side - x - seen.shape[1]
            patch = cv2.copyMakeBorder(seen, *borders, cv2.BORDER_CONSTANT, value=padding)
            canvas[:size, :size] = cv2.resize(patch, (size, size))
        elif seen.size:
            step = side / size
            to_seen = np.array([[step, 0, step / 2 - 0.5 - x], [0, step, step / 2 - 0.5 - y]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            canvas[:size, :size] = cv2.warpAffine(
                seen, to_seen, (size, size), flags=flags, borderValue=padding
            )
        return canvas


class PublishedSearcher(Searcher):
    """Their networks blend the size themselves, so a search's box is taken as it is."""

    def reduction(self, tracks: Array) -> int:
        return 1

    def _predict(self, known: Array, turn: int) -> Search:
        boxes, ones = known["box"], np.ones(len(known))
        sides = search_side(boxes[:, 2], boxes[:, 3]) * self.model.crop_size / (2 * TEMPLATE_SIZE)
        sides = sides[:, None].repeat(2, 1)
        return Search(motion.centers(known), sides, boxes[:, 2:], 0 * ones, ones, 0 * ones)

    def _confirm(self, known: Array, search: Search, seen: Array) -> None:
        return None

    def _decide(self, known: Array, search: Search, seen: Array) -> Array:
        centers = np.clip(seen[:, :2], 0, self._far_corner)
        sizes = np.maximum(np.minimum(seen[:, 2:4], self._far_corner), self._conventions.min_side)
        after = known.copy()
        after["box"] = after["shown"] = np.hstack([centers - sizes / 2, sizes])
        after["score"] = seen[:, 4]
        return after

    @property
    def _conventions(self) -> Conventions:
        return CONVENTIONS[self.model.family]

    def _template_window(self, box: Box) -> Window:
        side = search_side(box.width, box.height) / 2
        return self._on_pixels(self._shifted(box).center, side, TEMPLATE_SIZE, None)

    def _first_track(self, box: Box, crop: Pixels) -> Array:
        track = super()._first_track(box, crop)
        # The canvas's far corner holds the first frame's mean, which pads every later crop.
        track["box"], track["padding"] = self._shifted(box), crop[-1, -1]
        return track

    def _windows(self, known: Array, search: Search) -> list[Window]:
        columns = search.centers.tolist(), search.sides[:, 0].tolist(), known["padding"].tolist()
        return [
            self._on_pixels(Point(*center), side, self.model.crop_size, tuple(padding))
            for center, side, padding in zip(*columns, strict=True)
        ]

    def _priors(self, known: Array, search: Search) -> Array:
        priors = super()._priors(known, search)
        priors[:, :2] = self.model.crop_size // 2
        return priors

    def _in_frame(self, boxes: Array, search: Search) -> Array:
        """The authors count from the middle pixel."""
        shift = self.model.crop_size / 2 - self.model.crop_size // 2
        return super()._in_frame(np.add(boxes, (shift, shift, 0, 0, 0)), search)

    def visible(self, boxes: Array) -> Array:
        """Not cut off at the frame's edge, since the published figures score the whole box."""
        return boxes

    def _shifted(self, box: Box) -> Box:
        shift = self._conventions.center_shift
        return box._replace(x=box.x + shift, y=box.y + shift)

    def _on_pixels(
        self, center: Point, side: float, crop_size: int, padding: tuple[int, ...] | None
    ) -> PixelWindow:
        side, first_pixel = max(round(side), 1), self._conventions.first_pixel
        # A box gives its centre back with a rounding error, which must not move the crop a pixel.
        x, y = (first_pixel(round(at, 6) - side / 2) + side / 2 for at in center)
        return PixelWindow(Point(x, y), side, crop_size, self.model.crop_size, padding)
