"""How truly a tracker says that its target is gone, and how soon it finds it again."""

from dataclasses import dataclass, field
from itertools import dropwhile, groupby
from statistics import median

from gatrack.geometry import Box

NOTICE_FRAMES = 5
RETURN_FRAMES = 30
FOUND_IOU = 0.5
# A tracker that has been lost for this long has nothing left to notice.
GIVEN_UP_FRAMES = 10


@dataclass
class Losses:
    """Counts over any number of runs."""

    visible_frames: int = 0
    visible_flagged: int = 0
    absent_frames: int = 0
    absent_flagged: int = 0
    absences: int = 0
    noticed: int = 0
    returns: int = 0
    recoveries: list[int] = field(default_factory=list)
    """For each return that was found in time, how many frames that took."""

    def add(self, truths: list[Box | None], boxes: list[Box | None]) -> None:
        started = dropwhile(lambda pair: pair[0] is None, zip(truths, boxes, strict=True))
        given_up = False
        for index, (absent, group) in enumerate(groupby(started, lambda pair: pair[0] is None)):
            pairs = list(group)
            flags = [box is None for _, box in pairs]
            if absent:
                self.absent_frames += len(flags)
                self.absent_flagged += sum(flags)
                if not given_up:
                    self.absences += 1
                    self.noticed += any(flags[:NOTICE_FRAMES])
                continue
            given_up = all(flags[-GIVEN_UP_FRAMES:])
            self.visible_frames += len(flags)
            self.visible_flagged += sum(flags)
            if index:
                hits = [bool(t and b and t.iou(b) >= FOUND_IOU) for t, b in pairs[:RETURN_FRAMES]]
                self.recoveries += [hits.index(True) + 1] if any(hits) else []
                # A return that ends early does not show whether it would have been found.
                self.returns += any(hits) or len(hits) == RETURN_FRAMES

    def report(self) -> dict[str, float | None]:
        """A share of nothing is None."""
        return {
            "absences": self.absences,
            "noticed_within_5_frames": _share(self.noticed, self.absences),
            "absent_frames_flagged": _share(self.absent_flagged, self.absent_frames),
            "visible_frames_flagged": _share(self.visible_flagged, self.visible_frames),
            "returns": self.returns,
            "found_within_30_frames": _share(len(self.recoveries), self.returns),
            "median_frames_to_recover": median(self.recoveries) if self.recoveries else None,
        }


def _share(count: int, total: int) -> float | None:
    return count / total if total else None
