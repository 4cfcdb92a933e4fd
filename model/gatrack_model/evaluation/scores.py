"""One run of any tracker with `init` and `update`, and its scores on plain footage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol

from gatrack.errors import DatasetError
from gatrack.geometry import Box
from gatrack.video import Pixels

OVERLAP_THRESHOLDS = [step / 20 for step in range(21)]
PRECISION_PX = 20
DISTANCE_STEPS = 51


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
    """The share of frames above each of some evenly spaced IoUs from 0 to 1."""
    precision_curve: list[float]
    """The share of frames within 0 to 50 px."""
    extras: dict[str, float | list[float]] = field(default_factory=dict)
    """The figures and curves that only some benchmarks have."""
    weight: int = 1
    """In a mean over sequences."""
    following: dict[str, float] = field(default_factory=dict)
    """The shares followed and wrong, which are the same under every protocol."""

    @property
    def success_auc(self) -> float:
        return fmean(self.success_curve)

    @property
    def precision(self) -> float:
        return self.precision_curve[PRECISION_PX]

    @property
    def values(self) -> dict[str, float | list[float]]:
        return {
            "success_auc": self.success_auc,
            "precision": self.precision,
            "success_curve": self.success_curve,
            "precision_curve": self.precision_curve,
            **self.extras,
        }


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
        [fmean(error <= limit for error in errors) for limit in range(DISTANCE_STEPS)],
    )
