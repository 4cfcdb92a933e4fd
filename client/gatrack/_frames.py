"""What callers send: frames, edits and the first frame's targets."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import PIL.Image
from numpy.typing import NDArray

from gatrack.geometry import Point
from gatrack.masks import RunLengths

Image: TypeAlias = (
    NDArray[Any] | PIL.Image.Image | bytes | bytearray | memoryview | str | os.PathLike[str]
)
"""A uint8 array (grey, BGR or BGRA), a PIL image, or a JPEG, PNG or WebP file or its bytes."""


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
class Frame:
    """An image with what travels beside it. The id defaults to the previous one plus 1."""

    image: Image
    id: int | None = None
    timestamp: float | None = None
    edits: Sequence[Edit] = ()
