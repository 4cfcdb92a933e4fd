"""Working out what a frame's edits ask for. This changes nothing, so a bad edit harms nothing."""

import math
from collections.abc import Iterable, Sequence

from gatrack._frames import Edit, Points, RemoveTarget, SetTarget
from gatrack.errors import (
    InvalidBoxError,
    InvalidInputError,
    LimitExceededError,
    UnknownTargetError,
    UnsupportedError,
)
from gatrack.geometry import Box, FrameSize, Point, check_inside, visible_part
from gatrack.masks import RunLengths, mask_box
from gatrack_model.tracking.marks import Click, Mark
from gatrack_model.tracking.motion import FIRST_SPREAD
from gatrack_model.tracking.values import Plan, blank_tracks

MAX_TARGET_ID_LENGTH = 128
MAX_POINTS = 64
MAX_MASK_RUNS = 2_000_000
_EDITS_PER_TARGET = 4


def check_sizes(edits: int, points: Iterable[int], runs: Iterable[int], max_targets: int) -> None:
    """It takes only counts, so that a server can ask before it unpacks a message."""
    if edits > (limit := _EDITS_PER_TARGET * max_targets):
        raise LimitExceededError(
            f"the frame has {edits:,} edits; the limits are {max_targets:,} targets "
            f"a session and {limit:,} edits a frame"
        )
    if (most := max(points, default=0)) > MAX_POINTS:
        raise LimitExceededError(f"a target has {most:,} points; the limit is {MAX_POINTS}")
    if (total := sum(runs)) > MAX_MASK_RUNS:
        raise LimitExceededError(
            f"the frame's masks have {total:,} runs; the limit is {MAX_MASK_RUNS:,}"
        )


def check_abilities(model: str, has_masks: bool, edits: Sequence[Edit], wants_masks: bool) -> None:
    kinds = {type(edit.mark) for edit in edits if isinstance(edit, SetTarget)}
    for asked, deed in (
        (Points in kinds, "start from points"),
        (RunLengths in kinds, "start from a mask"),
        (wants_masks, "return masks"),
    ):
        if asked and not has_masks:
            raise UnsupportedError(f"the model {model} cannot {deed}; use --model accurate")


def edited(plan: Plan, edits: Sequence[Edit], size: FrameSize, max_targets: int) -> Plan:
    planned = _changes(plan.ids, edits, size, max_targets)
    rows = {name: row for row, name in enumerate(plan.ids)}
    removed = {edit.id for edit in edits if isinstance(edit, RemoveTarget)}
    unmarked = {name for name, change in planned.items() if not isinstance(change, Mark)}
    tracks, marks = blank_tracks(len(planned)), {}
    for row, (name, change) in enumerate(planned.items()):
        if name in rows and name not in removed:
            tracks[row] = plan.tracks[rows[name]]
            tracks["companions"][row] &= unmarked
        if isinstance(change, Mark):
            marks[row] = change
        elif change is not None:
            tracks["box"][row] = Box.from_center(change, *tracks["box"][row, 2:])
            # Its next move counts from there, so a hint can take out the camera's own.
            tracks["move"][row] = tracks["unseen"][row] = tracks["misses"][row] = 0
            tracks["undetected"][row] = 0  # Or one that the detector has missed gets no search.
            tracks["velocity"][row] *= not tracks["lost"][row]
            tracks["spread"][row], tracks["scene"][row] = FIRST_SPREAD, None
    return Plan(tuple(planned), tracks, marks)


def _changes(
    ids: Sequence[str], edits: Sequence[Edit], size: FrameSize, max_targets: int
) -> dict[str, Mark | Point | None]:
    """Every target that the session will have, with its new mark or the place it is moved to.

    Each mark of `edits` is a `Box`, `Points` or `RunLengths`.
    """
    marks = [edit.mark for edit in edits if isinstance(edit, SetTarget)]
    points = (len(m.positive) + len(m.negative) for m in marks if isinstance(m, Points))
    runs = (len(mark.counts) for mark in marks if isinstance(mark, RunLengths))
    check_sizes(len(edits), points, runs, max_targets)
    plan: dict[str, Mark | Point | None] = dict.fromkeys(ids)
    for edit in edits:
        if not 1 <= len(name := edit.id) <= MAX_TARGET_ID_LENGTH:
            raise InvalidInputError(
                f"a target id has {len(name):,} characters; it needs 1 to {MAX_TARGET_ID_LENGTH}"
            )
        if isinstance(edit, SetTarget):
            try:
                plan[name] = _mark(edit, size)
            except InvalidInputError as error:
                raise type(error)(f"target {name!r}: {error}") from None
        elif name not in plan:
            action = "remove" if isinstance(edit, RemoveTarget) else "move"
            raise UnknownTargetError(f"cannot {action} target {name!r}: the session has none such")
        elif isinstance(edit, RemoveTarget):
            del plan[name]
        elif isinstance(plan[name], Mark):
            raise InvalidInputError(f"target {name!r} is set and then moved in the same frame")
        elif all(map(math.isfinite, center := Point(*edit.center))):
            plan[name] = size.nearest(center)
        else:
            raise InvalidBoxError(f"target {name!r}: position {tuple(center)} is not finite")
    if len(plan) > max_targets:
        raise LimitExceededError(
            f"the session would have {len(plan):,} targets; the limit is {max_targets:,}"
        )
    return plan


def _mark(edit: SetTarget, size: FrameSize) -> Mark:
    if isinstance(mark := edit.mark, RunLengths):
        return Mark(mask_box(mark, *size), mask=mark)
    if not isinstance(mark, Points):
        return Mark(visible_part(Box(*mark), *size), given=Box(*mark))
    if not mark.positive:
        raise InvalidBoxError("it needs at least one positive point")
    clicks = [Click(Point(*point), True) for point in mark.positive]
    clicks += [Click(Point(*point), False) for point in mark.negative]
    for click in clicks:
        check_inside(click.position, *size)
    return Mark(clicks=tuple(clicks))
