"""Keeps a session's targets off each other's objects, unless their marks overlapped."""

import numpy as np

from gatrack_model.tracking.values import Array, Plan, lose

# Marks are companions if this share of the smaller lies in the larger, as a face in its person.
_COMPANION_SHARE = 0.3


def note_companions(plan: Plan, tracks: Array) -> None:
    """Each new mark notes the targets in sight that it overlaps."""
    rows, areas = list(plan.marks), tracks["box"][:, 2:].prod(1)
    shares = _shared_areas(tracks["box"][rows], tracks["box"]) / np.minimum(
        areas[rows, None], areas
    )
    for row, overlapping in zip(rows, (shares >= _COMPANION_SHARE) & ~tracks["lost"], strict=True):
        others = (plan.ids[other] for other in overlapping.nonzero()[0] if other != row)
        tracks["companions"][row] = frozenset(others)


def keep_apart(plan: Plan, before: Array, tracks: Array, most_overlap: float) -> None:
    """Of two targets on one object, the one that was lost, or else the less sure, is lost."""
    boxes, areas = tracks["box"], tracks["box"][:, 2:].prod(1)
    shared = _shared_areas(boxes, boxes)
    merged = shared > most_overlap * (areas[:, None] + areas - shared)
    np.fill_diagonal(merged, False)
    claims = tracks["score"] - before["lost"]
    rows = merged.any(1).nonzero()[0]
    for row in rows[np.argsort(-claims[rows], kind="stable")].tolist():
        if tracks["lost"][row]:
            continue
        for other in (merged[row] & ~tracks["lost"]).nonzero()[0].tolist():
            companions = tracks["companions"]
            if plan.ids[other] not in companions[row] and plan.ids[row] not in companions[other]:
                lose(before, tracks, other)


def _shared_areas(boxes: Array, others: Array) -> Array:
    near = np.maximum(boxes[:, None, :2], others[:, :2])
    far = np.minimum((boxes[:, :2] + boxes[:, 2:])[:, None], others[:, :2] + others[:, 2:])
    spans = np.maximum(far - near, 0)
    areas: Array = spans[..., 0] * spans[..., 1]
    return areas
