"""Which detection shows which target, by predicted motion, overlap and appearance.

`tracks` is rows of `TRACK`, `found` is rows of `DETECTION`, and a table has a row for each track
and a column for each detection.
"""

from collections.abc import Callable

import lap
import numpy as np

from gatrack_model.tracking import motion
from gatrack_model.tracking.overlaps import ious
from gatrack_model.tracking.values import Array, Job

# The IoU with its expected box that lets a target take a detection.
_LEAST_OVERLAP, _PLAIN_OVERLAP = 0.25, 0.5
_LIKENESS_WEIGHT = 0.5
_LOOKS = 2
_DETECTION_WEIGHT = 0.8

Likeness = Callable[[list[int], Array], Job[Array]]
"""Asks the network for the chance that each of these rows' targets is in the box beside it."""


def match(tracks: Array, found: Array, likeness: Likeness, sure: float) -> Job[Array]:
    """The column of each target's detection, or -1. From `sure` on, likeness alone decides."""
    matches, strong = np.full(len(tracks), -1), found["strong"]
    # A caller's own target has no label, so a detection of any label may show it.
    free = (tracks["label"][:, None] == found["label"]) | ~tracks["detected"][:, None]
    overlaps = ious(motion.expected_boxes(tracks), found["box"])
    distances = motion.distances(tracks, found["box"])
    in_sight, predictable = ~tracks["lost"][:, None], _are_predictable(tracks)[:, None]

    def assign(gains: Array, possible: Array) -> None:
        rows, columns = _best_pairs(gains * (possible & free))
        matches[rows], free[rows], free[:, columns] = columns, False, False

    # A slot takes one step at a time, so each round looks at every target's next nearest detection.
    alike = np.zeros_like(overlaps)
    for _ in range(_LOOKS):
        distances[~(free & strong)] = np.inf
        if not len(rows := np.flatnonzero((distances < 1).any(1))):
            break
        columns = distances[rows].argmin(1)
        alike[rows, columns] = yield from likeness(rows.tolist(), found["box"][columns])
        distances[rows, columns] = np.inf
        assign(overlaps + alike, in_sight & (alike >= sure) & (overlaps >= _PLAIN_OVERLAP))

    # What is partly hidden resembles nothing, so overlap alone must also do.
    near = predictable & (overlaps >= _LEAST_OVERLAP)
    assign(overlaps + _LIKENESS_WEIGHT * alike**2, strong & (near | (alike >= sure)))
    assign(overlaps, in_sight & predictable & (overlaps >= _PLAIN_OVERLAP))
    return matches


def corrected(tracks: Array, found: Array) -> Array:
    """Each track, moved onto the detection in the same row."""
    after, expected = tracks.copy(), motion.expected_boxes(tracks)
    # A detector's boxes jitter, so a fresh prediction that agrees has a say.
    agrees = ~tracks["lost"] & (np.diag(ious(expected, found["box"])) >= _PLAIN_OVERLAP)
    say = agrees * (1 - _DETECTION_WEIGHT * found["score"]) / tracks["unmatched"]
    after["box"] = after["shown"] = found["box"] + say[:, None] * (expected - found["box"])
    after["score"], after["lost"], after["hits"] = found["score"], False, tracks["hits"] + 1
    after["misses"] = after["undetected"] = after["unmatched"] = 0
    return after


def _are_predictable(tracks: Array) -> Array:
    """Whether its expected box may stand for it. A single detection may have been a false one."""
    known = ~tracks["lost"] | (tracks["hits"] > 1)
    predictable: Array = tracks["detected"] & known & (tracks["unseen"] <= motion.COASTING_FRAMES)
    return predictable


def _best_pairs(gains: Array) -> tuple[Array, Array]:
    """The rows and columns of the pairs whose gains add up to the most. A gain of 0 is no pair."""
    rows, columns = np.flatnonzero(gains.any(1)), np.flatnonzero(gains.any(0))
    if not len(rows):
        return rows, columns
    _, chosen, _ = lap.lapjv(-gains[np.ix_(rows, columns)], extend_cost=True)
    paired = (chosen >= 0) & (gains[rows, columns[chosen]] > 0)
    return rows[paired], columns[chosen[paired]]
