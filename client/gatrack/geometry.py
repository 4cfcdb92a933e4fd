"""Boxes, in float pixels of the upright frame. Pixel (0, 0) covers the square from 0 to 1."""

from __future__ import annotations

import math
from typing import NamedTuple

from gatrack.errors import InvalidBoxError, InvalidFrameError, LimitExceededError


class Point(NamedTuple):
    """A position in the frame."""

    x: float
    y: float


class Box(NamedTuple):
    """The top-left corner and the size. Unpacks as `x, y, width, height`."""

    x: float
    y: float
    width: float
    height: float

    @classmethod
    def from_xyxy(cls, left: float, top: float, right: float, bottom: float) -> Box:
        """Build a box from two corners, as most detectors report them."""
        return cls(float(left), float(top), float(right) - float(left), float(bottom) - float(top))

    @classmethod
    def from_center(cls, center: Point, width: float, height: float) -> Box:
        return cls(center.x - width / 2, center.y - height / 2, width, height)

    @property
    def xyxy(self) -> tuple[float, float, float, float]:
        return self.x, self.y, self.x + self.width, self.y + self.height

    @property
    def center(self) -> Point:
        return Point(self.x + self.width / 2, self.y + self.height / 2)

    @property
    def area(self) -> float:
        return self.width * self.height

    def intersection(self, other: Box) -> Box | None:
        """The part that both boxes cover, or None where they share no area."""
        mine, theirs = self.xyxy, other.xyxy
        left, top = max(mine[0], theirs[0]), max(mine[1], theirs[1])
        right, bottom = min(mine[2], theirs[2]), min(mine[3], theirs[3])
        return Box.from_xyxy(left, top, right, bottom) if right > left and bottom > top else None

    def iou(self, other: Box) -> float:
        """Intersection over union, from 0 to 1."""
        shared = self.intersection(other)
        if shared is None:
            return 0.0
        return min(1.0, shared.area / (self.area + other.area - shared.area))


class FrameSize(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def box(self) -> Box:
        return Box(0, 0, *self)

    def check(self, max_pixels: int) -> None:
        if (pixels := self.width * self.height) == 0:
            raise InvalidFrameError(
                f"the frame is {self}: it needs at least one row and one column"
            )
        if pixels > max_pixels:
            raise LimitExceededError(
                f"the frame is {self}, or {pixels:,} pixels; the limit is {max_pixels:,} pixels"
            )

    def nearest(self, point: Point) -> Point:
        return Point(min(max(point.x, 0), self.width), min(max(point.y, 0), self.height))


def check_inside(point: Point, frame_width: int, frame_height: int) -> None:
    if not (0 <= point.x <= frame_width and 0 <= point.y <= frame_height):
        raise InvalidBoxError(
            f"point ({point.x:g}, {point.y:g}) lies outside the {frame_width}x{frame_height} frame"
        )


def visible_part(box: Box, frame_width: int, frame_height: int) -> Box:
    """The part of a caller's box inside the frame. Raises if that cannot mark a target."""
    shown = "box (" + ", ".join(f"{value:g}" for value in box) + ")"
    if not all(math.isfinite(value) for value in box):
        raise InvalidBoxError(f"{shown} is not finite: x, y, width and height must be numbers")
    if box.width <= 0 or box.height <= 0:
        raise InvalidBoxError(f"{shown} is empty: width and height must be above 0")
    inside = box.intersection(Box(0, 0, frame_width, frame_height))
    frame = f"the {frame_width}x{frame_height} frame"
    if inside is None:
        raise InvalidBoxError(f"{shown} lies wholly outside {frame}")
    if inside.width < 1 and inside.height < 1:
        raise InvalidBoxError(
            f"{shown} covers less than 1 pixel of {frame}; coordinates are pixels, not fractions"
        )
    return inside
