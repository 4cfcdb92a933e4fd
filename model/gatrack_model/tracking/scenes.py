"""Notices a cut to another scene, in which whoever resembles a target is a stranger.

The network sees only a crop, so it cannot tell a cut from a jolt of the camera.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from gatrack.geometry import FrameSize
from gatrack.video import Pixels
from gatrack_model.tracking.crops import PADDING_BGR, Window
from gatrack_model.tracking.values import Array, lose

SIDE = 64
# A whip pan keeps a frame's colours, and a change of light its layout. A cut keeps neither.
_SAME_COLOURS, _SAME_LAYOUT = 0.95, 0.3
_MOST_SHIFT_CELLS = 5


@dataclass(frozen=True, slots=True)
class Thumbnail(Window):
    """The whole frame. It is sampled without smoothing, which would have to read every pixel."""

    @classmethod
    def of(cls, size: FrameSize) -> "Thumbnail":
        return cls(size.box.center, size.width, SIDE, aspect=size.width / size.height)

    def cut(
        self, frame: Pixels, padding: tuple[int, ...] = PADDING_BGR, reduction: int = 1
    ) -> Pixels:
        return np.asarray(cv2.resize(frame, (SIDE, SIDE), interpolation=cv2.INTER_NEAREST))


def keep_to_scene(before: Array, tracks: Array, thumbnail: Pixels, certain: list[bool]) -> None:
    """In a scene that is not its own, a target is lost unless the network is `certain` of it."""
    scenes = tracks["scene"]
    is_other: dict[int, bool] = {}  # Most targets share one thumbnail.
    for row, (scene, lost) in enumerate(zip(scenes.tolist(), tracks["lost"].tolist(), strict=True)):
        if scene is not None and (lost or not certain[row]):
            if id(scene) not in is_other:
                is_other[id(scene)] = _is_cut(scene, thumbnail)
            if is_other[id(scene)]:
                if not lost:
                    lose(before, tracks, row)
                continue
        scenes[row] = thumbnail


def _is_cut(earlier: Pixels, later: Pixels) -> bool:
    distance = cv2.compareHist(_colours(earlier), _colours(later), cv2.HISTCMP_HELLINGER)
    if 1 - distance**2 >= _SAME_COLOURS:
        return False
    middle = slice(_MOST_SHIFT_CELLS, -_MOST_SHIFT_CELLS)
    fits = cv2.matchTemplate(_layout(later), _layout(earlier)[middle, middle], cv2.TM_CCOEFF_NORMED)
    return bool(fits.max() < _SAME_LAYOUT)


def _colours(thumbnail: Pixels) -> Array:
    return cv2.calcHist([thumbnail], [0, 1, 2], None, [4] * 3, [0, 256] * 3)


def _layout(thumbnail: Pixels) -> Array:
    """How much brighter each cell is than those around it, which the light hardly changes."""
    cells = cv2.resize(thumbnail[..., 1], (32, 32), interpolation=cv2.INTER_AREA)
    levels = np.log(cells + np.float32(20))
    return np.asarray(levels - cv2.GaussianBlur(levels, (0, 0), 2))
