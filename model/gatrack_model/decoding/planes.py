"""Crops straight from a video frame's planes. Only a crop's pixels are turned and coloured."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np

from gatrack._packets import VideoFormat
from gatrack._sources import hdr
from gatrack.errors import InvalidFrameError
from gatrack.geometry import FrameSize
from gatrack.video import Pixels
from gatrack_model.tracking.crops import PADDING_BGR, Window, warp
from gatrack_model.tracking.scenes import Thumbnail
from gatrack_model.tracking.values import Array

if TYPE_CHECKING:
    from av import VideoFrame

# Red's and blue's shares of brightness, by the number that a stream gives its colour matrix.
_SHARES = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087)}
_SHARES |= dict.fromkeys((0, 2, 3, 5, 6), (0.299, 0.114)) | dict.fromkeys((9, 10), (0.2627, 0.0593))
_FULL_RANGE = 2


class Planes:
    def __init__(self, frame: "VideoFrame", format: VideoFormat, size: FrameSize | None) -> None:
        """The picture is scaled to `size`, since a camera may change its own."""
        self._is_turned = turned = format.rotation in (90, 270)
        self._flips_across = (format.rotation in (90, 180)) != (format.mirrored and not turned)
        self._flips_down = (format.rotation in (180, 270)) != (format.mirrored and turned)
        stored = round(frame.width * format.pixel_aspect), frame.height
        self.size = size or FrameSize(*stored[:: -1 if turned else 1])
        self._stored = self.size[:: -1 if turned else 1]
        self._colours = frame.color_trc, frame.color_primaries
        layout = frame.format.name, frame.format.components[0].bits
        self._to_bgr, self._padding = _conversion(*layout, frame.colorspace, frame.color_range)
        kind = np.dtype(np.uint8 if layout[1] == 8 else np.uint16)
        self._planes = [
            np.frombuffer(cast(bytes, each), kind).reshape(each.height, -1)[:, : each.width]
            for each in frame.planes[:3]
        ]

    def cut(self, windows: list[Window]) -> list[Pixels]:
        return list(map(self._cut, windows))

    def _cut(self, window: Window) -> Pixels:
        if type(window) is Window:
            return self._shown(partial(self._warped, window))
        if isinstance(window, Thumbnail):
            return self._shown(lambda plane, _: window.cut(plane))
        return window.cut(self._whole)

    @cached_property
    def _whole(self) -> Pixels:
        return self._shown(lambda plane, _: cv2.resize(plane, self._stored))

    def _warped(self, window: Window, plane: Array, padding: int) -> Array:
        (x, y), (a, d), (width, height) = window.center, window.zooms, self.size
        x, y = width - x if self._flips_across else x, height - y if self._flips_down else y
        if self._is_turned:
            x, y, a, d = y, x, d, a
        zooms = a * self._stored[0] / plane.shape[1], d * self._stored[1] / plane.shape[0]
        origin = window.crop_size / 2 - x * a, window.crop_size / 2 - y * d
        return warp(plane, zooms, origin, window.crop_size, (padding,))

    def _shown(self, resample: Callable[[Array, int], Array]) -> Pixels:
        planes = list(map(resample, self._planes, self._padding))
        pixels = cv2.transform(cv2.merge((planes * 3)[:3]), self._to_bgr)
        pixels = pixels if pixels.dtype == np.uint8 else cv2.convertScaleAbs(pixels)
        pixels = pixels.swapaxes(0, 1) if self._is_turned else pixels
        pixels = pixels[:: -1 if self._flips_down else 1, :: -1 if self._flips_across else 1]
        upright = np.ascontiguousarray(pixels, np.uint8)
        mapped = hdr.needs_mapping(*self._colours)
        return hdr.to_bt709(upright, *self._colours) if mapped else upright


@cache
def _conversion(layout: str, bits: int, matrix: int, levels: int) -> tuple[Array, list[int]]:
    """The affine map from three planes' values to BGR, and the values that give the padding."""
    unit, is_full = 2 ** (bits - 8), levels == _FULL_RANGE or layout.startswith("yuvj")
    if layout.startswith(("gbr", "gray")):
        linear, zero = np.eye(3)[[1, 0, 2]] * 255 / (2**bits - 1), np.zeros(3)
    elif matrix in _SHARES:
        red, blue = _SHARES[matrix]
        to_blue, to_red = np.array([[1, 2 - 2 * blue, 0], [1, 0, 2 - 2 * red]])
        to_green = ((1, 0, 0) - blue * to_blue - red * to_red) / (1 - red - blue)
        spans = np.array((255, 255, 255) if is_full else (219, 224, 224)) * unit
        linear = np.array([to_blue, to_green, to_red]) * 255 / spans
        zero = np.array((0 if is_full else 16, 128, 128)) * unit
    else:
        raise InvalidFrameError(
            f"the stream's colour matrix, number {matrix}, cannot be read; convert it to BT.709"
        )
    padding = np.linalg.solve(linear, PADDING_BGR) + zero
    return np.column_stack([linear, -linear @ zero]), padding.round().astype(int).tolist()
