"""Square windows of a frame, and resampling them to the network's input size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from gatrack.geometry import Box, Point
from gatrack.masks import RunLengths
from gatrack.video import Pixels

Length = TypeVar("Length", float, NDArray[Any])

IMAGENET_MEAN_BGR = (103.53, 116.28, 123.675)
IMAGENET_STD_BGR = (57.375, 57.12, 58.395)
# The network's normalisation turns this into zero.
PADDING_BGR = tuple(map(round, IMAGENET_MEAN_BGR))


@dataclass(frozen=True, slots=True)
class Window:
    """A square of the frame, `side` pixels wide, that becomes a crop of `crop_size` pixels."""

    center: Point
    side: float
    crop_size: int

    @property
    def zoom(self) -> float:
        return self.crop_size / self.side

    @property
    def corner(self) -> Point:
        return Point(self.center.x - self.side / 2, self.center.y - self.side / 2)

    def to_crop(self, box: Box) -> Box:
        (left, top), zoom = self.corner, self.zoom
        return Box((box.x - left) * zoom, (box.y - top) * zoom, box.width * zoom, box.height * zoom)

    def to_frame(self, box: Box) -> Box:
        (left, top), zoom = self.corner, self.zoom
        return Box(box.x / zoom + left, box.y / zoom + top, box.width / zoom, box.height / zoom)

    @property
    def reduction(self) -> int:
        """By how much a frame is shrunk for this window, before it is resampled."""
        return 1 << max(math.ceil(math.log2(self.side / self.crop_size)) - 1, 0)

    def cut(
        self, frame: Pixels, padding: tuple[int, ...] = PADDING_BGR, reduction: int = 1
    ) -> Pixels:
        """`frame` is `reduction` times smaller than the one that the window lies in."""
        (x, y), middle, zoom = self.center, self.crop_size / 2, self.crop_size / self.side
        matrix = (zoom * reduction, 0, middle - x * zoom), (0, zoom * reduction, middle - y * zoom)
        return warp(frame, matrix, self.crop_size, padding)

    def paste(self, logits: NDArray[np.float32], box: Box, width: int, height: int) -> RunLengths:
        """The frame's mask inside `box`, from logits that cover this window."""
        left, top, right, bottom = box.xyxy
        left, top = min(max(round(left), 0), width - 1), min(max(round(top), 0), height - 1)
        size = max(min(round(right), width) - left, 1), max(min(round(bottom), height) - top, 1)
        cell = self.side / len(logits)
        x, y = np.subtract(self.corner, (left, top)) + cell / 2 - 0.5
        matrix = np.array([[cell, 0, x], [0, cell, y]])
        patch = cv2.warpAffine(logits, matrix, size, borderMode=cv2.BORDER_REPLICATE)
        inside = np.asarray(patch) > 0
        # A target thinner than a cell may have no pixel above zero, and is then its whole box.
        return RunLengths.encode_patch(
            inside if inside.any() else ~inside, left, top, width, height
        )


def search_side(width: Length, height: Length) -> Length:
    """The side of the window around a target: four times its size, if it is square."""
    margin = (width + height) / 2
    side: Length = 2 * ((width + margin) * (height + margin)) ** 0.5
    return side


def warp(
    image: Pixels,
    matrix: NDArray[np.float64] | Sequence[Sequence[float]],
    size: int,
    padding: tuple[int, ...] = PADDING_BGR,
) -> Pixels:
    """Resample `image` to a square through a 2x3 matrix from image to crop coordinates."""
    # Plain floats, since NumPy's cost for each call would be as much as the resampling's.
    (a, b, x), (c, d, y) = matrix.tolist() if isinstance(matrix, np.ndarray) else matrix
    determinant = a * d - b * c
    zoom = math.sqrt(abs(determinant))
    source: cv2.typing.MatLike = image
    if zoom < 0.5:
        # Bilinear sampling aliases beyond a factor of two, so halve the needed region first.
        corners = [(u - x, v - y) for u in (0, size) for v in (0, size)]
        xs = [(d * u - b * v) / determinant for u, v in corners]
        ys = [(a * v - c * u) / determinant for u, v in corners]
        left, right = _span(xs, 2 / zoom, image.shape[1])
        top, bottom = _span(ys, 2 / zoom, image.shape[0])
        if right > left and bottom > top:
            source = image[top:bottom, left:right]
            x, y = x + a * left + b * top, y + c * left + d * top
            while zoom < 0.5 and min(source.shape[:2]) >= 2:
                rows, columns = source.shape[0] // 2, source.shape[1] // 2
                even = source[: 2 * rows, : 2 * columns]
                source = cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA)
                a, b, c, d, zoom = 2 * a, 2 * b, 2 * c, 2 * d, 2 * zoom
    # OpenCV puts a pixel's centre at its index; ours is half a pixel further.
    indexed = np.array([[a, b, x + (a + b) / 2 - 0.5], [c, d, y + (c + d) / 2 - 0.5]])
    return np.asarray(cv2.warpAffine(source, indexed, (size, size), borderValue=padding))


def _span(places: list[float], margin: float, limit: int) -> tuple[int, int]:
    return max(math.floor(min(places) - margin), 0), min(math.ceil(max(places) + margin), limit)
