"""Windows of a frame, and resampling them to the network's input size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from gatrack.geometry import Box, Point
from gatrack.masks import RunLengths
from gatrack.video import Pixels

if TYPE_CHECKING:
    from torch import Tensor

Lengths = TypeVar("Lengths", NDArray[Any], "Tensor")
Length = TypeVar("Length", float, NDArray[Any], "Tensor")

IMAGENET_MEAN_BGR = (103.53, 116.28, 123.675)
IMAGENET_STD_BGR = (57.375, 57.12, 58.395)
# The network's normalisation turns this into zero.
PADDING_BGR = tuple(map(round, IMAGENET_MEAN_BGR))


@dataclass(frozen=True, slots=True)
class Window:
    """A part of the frame, `side` pixels wide, that becomes a square crop of `crop_size` pixels."""

    center: Point
    side: float
    crop_size: int
    aspect: float = field(default=1, kw_only=True)
    """Its width over its height."""

    @property
    def zooms(self) -> tuple[float, float]:
        """Crop pixels to one of the frame, across and down."""
        return self.crop_size / self.side, self.crop_size / self.side * self.aspect

    @property
    def corner(self) -> Point:
        return Point(self.center.x - self.side / 2, self.center.y - self.side / self.aspect / 2)

    def to_crop(self, box: Box) -> Box:
        (left, top), (a, d) = self.corner, self.zooms
        return Box((box.x - left) * a, (box.y - top) * d, box.width * a, box.height * d)

    def to_frame(self, box: Box) -> Box:
        (left, top), (a, d) = self.corner, self.zooms
        return Box(box.x / a + left, box.y / d + top, box.width / a, box.height / d)

    @property
    def reduction(self) -> int:
        """By how much a frame is shrunk for this window, before it is resampled."""
        return 1 << max(math.ceil(-math.log2(max(self.zooms))) - 1, 0)

    def cut(
        self, frame: Pixels, padding: tuple[int, ...] = PADDING_BGR, reduction: int = 1
    ) -> Pixels:
        """`frame` is `reduction` times smaller than the one that the window lies in."""
        (x, y), middle, (a, d) = self.center, self.crop_size / 2, self.zooms
        zooms, origin = (a * reduction, d * reduction), (middle - x * a, middle - y * d)
        return warp(frame, zooms, origin, self.crop_size, padding)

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


def stretch_for(width: Lengths, height: Lengths) -> Lengths:
    """How much wider, and lower, than a square the window around a target is.

    In a square one, a long thin target would be thinner than a node and have no room to move.
    """
    aspect = width / height
    stretch: Lengths = (aspect / aspect.clip(1 / 3, 3)) ** 0.375
    return stretch


def warp(
    image: Pixels,
    zooms: Sequence[float],
    origin: Sequence[float],
    size: int,
    padding: tuple[int, ...] = PADDING_BGR,
) -> Pixels:
    """Resample `image` to a square, in which its top left corner lies at `origin`."""
    # Plain floats, since NumPy's cost for each call would be as much as the resampling's.
    (a, d), (x, y) = zooms, origin
    source: cv2.typing.MatLike = image
    if min(a, d) < 0.5:
        # Bilinear sampling aliases beyond a factor of two, so halve the needed region first.
        left, right = _span(x, a, size, image.shape[1])
        top, bottom = _span(y, d, size, image.shape[0])
        if right > left and bottom > top:
            source = image[top:bottom, left:right]
            x, y = x + a * left, y + d * top
            while min(a, d) < 0.5:
                across, down = 1 + (a < 0.5), 1 + (d < 0.5)
                rows, columns = source.shape[0] // down, source.shape[1] // across
                if not (rows and columns):
                    break
                even = source[: down * rows, : across * columns]
                source = cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA)
                a, d = a * across, d * down
    # OpenCV puts a pixel's centre at its index; ours is half a pixel further.
    indexed = np.array([[a, 0, x + a / 2 - 0.5], [0, d, y + d / 2 - 0.5]])
    return np.asarray(cv2.warpAffine(source, indexed, (size, size), borderValue=padding))


def _span(origin: float, zoom: float, size: int, limit: int) -> tuple[int, int]:
    """The image's pixels that a crop shows along one axis, and a margin."""
    return max(math.floor((-2 - origin) / zoom), 0), min(
        math.ceil((size + 2 - origin) / zoom), limit
    )
