"""Keeps a session's targets off each other's objects, unless their marks overlapped."""

from collections.abc import Sequence

import numpy as np

from gatrack_model.tracking.overlaps import ious, shares
from gatrack_model.tracking.values import Array, Plan, lose

# Marks are companions if this share of the smaller lies in the larger, as a face in its person.
_COMPANION_SHARE = 0.3


def note_companions(plan: Plan, tracks: Array) -> None:
    """Each new mark notes the targets in sight that it overlaps."""
    rows, boxes = list(plan.marks), tracks["box"]
    inside = np.maximum(shares(boxes[rows], boxes), shares(boxes, boxes[rows]).T)
    for row, overlapping in zip(rows, (inside >= _COMPANION_SHARE) & ~tracks["lost"], strict=True):
        others = (plan.ids[other] for other in overlapping.nonzero()[0] if other != row)
        tracks["companions"][row] = frozenset(others)


def keep_apart(ids: Sequence[str], before: Array, tracks: Array, most_overlap: float) -> None:
    """Of two targets on one object, the one that was lost, or else the less sure, is lost."""
    merged = ious(tracks["box"], tracks["box"]) > most_overlap
    np.fill_diagonal(merged, False)
    if not len(rows := np.flatnonzero(merged.any(1))):
        return
    # A detection of its own in this frame outweighs any search, but not a caller's mark.
    vouched = tracks["detected"] & (tracks["unmatched"] == 0)
    merged &= ~(vouched[:, None] & vouched)
    claims = tracks["score"] - before["lost"] + 2 * vouched + 4 * ~tracks["detected"]
    for row in rows[np.argsort(-claims[rows], kind="stable")].tolist():
        if tracks["lost"][row]:
            continue
        for other in (merged[row] & ~tracks["lost"]).nonzero()[0].tolist():
            companions = tracks["companions"]
            if ids[other] not in companions[row] and ids[row] not in companions[other]:
                lose(before, tracks, other)
