"""Square windows of a frame, and resampling them to the network's input size."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from gatrack.geometry import Box, Point
from gatrack.masks import RunLengths
from gatrack.video import Pixels

# ImageNet's mean, which the network's normalisation turns into zero.
PADDING_BGR = (104, 116, 124)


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

    def cut(self, frame: Pixels, padding: tuple[int, ...] = PADDING_BGR) -> Pixels:
        (left, top), zoom = self.corner, self.zoom
        matrix = np.array([[zoom, 0, -left * zoom], [0, zoom, -top * zoom]])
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


def search_side(width: float, height: float) -> float:
    """The side of the window around a target: four times its size, if it is square."""
    margin = (width + height) / 2
    return 2 * math.sqrt((width + margin) * (height + margin))


def warp(
    image: Pixels,
    matrix: NDArray[np.float64],
    size: int,
    padding: tuple[int, ...] = PADDING_BGR,
) -> Pixels:
    """Resample `image` to a square through a 2x3 matrix from image to crop coordinates."""
    linear, shift = matrix[:, :2], matrix[:, 2]
    zoom = math.sqrt(abs(linear[0, 0] * linear[1, 1] - linear[0, 1] * linear[1, 0]))
    source: cv2.typing.MatLike = image
    if zoom < 0.5:
        # Bilinear sampling aliases beyond a factor of two, so halve the needed region first.
        corners = np.array([[0, 0], [size, 0], [0, size], [size, size]]) - shift
        reach = corners @ np.linalg.inv(linear).T
        limit = (image.shape[1], image.shape[0])
        left, top = np.clip(np.floor(reach.min(0) - 2 / zoom), 0, limit).astype(int)
        right, bottom = np.clip(np.ceil(reach.max(0) + 2 / zoom), 0, limit).astype(int)
        if right > left and bottom > top:
            source = image[top:bottom, left:right]
            shift = shift + linear @ (left, top)
            while zoom < 0.5 and min(source.shape[:2]) >= 2:
                rows, columns = source.shape[0] // 2, source.shape[1] // 2
                even = source[: 2 * rows, : 2 * columns]
                source = cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA)
                linear, zoom = linear * 2, zoom * 2
    # OpenCV puts a pixel's centre at its index; ours is half a pixel further.
    indexed = np.column_stack([linear, shift + linear.sum(1) / 2 - 0.5])
    return np.asarray(cv2.warpAffine(source, indexed, (size, size), borderValue=padding), np.uint8)
