"""How both trackers crop and move: one look a frame, on whole pixels, and never a loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from gatrack.geometry import Box, Point
from gatrack.video import Pixels
from gatrack_model.tracking.crops import Window, search_side
from gatrack_model.tracking.motion import FrameSize, Motion, Prior, Pursuit, Search

TEMPLATE_SIZE = 127
# A padded copy of a wider window could take gigabytes. Sampling it in place differs by rounding.
_MAX_COPIED_SIDE = 2048


@dataclass(frozen=True, slots=True)
class PixelWindow(Window):
    """A window on whole pixels, resized with no smoothing, as the authors do."""

    canvas_size: int
    """A smaller crop lies at the top left of this, so that all of a model's inputs are alike."""
    padding: tuple[int, ...] | None
    """None for the mean of the frame that is cut."""

    @property
    def reduction(self) -> int:
        return 1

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


@dataclass(frozen=True)
class PaperSteering:
    crop_size: int
    first_pixel: Callable[[float], int]
    """A crop's first column or row, from its centre less half its side."""
    center_shift: float
    """From the middle of a marked box to the centre that is tracked."""
    min_side: float

    def first_window(self, box: Box, frame: FrameSize) -> Window:
        side = search_side(box.width, box.height) / 2
        return self._window(self._shifted(box), side, TEMPLATE_SIZE, None)

    def first_motion(self, box: Box, crop: Pixels) -> Motion:
        # The canvas's far corner holds the first frame's mean, which pads every later crop.
        return Motion(self._shifted(box), exact_box=box, padding=tuple(crop[-1, -1].tolist()))

    def window(self, motion: Motion, frame: FrameSize) -> Window:
        side = self.crop_size / _zoom(motion.box)
        return self._window(motion.box, side, self.crop_size, motion.padding)

    def pursuit(self, motion: Motion, frame: FrameSize) -> Pursuit:
        box, window = motion.box, self.window(motion, frame)
        zoom, middle = _zoom(box), self.crop_size // 2
        size, edges = (box.width * zoom, box.height * zoom), window.to_crop(frame.box).xyxy
        found, score = yield Search(window, Prior(middle, middle, *size, 1, 0, *edges, zoom), 0)
        if not math.isfinite(sum(found) + score):
            return replace(motion, score=0.0)
        x, y = (at + (to - middle) / zoom for at, to in zip(box.center, found.center, strict=True))
        width = max(min(found.width / zoom, frame.width), self.min_side)
        height = max(min(found.height / zoom, frame.height), self.min_side)
        moved = Box.from_center(frame.nearest(Point(x, y)), width, height)
        return Motion(moved, score, padding=motion.padding)

    def reported(self, motion: Motion, frame: FrameSize) -> Box:
        """Not cut off at the frame's edge, since the published figures score the whole box."""
        return motion.exact_box or motion.box

    def _shifted(self, box: Box) -> Box:
        return box._replace(x=box.x + self.center_shift, y=box.y + self.center_shift)

    def _window(
        self, box: Box, side: float, crop_size: int, padding: tuple[int, ...] | None
    ) -> PixelWindow:
        side = max(round(side), 1)
        # A box gives its centre back with a rounding error, which must not move the crop a pixel.
        x, y = (self.first_pixel(round(at, 6) - side / 2) + side / 2 for at in box.center)
        return PixelWindow(Point(x, y), side, crop_size, self.crop_size, padding)


def _zoom(box: Box) -> float:
    return 2 * TEMPLATE_SIZE / search_side(box.width, box.height)
