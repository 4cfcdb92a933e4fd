"""Turning the ways to mark and edit a target into the contract's messages."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gatrack._frames import Edit, Mark, MoveTarget, Points, RemoveTarget, SetTarget, Targets
from gatrack.errors import InvalidBoxError, InvalidInputError
from gatrack.geometry import Point
from gatrack.masks import RunLengths
from gatrack.v1 import tracker_pb2 as pb

_MARKS = "(x, y, width, height), a gatrack.Point or Points, or a boolean array"


def first_edits(targets: Targets) -> list[SetTarget]:
    if isinstance(targets, Mapping):
        return [SetTarget(name, mark) for name, mark in targets.items()]
    if isinstance(targets, Point | Points | RunLengths) or _is_one_mask(targets):
        return [SetTarget("0", targets)]  # type: ignore[arg-type]
    if not isinstance(targets, Iterable) or isinstance(targets, str | bytes):
        raise InvalidBoxError(f"a target must be {_MARKS}, not {reprlib.repr(targets)}")
    items: list[Any] = list(targets)
    several = all(isinstance(item, Iterable | Points | RunLengths) for item in items)
    return [SetTarget(str(index), mark) for index, mark in enumerate(items if several else [items])]


def encode_edit(edit: Edit) -> pb.Edit:
    if not isinstance(edit, Edit):
        raise InvalidInputError(
            f"an edit must be a SetTarget, MoveTarget or RemoveTarget, not {reprlib.repr(edit)}"
        )
    try:
        message = pb.Edit(target_id=edit.id)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"a target's id must be a string, not {edit.id!r}") from error
    if isinstance(edit, SetTarget):
        message.set.CopyFrom(_set(edit.mark))
    elif isinstance(edit, MoveTarget):
        message.move.center.CopyFrom(_point(edit.center))
    elif isinstance(edit, RemoveTarget):
        message.remove.SetInParent()
    return message


def _is_one_mask(value: object) -> bool:
    """A table of boxes has four columns. Any other table is taken for a mask, and checked."""
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3):
        return False
    if value.ndim == 3:  # A stack of masks, unless its last axis is a picture's channels.
        return bool(value.shape[1] > 4 >= value.shape[2])
    return value.dtype == bool or (value.shape[1] > 8 and len(value) > 1)


def _set(mark: Mark) -> pb.SetTarget:
    if isinstance(mark, np.ndarray) and _is_one_mask(mark):
        if mark.dtype != bool:
            raise InvalidBoxError(f"a mask must be boolean, not {mark.dtype}; use mask > 0")
        if mark.ndim != 2:
            raise InvalidBoxError(f"a mask must have the shape (rows, columns), not {mark.shape}")
        mark = RunLengths.encode(mark)
    if isinstance(mark, RunLengths):
        try:
            mask = pb.Mask(width=mark.width, height=mark.height, counts=mark.counts)
        except (TypeError, ValueError) as error:
            raise InvalidBoxError(f"a mask's runs must be whole numbers: {error}") from error
        return pb.SetTarget(mask=mask)
    if isinstance(mark, Point):
        mark = Points([mark])
    if isinstance(mark, Points):
        if not isinstance(mark.positive, Iterable) or not isinstance(mark.negative, Iterable):
            raise InvalidBoxError(f"Points takes lists of (x, y), not {reprlib.repr(mark)}")
        positive, negative = map(_point, mark.positive), map(_point, mark.negative)
        return pb.SetTarget(points=pb.Points(positive=positive, negative=negative))
    x, y, width, height = _numbers(mark, 4, f"a target must be {_MARKS}")
    return pb.SetTarget(box=pb.Box(x=x, y=y, width=width, height=height))


def _point(values: Any) -> pb.Point:
    x, y = _numbers(values, 2, "a position must be (x, y)")
    return pb.Point(x=x, y=y)


def _numbers(values: Any, count: int, rule: str) -> list[float]:
    try:
        return list(map(float, np.asarray(values, np.float64).reshape(count)))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidBoxError(f"{rule}, not {reprlib.repr(values)}") from error
