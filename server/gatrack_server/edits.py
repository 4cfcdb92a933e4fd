"""Working out what a frame's edits ask for. This changes nothing, so a bad edit harms nothing."""

import math
from dataclasses import dataclass

from gatrack.errors import (
    InvalidBoxError,
    InvalidInputError,
    LimitExceededError,
    UnknownTargetError,
)
from gatrack.geometry import Box, Point, visible_part
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.motion import FrameSize, Motion

MAX_TARGET_ID_LENGTH = 128
_EDITS_PER_TARGET = 4


@dataclass(frozen=True)
class Plan:
    motions: dict[str, Motion]
    """Every target that the session will have, as it stands before this frame is searched."""
    started: set[str]
    """Those that take their nodes from this frame."""


def check_edit_count(frame: pb.Frame, max_targets: int) -> None:
    if len(frame.edits) > (limit := _EDITS_PER_TARGET * max_targets):
        raise LimitExceededError(
            f"the frame has {len(frame.edits):,} edits; the limits are {max_targets:,} targets "
            f"a session and {limit:,} edits a frame"
        )


def plan_edits(
    before: dict[str, Motion], frame: pb.Frame, size: FrameSize, max_targets: int
) -> Plan:
    check_edit_count(frame, max_targets)
    motions, started = dict(before), set()
    for edit in frame.edits:
        name, action = edit.target_id, edit.WhichOneof("action")
        if not 1 <= len(name) <= MAX_TARGET_ID_LENGTH:
            raise InvalidInputError(
                f"a target id has {len(name):,} characters; it needs 1 to {MAX_TARGET_ID_LENGTH}"
            )
        if action is None:
            raise InvalidInputError(f"the edit of target {name!r} is not a set, move or remove")
        if action == "set":
            motions[name] = Motion(_marked_box(name, edit.set, size))
            started.add(name)
        elif name not in motions:
            raise UnknownTargetError(f"cannot {action} target {name!r}: the session has none such")
        elif action == "remove":
            del motions[name]
            started.discard(name)
        elif name in started:
            raise InvalidInputError(f"target {name!r} is set and then moved in the same frame")
        else:
            motions[name] = motions[name].moved(_hint(name, edit.move), size)
    if len(motions) > max_targets:
        raise LimitExceededError(
            f"the session would have {len(motions):,} targets; the limit is {max_targets:,}"
        )
    return Plan(motions, started)


def _marked_box(name: str, edit: pb.SetTarget, size: FrameSize) -> Box:
    if not edit.HasField("box"):
        raise InvalidBoxError(f"target {name!r} has no box, and this model starts only from boxes")
    try:
        return visible_part(Box(edit.box.x, edit.box.y, edit.box.width, edit.box.height), *size)
    except InvalidBoxError as error:
        raise InvalidBoxError(f"target {name!r}: {error}") from None


def _hint(name: str, edit: pb.MoveTarget) -> Point:
    if not edit.HasField("center"):
        raise InvalidBoxError(f"the move of target {name!r} has no centre")
    center = Point(edit.center.x, edit.center.y)
    if not all(map(math.isfinite, center)):
        raise InvalidBoxError(f"target {name!r}: position ({center.x}, {center.y}) is not finite")
    return center
