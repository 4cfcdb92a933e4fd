"""Working out what a frame's edits ask for. This changes nothing, so a bad edit harms nothing."""

import math

from gatrack.errors import (
    InvalidBoxError,
    InvalidInputError,
    LimitExceededError,
    UnknownTargetError,
    UnsupportedError,
)
from gatrack.geometry import Box, Point, check_inside, visible_part
from gatrack.masks import RunLengths, mask_box
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.catalog import ACCURATE_MODEL
from gatrack_model.tracking.marks import Click, Mark
from gatrack_model.tracking.motion import FrameSize, Motion

MAX_TARGET_ID_LENGTH = 128
MAX_POINTS = 64
MAX_MASK_RUNS = 2_000_000
_EDITS_PER_TARGET = 4

Plan = dict[str, Motion | Mark]
"""Every target that the session will have: where to search for it, or how this frame marks it."""


def check_request(frame: pb.Frame, masks: bool, info: pb.GetInfoResponse) -> None:
    """Refuse what is too large, or beyond the model, before any work is spent on it."""
    model, max_targets = info.model, info.limits.max_targets_per_session
    if len(frame.edits) > (limit := _EDITS_PER_TARGET * max_targets):
        raise LimitExceededError(
            f"the frame has {len(frame.edits):,} edits; the limits are {max_targets:,} targets "
            f"a session and {limit:,} edits a frame"
        )
    kinds = {edit.set.WhichOneof("mark") for edit in frame.edits}
    for asked, able, deed in (
        ("points" in kinds, model.point_starts, "start from points"),
        ("mask" in kinds, model.masks, "start from a mask"),
        (masks, model.masks, "return masks"),
    ):
        if asked and not able:
            raise UnsupportedError(
                f"the model {model.name} cannot {deed}; use --model {ACCURATE_MODEL}"
            )
    if (runs := sum(len(edit.set.mask.counts) for edit in frame.edits)) > MAX_MASK_RUNS:
        raise LimitExceededError(
            f"the frame's masks have {runs:,} runs; the limit is {MAX_MASK_RUNS:,}"
        )


def plan_edits(
    before: dict[str, Motion], frame: pb.Frame, size: FrameSize, max_targets: int
) -> Plan:
    plan: Plan = dict(before)
    for edit in frame.edits:
        name, action = edit.target_id, edit.WhichOneof("action")
        if not 1 <= len(name) <= MAX_TARGET_ID_LENGTH:
            raise InvalidInputError(
                f"a target id has {len(name):,} characters; it needs 1 to {MAX_TARGET_ID_LENGTH}"
            )
        if action is None:
            raise InvalidInputError(f"the edit of target {name!r} is not a set, move or remove")
        if action == "set":
            try:
                plan[name] = _mark(edit.set, size)
            except InvalidInputError as error:
                raise type(error)(f"target {name!r}: {error}") from None
        elif name not in plan:
            raise UnknownTargetError(f"cannot {action} target {name!r}: the session has none such")
        elif action == "remove":
            del plan[name]
        elif isinstance(motion := plan[name], Motion):
            plan[name] = motion.moved(_hint(name, edit.move), size)
        else:
            raise InvalidInputError(f"target {name!r} is set and then moved in the same frame")
    if len(plan) > max_targets:
        raise LimitExceededError(
            f"the session would have {len(plan):,} targets; the limit is {max_targets:,}"
        )
    return plan


def _mark(edit: pb.SetTarget, size: FrameSize) -> Mark:
    if edit.HasField("box"):
        box = edit.box
        return Mark(visible_part(Box(box.x, box.y, box.width, box.height), *size))
    if edit.HasField("points"):
        return Mark(clicks=_clicks(edit.points, size))
    if edit.HasField("mask"):
        mask = RunLengths(edit.mask.width, edit.mask.height, tuple(edit.mask.counts))
        return Mark(mask_box(mask, *size), mask=mask)
    raise InvalidBoxError("it has no box, points or mask")


def _clicks(points: pb.Points, size: FrameSize) -> tuple[Click, ...]:
    if (count := len(points.positive) + len(points.negative)) > MAX_POINTS:
        raise LimitExceededError(f"it has {count:,} points; the limit is {MAX_POINTS}")
    if not points.positive:
        raise InvalidBoxError("it needs at least one positive point")
    clicks = [Click(Point(point.x, point.y), True) for point in points.positive]
    clicks += [Click(Point(point.x, point.y), False) for point in points.negative]
    for click in clicks:
        check_inside(click.position, *size)
    return tuple(clicks)


def _hint(name: str, edit: pb.MoveTarget) -> Point:
    if not edit.HasField("center"):
        raise InvalidBoxError(f"the move of target {name!r} has no centre")
    center = Point(edit.center.x, edit.center.y)
    if not all(map(math.isfinite, center)):
        raise InvalidBoxError(f"target {name!r}: position ({center.x}, {center.y}) is not finite")
    return center
