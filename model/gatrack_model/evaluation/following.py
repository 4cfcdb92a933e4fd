"""How much of a target a tracker follows, and how often its box is on something else."""

from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from gatrack.geometry import Box

FOLLOWED_IOU, WRONG_IOU = 0.3, 0.1


@dataclass
class Following:
    """One target's frames after its mark."""

    followed: list[bool] = field(default_factory=list)
    wrong: list[bool] = field(default_factory=list)
    right_scores: list[float] = field(default_factory=list)
    wrong_scores: list[float] = field(default_factory=list)

    def add(self, box: Box | None, label: Box | None, visible: bool, score: float = 1) -> None:
        """A hidden target may have a label. A box on that is not wrong, and need not be there."""
        overlap = float(box.iou(label)) if box and label else 0
        self.wrong.append(wrong := box is not None and overlap < WRONG_IOU)
        self.followed += [overlap >= FOLLOWED_IOU] * visible
        self.right_scores += [score] * (overlap >= FOLLOWED_IOU)
        self.wrong_scores += [score] * wrong

    def shares(self) -> dict[str, float]:
        """A share of no frames is left out."""
        counts = {"followed": self.followed, "wrong": self.wrong}
        return {name: fmean(frames) for name, frames in counts.items() if frames}


def score_auroc(tallies: list[Following]) -> float | None:
    """The chance that a right box scores higher than a wrong one. A tie counts half."""
    right = [score for tally in tallies for score in tally.right_scores]
    wrong = sorted(score for tally in tallies for score in tally.wrong_scores)
    if not right or not wrong:
        return None
    beaten = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
    return float(beaten.mean() / 2 / len(wrong))
