"""HOTA, IDF1 and MOTA, as TrackEval computes them for MOTChallenge.

That library cannot be used, since it installs a build of OpenCV over the user's own.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import lap
import numpy as np

from gatrack import Result
from gatrack_model.datasets.mot import Truth
from gatrack_model.formats.ground_truth import Rows
from gatrack_model.tracking.overlaps import ious
from gatrack_model.tracking.values import Array

_EPSILON = np.finfo(float).eps
_HOTA_IOUS = np.arange(0.05, 0.99, 0.05) - _EPSILON
_MATCH_IOU = 0.5 - _EPSILON
# More than any IoU, so that a match which still holds is kept.
_KEPT_MATCH = 1000


class Counts(NamedTuple):
    """What the figures are made of. Those of several videos add up."""

    labels: int
    boxes: int
    hota_matches: Array
    hota_agreement: Array
    """For each of HOTA's IoUs, the sum over matches of how well their two whole tracks agree."""
    id_matches: int
    matches: int
    switches: int


class _Frame(NamedTuple):
    """People and tracks are numbered from 0, without gaps."""

    people: Array
    labels: Array
    tracks: Array
    boxes: Array


def as_rows(results: Iterable[Result]) -> Rows:
    """Frame, id, x, y, width and height of each target in sight."""
    rows = (
        (result.frame_id, int(target.id), *(target.whole_box or target.box))
        for result in results
        for target in result.targets.values()
        if target.box
    )
    return np.fromiter(rows, np.dtype((float, 6)))


def count(truth: Truth, tracked: Rows) -> Counts:
    labels, boxes = truth.rows[truth.scored], tracked[~_are_on_distractors(truth, tracked)]
    _, people, lives = np.unique(labels[:, 1], return_inverse=True, return_counts=True)
    _, tracks, lengths = np.unique(boxes[:, 1], return_inverse=True, return_counts=True)
    frames = [
        _Frame(people[rows], labels[rows, 2:], tracks[columns], boxes[columns, 2:])
        for rows, columns in _by_frame(labels, boxes)
    ]
    totals = lives[:, None] + lengths
    hota, id_matches = _hota(frames, totals), _id_matches(frames, totals.shape)
    return Counts(len(labels), len(boxes), *hota, id_matches, *_matches_and_switches(frames))


def figures(videos: Sequence[Counts]) -> dict[str, Any]:
    """Of the videos taken as one."""
    total = Counts._make(map(sum, zip(*videos, strict=True)))
    both = total.labels + total.boxes
    detection = total.hota_matches / (both - total.hota_matches)
    association = total.hota_agreement / np.maximum(total.hota_matches, 1)
    return {
        "hota": float(np.sqrt(detection * association).mean()),
        "det_a": float(detection.mean()),
        "ass_a": float(association.mean()),
        "idf1": 2 * total.id_matches / both,
        "mota": 1 - (both - 2 * total.matches + total.switches) / total.labels,
        "switches": total.switches,
    }


def _are_on_distractors(truth: Truth, tracked: Rows) -> Array:
    found = np.zeros(len(tracked), bool)
    for rows, columns in _by_frame(truth.rows, tracked):
        overlaps = ious(truth.rows[rows, 2:], tracked[columns, 2:])
        labels, boxes = _assign(overlaps * (overlaps >= _MATCH_IOU))
        found[columns[boxes]] = truth.distractors[rows[labels]]
    return found


def _hota(frames: list[_Frame], totals: Array) -> tuple[Array, Array]:
    """`totals` has, for each person and track, the sum of their numbers of frames."""
    shared = np.zeros(totals.shape)
    for people, labels, tracks, boxes in frames:
        overlaps = ious(labels, boxes)
        rivalry = overlaps.sum(0) + overlaps.sum(1)[:, None] - overlaps
        shared[np.ix_(people, tracks)] += overlaps / np.maximum(rivalry, _EPSILON)
    alignment = shared / (totals - shared)

    matched: dict[tuple[int, int], Array] = {}
    for people, labels, tracks, boxes in frames:
        overlaps = ious(labels, boxes)
        for row, column in zip(*_assign(overlaps * alignment[np.ix_(people, tracks)]), strict=True):
            pair = people[row], tracks[column]
            matched[pair] = matched.get(pair, 0) + (overlaps[row, column] >= _HOTA_IOUS)
    matches, agreement = np.zeros((2, len(_HOTA_IOUS)))
    for pair, times in matched.items():
        matches += times
        agreement += times**2 / (totals[pair] - times)
    return matches, agreement


def _id_matches(frames: list[_Frame], shape: tuple[int, ...]) -> int:
    """Each person gets one track for the whole video."""
    together = np.zeros(shape)
    for people, labels, tracks, boxes in frames:
        together[np.ix_(people, tracks)] += ious(labels, boxes) >= _MATCH_IOU
    return int(together[_assign(together)].sum())


def _matches_and_switches(frames: list[_Frame]) -> tuple[int, int]:
    matches = switches = 0
    latest: dict[int, int] = {}
    pairs: dict[int, int] = {}
    for people, labels, tracks, boxes in frames:
        overlaps = ious(labels, boxes)
        kept = np.array([pairs.get(person, -1) for person in people])[:, None] == tracks
        rows, columns = _assign((overlaps + _KEPT_MATCH * kept) * (overlaps >= _MATCH_IOU))
        pairs = dict(zip(people[rows].tolist(), tracks[columns].tolist(), strict=True))
        switches += sum(latest.get(person, track) != track for person, track in pairs.items())
        matches += len(pairs)
        latest |= pairs
    return matches, switches


def _by_frame(labels: Rows, boxes: Rows) -> Iterator[tuple[Array, Array]]:
    """The numbers of their rows, for each frame that has both."""

    def groups(rows: Rows) -> dict[float, Array]:
        order = np.argsort(rows[:, 0], kind="stable")
        frames, firsts = np.unique(rows[order, 0], return_index=True)
        return dict(zip(frames.tolist(), np.split(order, firsts)[1:], strict=True))

    others = groups(boxes)
    return ((rows, others[frame]) for frame, rows in groups(labels).items() if frame in others)


def _assign(gains: Array) -> tuple[Array, Array]:
    """The rows and columns of the pairs, none without a gain, whose gains add up to the most."""
    columns = lap.lapjv(-gains, extend_cost=True)[1] if gains.size else np.zeros(0, int)
    rows = np.flatnonzero(columns >= 0)
    rows = rows[gains[rows, columns[rows]] > 0]
    return rows, columns[rows]
