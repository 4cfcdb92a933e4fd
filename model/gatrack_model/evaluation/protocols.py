"""How each benchmark's toolkit scores a run, and the result files that it reads."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gatrack.geometry import Box
from gatrack_model.datasets import Labels, Sequence
from gatrack_model.datasets.otb import toolkit_name
from gatrack_model.evaluation.runs import Run
from gatrack_model.evaluation.scores import DISTANCE_STEPS, PRECISION_PX, Score, score
from gatrack_model.formats.ground_truth import Rows

Boxes = list[Box | None]
Values = NDArray[np.float64]

_PIXELS = np.arange(DISTANCE_STEPS, dtype=float)
_NO_BOX = Box(*[math.nan] * 4)


@dataclass(frozen=True)
class Rules:
    score: Callable[[Sequence, Boxes], Score]
    files: Callable[[str, Run], dict[str, str]]
    """The text of each result file of the named sequence."""
    skips_blank_curves: bool = False

    def weigh(self, score: Score, key: str) -> int:
        """How much a run counts in the mean of one of its values."""
        blank = key.startswith("success") and not any(score.success_curve)
        return 0 if blank and self.skips_blank_curves else score.weight


def recognise(sequences: list[Sequence]) -> str:
    """The benchmark that all the sequences belong to, if there is one."""
    benchmarks = {sequence.benchmark for sequence in sequences}
    return benchmarks.pop() if len(benchmarks) == 1 else "plain"


def _score_one_pass(sequence: Sequence, boxes: Boxes, every_frame: bool) -> Score:
    labels = _labels(sequence)
    counted = ~labels.left_out | every_frame
    found, true = _from_true_start(boxes, labels)[counted], labels.rows[counted]
    return Score(_above(_overlaps(found, true), 21), _within(_distances(found, true), _PIXELS))


def _score_got10k(sequence: Sequence, boxes: Boxes) -> Score:
    labels = _labels(sequence)
    counted = ~labels.left_out
    counted[0] = False
    found, true, overlaps = _held(boxes)[counted], labels.rows[counted], np.zeros(0)
    if count := len(true):
        size = labels.frame_size or next(sequence.frames()).shape[1::-1]
        overlaps = _overlaps(_bounded(found, size), _bounded(true, size))
    success = _above(overlaps, 101)
    return Score(
        success,
        _within(_distances(found, true), _PIXELS),
        {"ao": float(overlaps.sum() / (count or 1)), "sr_50": success[50], "sr_75": success[75]},
        weight=count,
    )


def _score_lasot(sequence: Sequence, boxes: Boxes) -> Score:
    labels = _labels(sequence)
    found, true = _from_true_start(boxes, labels), labels.rows
    # The toolkit gives -1 for a label with any number of 0 or less: a miss, but a precise one.
    usable = true.min(axis=1) > 0
    true = np.where(usable[:, None], true, 1)
    overlaps = np.where(usable & ~labels.left_out, _overlaps(found, true), -1)
    # It leaves out absent frames, but still divides by the number of all frames.
    pixels, normalised = (
        np.where(labels.left_out, np.inf, np.where(usable, _distances(found, true, unit), -1))
        for unit in (np.ones(2), true[:, 2:])
    )
    curve = _within(normalised, _PIXELS / 100)
    return Score(
        _above(overlaps, 21),
        _within(pixels, _PIXELS),
        {"normalised_precision": curve[PRECISION_PX], "normalised_precision_curve": curve},
    )


def _labels(sequence: Sequence) -> Labels:
    if sequence.labels:
        return sequence.labels
    rows = np.array([box or _NO_BOX for box in sequence.boxes], float)
    return Labels(rows, np.isnan(rows[:, 0]))


def _held(boxes: Boxes) -> Rows:
    """No toolkit has a way to say lost, so the last box stands."""
    last = Box(0, 0, 0, 0)
    return np.array([last := box if box and box.area > 0 else last for box in boxes], float)


def _from_true_start(boxes: Boxes, labels: Labels) -> Rows:
    return np.vstack([labels.rows[:1], _held(boxes)[1:]])


def _bounded(rows: Rows, size: tuple[int, ...]) -> Rows:
    """As GOT-10k does it: a box over the left or top edge is moved in, not cut."""
    corners = rows[:, :2].clip(0, size)
    return np.hstack([corners, rows[:, 2:].clip(0, size - corners)])


def _overlaps(a: Rows, b: Rows) -> Values:
    ends = np.minimum(a[:, :2] + a[:, 2:], b[:, :2] + b[:, 2:])
    shared = (ends - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(axis=1)
    union = a[:, 2:].prod(axis=1) + b[:, 2:].prod(axis=1) - shared
    return np.asarray((shared / (union + np.finfo(float).eps)).clip(0, 1))


def _distances(a: Rows, b: Rows, unit: Values | float = 1) -> Values:
    here, there = ((rows[:, :2] + (rows[:, 2:] - 1) / 2) / unit for rows in (a, b))
    return np.asarray(np.linalg.norm(here - there, axis=1))


def _above(overlaps: Values, steps: int) -> list[float]:
    return _shares(overlaps[:, None] > np.linspace(0, 1, steps))


def _within(distances: Values, limits: Values) -> list[float]:
    return _shares(distances[:, None] <= limits)


def _shares(hits: NDArray[np.bool_]) -> list[float]:
    return [int(count) / max(len(hits), 1) for count in hits.sum(axis=0)]


def _text(rows: Iterable[Iterable[float]]) -> str:
    """Every digit, so that a toolkit scores the very same boxes."""
    return "".join(",".join(str(float(value)) for value in row) + "\n" for row in rows)


def _times(run: Run) -> str:
    return "".join(f"{time_s:.8f}\n" for time_s in run.times_s)


def _plain_files(name: str, run: Run) -> dict[str, str]:
    boxes = _text(box or _NO_BOX for box in run.boxes)
    return {f"{name}.txt": boxes, f"times/{name}_time.txt": _times(run)}


def _held_files(name: str, run: Run) -> dict[str, str]:
    return {f"{name}.txt": _text(_held(run.boxes)), f"times/{name}_time.txt": _times(run)}


def _otb_files(name: str, run: Run) -> dict[str, str]:
    return _held_files(toolkit_name(name), run)


def _got10k_files(name: str, run: Run) -> dict[str, str]:
    stem = f"{name}/{name}"
    return {f"{stem}_001.txt": _text(_held(run.boxes)), f"{stem}_time.txt": _times(run)}


PROTOCOLS = {
    "plain": Rules(score, _plain_files),
    "otb": Rules(partial(_score_one_pass, every_frame=True), _otb_files),
    "uav123": Rules(partial(_score_one_pass, every_frame=False), _held_files),
    "got10k": Rules(_score_got10k, _got10k_files),
    "lasot": Rules(_score_lasot, _held_files, skips_blank_curves=True),
}
