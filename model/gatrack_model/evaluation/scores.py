"""One run of any tracker with `init` and `update`, and its scores as OTB defines them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from gatrack.errors import DatasetError
from gatrack.geometry import Box
from gatrack.video import Pixels

OVERLAP_THRESHOLDS = [step / 20 for step in range(21)]
PRECISION_PX = 20


class Tracker(Protocol):
    def init(self, frame: Pixels, box: Box) -> None:
        """Forget any earlier target."""

    def update(self, frame: Pixels) -> Box | None:
        """None means that the target is lost."""


class Footage(Protocol):
    """Frames, and the true box of each: None where the target is absent."""

    @property
    def name(self) -> str: ...

    @property
    def boxes(self) -> list[Box | None]: ...

    def frames(self) -> Iterator[Pixels]: ...


@dataclass(frozen=True)
class Score:
    success_curve: list[float]
    """The share of frames above each of `OVERLAP_THRESHOLDS`."""
    precision: float

    @property
    def success_auc(self) -> float:
        return fmean(self.success_curve)


def follow(tracker: Tracker, footage: Footage, start: Box | None = None) -> Iterator[Box | None]:
    """The tracker's box for each frame. It begins from `start`, or the first true box."""
    started = False
    for truth, frame in zip(footage.boxes, footage.frames(), strict=True):
        if started:
            yield tracker.update(frame)
        elif truth is None:
            yield None
        else:
            tracker.init(frame, start or truth)
            started = True
            yield start or truth


def first_box(footage: Footage) -> Box:
    if box := next(filter(None, footage.boxes), None):
        return box
    raise DatasetError(f"the target of {footage.name} is never visible")


def score(footage: Footage, boxes: list[Box | None]) -> Score:
    """Frames without the target do not count; a visible target reported lost scores zero."""
    pairs = [(truth, box) for truth, box in zip(footage.boxes, boxes, strict=True) if truth]
    overlaps = [truth.iou(box) if box else 0.0 for truth, box in pairs]
    errors = [math.dist(truth.center, box.center) if box else math.inf for truth, box in pairs]
    return Score(
        [fmean(overlap > threshold for overlap in overlaps) for threshold in OVERLAP_THRESHOLDS],
        fmean(error <= PRECISION_PX for error in errors),
    )
