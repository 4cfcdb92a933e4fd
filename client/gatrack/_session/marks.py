"""The many ways to mark and edit a target, brought to one form each."""

import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gatrack._frames import Detection, Edit, Mark, MoveTarget, Points, SetTarget, Targets
from gatrack.errors import InvalidBoxError, InvalidInputError
from gatrack.geometry import Box, Point
from gatrack.masks import RunLengths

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


def plain_edit(edit: Edit) -> Edit:
    """Its mark becomes a `Box`, `Points` or `RunLengths`, and each position a `Point`."""
    if not isinstance(edit, Edit):
        raise InvalidInputError(
            f"an edit must be a SetTarget, MoveTarget or RemoveTarget, not {reprlib.repr(edit)}"
        )
    try:
        str.encode(edit.id)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"a target's id must be a string, not {edit.id!r}") from error
    if isinstance(edit, SetTarget):
        return SetTarget(edit.id, _plain_mark(edit.mark))
    return MoveTarget(edit.id, _point(edit.center)) if isinstance(edit, MoveTarget) else edit


def plain_detections(given: Iterable[Detection]) -> list[Detection]:
    """Each box becomes a `Box`, and each score a float."""
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise InvalidInputError(f"detections must be a list, not {reprlib.repr(given)}")
    return [_plain_detection(number, each) for number, each in enumerate(given)]


def _plain_detection(number: int, given: Detection) -> Detection:
    if not isinstance(given, Detection):
        raise InvalidInputError(
            f"detection {number} must be a gatrack.Detection, not {reprlib.repr(given)}"
        )
    box = Box(*_numbers(given.box, 4, f"detection {number}: a box must be (x, y, width, height)"))
    try:
        str.encode(given.label)
        return Detection(box, float(given.score), str(given.label))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(
            f"detection {number}: its score must be a number and its label a string, "
            f"not {reprlib.repr(given.score)} and {reprlib.repr(given.label)}"
        ) from error


def _is_one_mask(value: object) -> bool:
    """A table of boxes has four columns. Any other table is taken for a mask, and checked."""
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3):
        return False
    if value.ndim == 3:  # A stack of masks, unless its last axis is a picture's channels.
        return bool(value.shape[1] > 4 >= value.shape[2])
    return value.dtype == bool or (value.shape[1] > 8 and len(value) > 1)


def _plain_mark(mark: Mark) -> Mark:
    if isinstance(mark, np.ndarray) and _is_one_mask(mark):
        if mark.dtype != bool:
            raise InvalidBoxError(f"a mask must be boolean, not {mark.dtype}; use mask > 0")
        if mark.ndim != 2:
            raise InvalidBoxError(f"a mask must have the shape (rows, columns), not {mark.shape}")
        mark = RunLengths.encode(mark)
    if isinstance(mark, RunLengths):
        try:
            width, height, *counts = numbers = [
                *map(operator.index, (mark.width, mark.height, *mark.counts))
            ]
        except TypeError as error:
            raise InvalidBoxError(f"a mask's runs must be whole numbers: {error}") from error
        if min(numbers) < 0 or max(numbers) >= 2**32:
            raise InvalidBoxError("a mask's runs must be whole numbers from 0 to 2^32 - 1")
        return RunLengths(width, height, tuple(counts))
    if isinstance(mark, Point):
        mark = Points([mark])
    if isinstance(mark, Points):
        if not isinstance(mark.positive, Iterable) or not isinstance(mark.negative, Iterable):
            raise InvalidBoxError(f"Points takes lists of (x, y), not {reprlib.repr(mark)}")
        return Points([*map(_point, mark.positive)], [*map(_point, mark.negative)])
    return Box(*_numbers(mark, 4, f"a target must be {_MARKS}"))


def _point(values: Any) -> Point:
    return Point(*_numbers(values, 2, "a position must be (x, y)"))


def _numbers(values: Any, count: int, rule: str) -> list[float]:
    try:
        return list(map(float, np.asarray(values, np.float64).reshape(count)))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidBoxError(f"{rule}, not {reprlib.repr(values)}") from error
