"""What callers send: frames, edits and the first frame's targets."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import PIL.Image
from numpy.typing import NDArray

from gatrack._packets import Packet
from gatrack.errors import InvalidInputError
from gatrack.geometry import Point
from gatrack.masks import RunLengths

Image: TypeAlias = (
    NDArray[Any]
    | PIL.Image.Image
    | bytes
    | bytearray
    | memoryview
    | str
    | os.PathLike[str]
    | Packet
)
"""A uint8 array (grey, BGR or BGRA), a PIL image, a JPEG, PNG or WebP file, or a video packet."""


class RawImage(NamedTuple):
    """Pixels that need no decoding, as (rows, columns, channels) of uint8."""

    pixels: NDArray[Any]
    order: str
    """BGR, RGB, GRAY, BGRA or RGBA."""


Numbers: TypeAlias = Sequence[float] | NDArray[Any]


@dataclass(frozen=True, slots=True)
class Points:
    """Clicks that mark one object: `(x, y)` positions on it, and others that are not."""

    positive: Sequence[Numbers]
    negative: Sequence[Numbers] = ()


Mark: TypeAlias = Numbers | Point | Points | RunLengths
"""A box as `(x, y, width, height)`, clicks, or a mask, which may be a boolean array."""
Targets: TypeAlias = Mark | Sequence[Mark] | Mapping[str, Mark]
"""One mark, several marks (named "0", "1" and so on), or marks by name."""


@dataclass(frozen=True, slots=True)
class SetTarget:
    """Add a target, or correct one, from its mark in this frame."""

    id: str
    mark: Mark


@dataclass(frozen=True, slots=True)
class MoveTarget:
    """Search this frame for the target around `(x, y)`, keeping what it looks like."""

    id: str
    center: Numbers


@dataclass(frozen=True, slots=True)
class RemoveTarget:
    """Stop following a target."""

    id: str


Edit: TypeAlias = SetTarget | MoveTarget | RemoveTarget


@dataclass(frozen=True, slots=True)
class Detection:
    """An object that a detector saw: `(x, y, width, height)`, a score from 0 to 1, and its kind."""

    box: Numbers
    score: float = 1.0
    label: str = ""


MAX_DETECTIONS, MAX_LABEL_LENGTH = 1000, 128
DEFAULT_FORGET_AFTER_FRAMES, DEFAULT_MIN_START_SCORE = 60, 0.6


@dataclass(frozen=True, slots=True)
class Lifetimes:
    """When a session's detections start a target, and when such a target ends."""

    forget_after_frames: int = DEFAULT_FORGET_AFTER_FRAMES
    min_start_score: float = DEFAULT_MIN_START_SCORE

    def __post_init__(self) -> None:
        frames, score = self.forget_after_frames, self.min_start_score
        if not (isinstance(frames, Integral) and 0 <= frames < 2**32):
            raise InvalidInputError(
                f"forget_after_frames must be a whole number from 0 to 2^32 - 1, not {frames!r}"
            )
        if not (isinstance(score, Real) and 0 <= score <= 1):
            raise InvalidInputError(f"min_start_score must be from 0 to 1, not {score!r}")


@dataclass(frozen=True, slots=True)
class Frame:
    """An image with what travels beside it. The id defaults to the previous one plus 1."""

    image: Image
    id: int | None = None
    timestamp: float | None = None
    edits: Sequence[Edit] = ()
    detections: Sequence[Detection] | None = None
    """None if no detector ran on this frame, and empty if it saw nothing."""
