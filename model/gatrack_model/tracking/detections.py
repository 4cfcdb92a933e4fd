"""A frame's detections as arrays, checked and without duplicates."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from gatrack._frames import MAX_DETECTIONS, MAX_LABEL_LENGTH, Detection
from gatrack.errors import InvalidInputError, LimitExceededError
from gatrack.geometry import Box, FrameSize, visible_part
from gatrack_model.tracking.marks import Mark
from gatrack_model.tracking.overlaps import ious
from gatrack_model.tracking.values import DETECTION, Array

# Two boxes of one label with a higher IoU show the same object.
_SAME_OBJECT = 0.7
_MIN_SCORE = 0.1
# A box of which less shows in the frame says nothing of its object's whole size.
_MIN_SHOWN_SHARE = 0.05


def check_count(count: int) -> None:
    if count > MAX_DETECTIONS:
        raise LimitExceededError(
            f"the frame has {count:,} detections; the limit is {MAX_DETECTIONS:,}, "
            "so leave out the weakest"
        )


def checked(given: Sequence[Detection], size: FrameSize, min_start_score: float) -> Array:
    """Rows of `DETECTION`, the surest first."""
    check_count(len(given))
    rows = []
    for number, each in enumerate(given):
        try:
            mark = _mark(each, size)
        except InvalidInputError as error:
            raise type(error)(f"detection {number}: {error}") from None
        shown, whole = cast(Box, mark.box), cast(Box, mark.given)
        box = whole if shown.area >= _MIN_SHOWN_SHARE * whole.area else shown
        rows.append((box, each.score, each.score >= min_start_score, each.label, mark))
    found = np.array(rows, DETECTION)
    found = found[np.argsort(-found["score"], kind="stable")]
    return _without_duplicates(found[found["strong"] | (found["score"] >= _MIN_SCORE)])


def whole_boxes(tracks: Array, size: FrameSize) -> dict[int, Box]:
    """By row, those of detected targets that reach past the frame's edge, as a detector's may."""
    if not any(tracks["detected"].tolist()):
        return {}
    corners, sizes = tracks["shown"][:, :2], tracks["shown"][:, 2:]
    is_cut = ((corners < 0) | (corners + sizes > size)).any(1) & tracks["detected"]
    return {row: Box(*tracks["shown"][row].tolist()) for row in np.flatnonzero(is_cut).tolist()}


def _mark(detection: Detection, size: FrameSize) -> Mark:
    if not 0 <= detection.score <= 1:
        raise InvalidInputError(f"its score is {detection.score:g}; it must be from 0 to 1")
    if (length := len(detection.label)) > MAX_LABEL_LENGTH:
        raise InvalidInputError(
            f"its label has {length:,} characters; the limit is {MAX_LABEL_LENGTH}"
        )
    return Mark(visible_part(box := Box(*detection.box), *size), given=box)


def _without_duplicates(found: Array) -> Array:
    twins = np.triu(ious(found["box"], found["box"]) > _SAME_OBJECT, 1)
    kept = np.ones(len(found), bool)
    for row in np.flatnonzero(twins.any(1)):
        if kept[row]:
            kept &= ~twins[row] | (found["label"] != found["label"][row])
    return found[kept]
