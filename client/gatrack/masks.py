"""Masks in COCO's run-length form, which costs in proportion to the outline and not the frame."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gatrack.errors import InvalidBoxError
from gatrack.geometry import Box

Mask: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class RunLengths:
    """Runs of background and object by turns, down each column from the left, background first."""

    width: int
    height: int
    counts: tuple[int, ...]

    @classmethod
    def encode(cls, mask: Mask) -> RunLengths:
        return cls.encode_patch(mask, 0, 0, mask.shape[1], mask.shape[0])

    @classmethod
    def encode_patch(cls, patch: Mask, left: int, top: int, width: int, height: int) -> RunLengths:
        """A frame's mask that is empty outside `patch`, whose corner is at `left`, `top`."""
        columns, rows = np.nonzero(np.diff(patch.T, axis=1, prepend=False, append=False))
        edges, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
        # A run that ends one column and begins the next is one run.
        edges = edges[(repeats == 1) & (edges < width * height)]
        return cls(width, height, tuple(np.diff(edges, prepend=0, append=width * height).tolist()))

    def decode(self, left: int = 0, right: int | None = None) -> Mask:
        """The mask as (rows, columns), or only its columns from `left` up to `right`."""
        right = self.width if right is None else right
        ends = np.cumsum(self.counts).clip(left * self.height, right * self.height)
        is_object = np.arange(len(ends)) % 2 == 1
        flat = np.repeat(is_object, np.diff(ends, prepend=left * self.height))
        return np.ascontiguousarray(flat.reshape(right - left, self.height).T)

    @property
    def area(self) -> int:
        return sum(self.counts[1::2])

    @property
    def box(self) -> Box | None:
        """The box around the object's pixels, or None if there are none."""
        lengths = np.array(self.counts[1::2], np.int64)
        ends = np.cumsum(self.counts)[1::2][lengths > 0]
        if not len(ends):
            return None
        first_columns, tops = np.divmod(ends - lengths[lengths > 0], self.height)
        last_columns, bottoms = np.divmod(ends - 1, self.height)
        if (first_columns != last_columns).any():
            return Box.from_xyxy(first_columns[0], 0, last_columns[-1] + 1, self.height)
        return Box.from_xyxy(first_columns[0], tops.min(), last_columns[-1] + 1, bottoms.max() + 1)

    def to_coco(self) -> dict[str, Any]:
        """The `segmentation` of a COCO annotation."""
        return {"size": [self.height, self.width], "counts": list(self.counts)}


def mask_box(mask: RunLengths, frame_width: int, frame_height: int) -> Box:
    """The box around a caller's mask. Raises if that mask cannot mark a target."""
    size = f"{mask.width}x{mask.height}"
    if (mask.width, mask.height) != (frame_width, frame_height):
        raise InvalidBoxError(f"the mask is {size}, but the frame is {frame_width}x{frame_height}")
    if (total := sum(mask.counts)) != (pixels := mask.width * mask.height):
        raise InvalidBoxError(f"the mask's runs add up to {total:,} pixels; {size} has {pixels:,}")
    if (box := mask.box) is None:
        raise InvalidBoxError("the mask is empty: it needs at least one pixel of the object")
    return box
