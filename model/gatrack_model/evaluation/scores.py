"""One-pass evaluation, as OTB defines it, of any tracker with `init` and `update`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from gatrack.errors import DatasetError
from gatrack.geometry import Box
from gatrack.video import Pixels
from gatrack_model.sequences import Sequence

OVERLAP_THRESHOLDS = [step / 20 for step in range(21)]
PRECISION_PX = 20


class Tracker(Protocol):
    def init(self, frame: Pixels, box: Box) -> None: ...

    def update(self, frame: Pixels) -> Box | None:
        """None means that the target is lost."""


@dataclass(frozen=True)
class Score:
    name: str
    frames: int
    success_auc: float
    precision: float


def follow(tracker: Tracker, sequence: Sequence) -> Iterator[Box | None]:
    """The tracker's box for each frame. It starts from the first box of the ground truth."""
    started = False
    for truth, frame in zip(sequence.boxes, sequence.frames(), strict=True):
        if started:
            yield tracker.update(frame)
            continue
        if truth is not None:
            tracker.init(frame, truth)
            started = True
        yield truth


def score(sequence: Sequence, boxes: list[Box | None]) -> Score:
    """Frames without the target do not count; a visible target reported lost scores zero."""
    pairs = [(truth, box) for truth, box in zip(sequence.boxes, boxes, strict=True) if truth]
    if not pairs:
        raise DatasetError(f"the target of {sequence.name} is never visible")
    overlaps = [truth.iou(box) if box else 0.0 for truth, box in pairs]
    errors = [math.dist(truth.center, box.center) if box else math.inf for truth, box in pairs]
    return Score(
        sequence.name,
        len(boxes),
        fmean(overlap > threshold for overlap in overlaps for threshold in OVERLAP_THRESHOLDS),
        fmean(error <= PRECISION_PX for error in errors),
    )
