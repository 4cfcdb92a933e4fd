"""Which detection shows which target, by predicted motion, overlap and appearance.

`tracks` is rows of `TRACK`, `found` is rows of `DETECTION`, and a table has a row for each track
and a column for each detection.
"""

from collections.abc import Callable

import lap
import numpy as np

from gatrack.geometry import FrameSize
from gatrack_model.tracking import motion
from gatrack_model.tracking.overlaps import ious, shares
from gatrack_model.tracking.values import Array, Job

# The IoU with its expected box that lets a target take a detection.
_LEAST_OVERLAP, _PLAIN_OVERLAP = 0.35, 0.5
_LOOKS = 2
_DETECTION_WEIGHT = 0.6
# With less of its expected box in the frame, a hidden target has left.
_LEAST_IN_FRAME = 0.6

Likeness = Callable[[list[int], Array], Job[Array]]
"""Asks the network for the chance that each of these rows' targets is in the box beside it."""


def match(
    tracks: Array, found: Array, size: FrameSize, likeness: Likeness, sure: float
) -> Job[tuple[Array, Array]]:
    """Each target's detection, as a column or -1, and their likeness, which decides from `sure`."""
    matches, strong = np.full(len(tracks), -1), found["strong"]
    # A caller's own target has no label, so a detection of any label may show it.
    free = (tracks["label"][:, None] == found["label"]) | ~tracks["detected"][:, None]
    overlaps = _overlaps(motion.expected_boxes(tracks), found["box"])
    distances = motion.distances(tracks, found["box"])
    in_sight, predictable = ~tracks["lost"][:, None], _are_predictable(tracks, size)[:, None]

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
    assign(overlaps + alike**2, strong & (near | (alike >= sure)))
    assign(overlaps, predictable & (overlaps >= _PLAIN_OVERLAP))
    return matches, (alike * (matches[:, None] == np.arange(len(found)))).sum(1)


def corrected(tracks: Array, found: Array, size: FrameSize) -> Array:
    """Each track, moved onto the detection in the same row."""
    after, expected = tracks.copy(), motion.expected_boxes(tracks)
    # A detector's boxes jitter, so a fresh prediction that agrees has a say.
    agrees = ~tracks["lost"] & (np.diag(ious(expected, found["box"])) >= _PLAIN_OVERLAP)
    say = agrees * (1 - _DETECTION_WEIGHT * found["score"]) / tracks["unmatched"]
    after["box"] = found["box"] + say[:, None] * (expected - found["box"])
    # That can carry the last sliver of a leaving target out of the frame.
    is_inside = shares(after["box"], np.array([size.box])) > 0
    after["shown"] = np.where(is_inside, after["box"], found["box"])
    after["score"], after["lost"], after["hits"] = found["score"], False, tracks["hits"] + 1
    after["doubt"] = after["misses"] = after["undetected"] = after["unmatched"] = 0
    return after


def _overlaps(expected: Array, boxes: Array) -> Array:
    """IoUs, less where lengths differ. One that passes in front of another is mostly larger."""
    ratios = expected[:, 2:].max(1)[:, None] / boxes[:, 2:].max(1)
    return np.asarray(ious(expected, boxes) * np.minimum(ratios, 1 / ratios) ** 2)


def _are_predictable(tracks: Array, size: FrameSize) -> Array:
    """Whether its expected box may stand for it. A single detection may have been a false one."""
    stays = shares(motion.expected_boxes(tracks), np.array([size.box]))[:, 0] >= _LEAST_IN_FRAME
    waits = stays & (tracks["hits"] > 1) & (tracks["unseen"] <= motion.COASTING_FRAMES)
    return np.asarray(tracks["detected"] & (waits | ~tracks["lost"]))


def _best_pairs(gains: Array) -> tuple[Array, Array]:
    """The rows and columns of the pairs whose gains add up to the most. A gain of 0 is no pair."""
    rows, columns = np.flatnonzero(gains.any(1)), np.flatnonzero(gains.any(0))
    if not len(rows):
        return rows, columns
    _, chosen, _ = lap.lapjv(-gains[np.ix_(rows, columns)], extend_cost=True)
    paired = (chosen >= 0) & (gains[rows, columns[chosen]] > 0)
    return rows[paired], columns[chosen[paired]]
