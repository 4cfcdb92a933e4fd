"""Many runs of one tracker, summed up as the object that `gatrack eval --json` prints."""

import math
from random import Random
from statistics import fmean, variance
from typing import Any

from tqdm import tqdm

from gatrack.errors import DatasetError, InvalidInputError
from gatrack.geometry import Box, Point, visible_part
from gatrack_model.evaluation.absences import KINDS, LENGTH, Absence, stage_absences
from gatrack_model.evaluation.losses import Losses
from gatrack_model.evaluation.scores import Footage, Score, Tracker, first_box, follow, score
from gatrack_model.sequences import Sequence

PERTURBATION = 0.05


class Study:
    """The runs that a tracker is to make. They depend on the footage and its names alone."""

    def __init__(self, sequences: list[Sequence], starts: int = 0, absences: int = 0) -> None:
        """With no `starts`, each sequence is run once, from its true box."""
        self._starts: list[tuple[Sequence, list[Box]]] = []
        self._absences: list[Absence] = []
        for index, sequence in enumerate(sequences):
            sequence.check_length()
            box = first_box(sequence)
            height, width = next(sequence.frames()).shape[:2]
            boxes = [perturbed(box, Random(f"{sequence.name} {n}")) for n in range(starts)]
            # A target that is just entering the frame may be perturbed out of it.
            boxes = [start if _can_start(start, width, height) else box for start in boxes]
            self._starts.append((sequence, boxes or [box]))
            if absences:
                # Neighbours by name often show the same scene.
                elsewhere = sequences[index - (len(sequences) + 1) // 2]
                self._absences += stage_absences(sequence, elsewhere, absences)
        if absences and not self._absences:
            raise DatasetError(
                f"to stage an absence, a target must show in {LENGTH} frames in a row"
            )

    def run(self, tracker: Tracker) -> dict[str, Any]:
        frames = sum(len(sequence.boxes) * len(starts) for sequence, starts in self._starts)
        labelled, staged = Losses(), {kind: Losses() for kind in (*KINDS, "all")}
        with tqdm(total=frames + LENGTH * len(self._absences), unit="frame", mininterval=1) as bar:

            def track(footage: Footage, start: Box | None, *tallies: Losses) -> Score:
                bar.set_description(footage.name, refresh=False)
                boxes = []
                try:
                    for box in follow(tracker, footage, start):
                        boxes.append(box)
                        bar.update()
                except InvalidInputError as error:
                    raise DatasetError(f"{footage.name}: {error}") from error
                for tally in tallies:
                    tally.add(footage.boxes, boxes)
                return score(footage, boxes)

            runs = [[track(s, box, labelled) for box in starts] for s, starts in self._starts]
            for absence in self._absences:
                track(absence, None, staged[absence.kind], staged["all"])
        curves = [each.success_curve for scores in runs for each in scores]
        return _summary(runs) | {
            "success_curve": [fmean(shares) for shares in zip(*curves, strict=True)],
            "labelled_absences": labelled.report(),
            "staged_absences": {kind: t.report() for kind, t in staged.items() if t.absences},
            "sequences": [
                {"name": sequence.name, "frames": len(sequence.boxes)} | _summary([scores])
                for (sequence, _), scores in zip(self._starts, runs, strict=True)
            ],
        }


def perturbed(box: Box, rng: Random) -> Box:
    dx, dy, wider, taller = (rng.uniform(-PERTURBATION, PERTURBATION) for _ in range(4))
    center = Point(box.center.x + dx * box.width, box.center.y + dy * box.height)
    return Box.from_center(center, box.width * (1 + wider), box.height * (1 + taller))


def _can_start(box: Box, width: int, height: int) -> bool:
    try:
        visible_part(box, width, height)
    except InvalidInputError:
        return False
    return True


def _summary(runs: list[list[Score]]) -> dict[str, Any]:
    """Means over sequences. The interval is two standard errors, from the spread over starts."""
    areas = [[each.success_auc for each in scores] for scores in runs]
    starts, interval = len(areas[0]), None
    if starts > 1:
        interval = 2 * math.sqrt(sum(map(variance, areas)) / starts) / len(areas)
    return {
        "success_auc": fmean(map(fmean, areas)),
        "success_interval": interval,
        "precision": fmean(each.precision for scores in runs for each in scores),
    }
