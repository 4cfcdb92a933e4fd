"""Many runs of one tracker, summed up as the object that `gatrack eval --json` prints."""

import math
from dataclasses import replace
from random import Random
from statistics import fmean, variance
from typing import Any

from tqdm import tqdm

from gatrack.errors import DatasetError, InvalidInputError
from gatrack.geometry import Box, Point, visible_part
from gatrack_model.datasets import Sequence
from gatrack_model.evaluation.absences import KINDS, LENGTH, Absence, stage_absences
from gatrack_model.evaluation.following import Following
from gatrack_model.evaluation.losses import Losses
from gatrack_model.evaluation.protocols import PROTOCOLS, recognise
from gatrack_model.evaluation.runs import Run, RunFolder, make_run
from gatrack_model.evaluation.scores import Footage, Score, Tracker, first_box

PERTURBATION = 0.05


class Study:
    """The runs that a tracker is to make. They depend on the footage and its names alone."""

    def __init__(
        self,
        sequences: list[Sequence],
        starts: int = 0,
        absences: int = 0,
        protocol: str | None = None,
    ) -> None:
        """With no `starts`, each sequence is run once, from its true box."""
        self.protocol = protocol or recognise(sequences)
        withheld = [s.name for s in sequences if s.labels and s.labels.withheld]
        if withheld and (starts or absences or self.protocol != "got10k"):
            raise DatasetError(
                f"{withheld[0]} has only its first box, so it can only be run "
                "once, under the got10k protocol, without perturbed starts or absences"
            )
        self.withheld = bool(withheld)
        self._starts: list[tuple[Sequence, list[Box]]] = []
        self._absences: list[Absence] = []
        for index, sequence in enumerate(sequences):
            sequence.check_length()
            boxes = _perturbed_starts(sequence, starts) if starts else [first_box(sequence)]
            self._starts.append((sequence, boxes))
            if absences:
                # Neighbours by name often show the same scene.
                elsewhere = sequences[index - (len(sequences) + 1) // 2]
                self._absences += stage_absences(sequence, elsewhere, absences)
        if absences and not self._absences:
            raise DatasetError(
                f"to stage an absence, a target must show in {LENGTH} frames in a row"
            )

    def run(
        self, tracker: Tracker, saved: RunFolder | None = None, quiet: bool = False
    ) -> dict[str, Any]:
        """Runs that are in `saved` are not made again, and new ones are added to it."""
        frames = sum(len(sequence.boxes) * len(starts) for sequence, starts in self._starts)
        labelled, staged = Losses(), {kind: Losses() for kind in (*KINDS, "all")}
        rules, runs = PROTOCOLS[self.protocol], []
        total = frames + LENGTH * len(self._absences)
        with tqdm(total=total, unit="frame", mininterval=1, disable=quiet) as bar:

            def track(footage: Footage, start: Box | None, key: str, *tallies: Losses) -> Run:
                bar.set_description(footage.name, refresh=False)
                if saved and (run := saved.load(key, len(footage.boxes))):
                    # Counted as done, they would spoil the estimate of the time left.
                    bar.total = (bar.total or 0) - len(footage.boxes)
                else:
                    run = make_run(tracker, footage, start, bar.update)
                    if saved:
                        saved.save(key, run)
                for tally in () if self.withheld else tallies:
                    tally.add(footage.boxes, run.boxes)
                return run

            for sequence, starts in self._starts:
                name = sequence.name
                made = [track(sequence, b, f"{name}.{n}", labelled) for n, b in enumerate(starts)]
                runs.append([self._score(sequence, run) for run in made])
                if saved and starts == [first_box(sequence)]:
                    saved.write_results(rules.files(name, made[0]))
            for number, absence in enumerate(self._absences):
                track(absence, None, f"{number}.staged", staged[absence.kind], staged["all"])
        sequences = [sequence for sequence, _ in self._starts]
        groups: dict[str, list[list[Score]]] = {}
        for sequence, scores in zip(sequences, runs, strict=True):
            for attribute in sequence.attributes:
                groups.setdefault(attribute, []).append(scores)
        return {
            "protocol": self.protocol,
            **self._summary(runs, curves=True),
            "labelled_absences": labelled.report(),
            "staged_absences": {kind: t.report() for kind, t in staged.items() if t.absences},
            "attributes": [
                {"name": name, "sequences": len(group)} | self._summary(group)
                for name, group in sorted(groups.items())
            ],
            "sequences": [
                {"name": sequence.name, "frames": len(sequence.boxes)} | self._summary([scores])
                for sequence, scores in zip(sequences, runs, strict=True)
            ],
        }

    def _score(self, sequence: Sequence, run: Run) -> Score:
        score = PROTOCOLS[self.protocol].score(sequence, run.boxes)
        if self.withheld:
            return score
        tally, first = Following(), sequence.boxes.index(first_box(sequence))
        for label, box in zip(sequence.boxes[first + 1 :], run.boxes[first + 1 :], strict=True):
            tally.add(box, label, visible=label is not None)
        return replace(score, following=tally.shares())

    def _summary(self, runs: list[list[Score]], curves: bool = False) -> dict[str, Any]:
        """Means over sequences. The interval is two standard errors, from the starts' spread."""
        summary: dict[str, Any] = {}
        for key, example in runs[0][0].values.items():
            weighed = [
                (each.values[key], weight)
                for scores in runs
                for each in scores
                if (weight := PROTOCOLS[self.protocol].weigh(each, key))
            ]
            if curves or not isinstance(example, list):
                summary[key] = _mean(*zip(*weighed, strict=True)) if weighed else None
        for key in "followed", "wrong":
            shares = [
                each.following[key] for scores in runs for each in scores if key in each.following
            ]
            summary[key] = fmean(shares) if shares else None
        starts, total, interval = len(runs[0]), sum(scores[0].weight for scores in runs), None
        if starts > 1 and total:
            spreads = (variance(each.success_auc * each.weight for each in s) for s in runs)
            interval = 2 * math.sqrt(sum(spreads) / starts) / total
        return {"success_auc": summary["success_auc"], "success_interval": interval} | summary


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


def _perturbed_starts(sequence: Sequence, count: int) -> list[Box]:
    box, (height, width) = first_box(sequence), next(sequence.frames()).shape[:2]
    boxes = (perturbed(box, Random(f"{sequence.name} {n}")) for n in range(count))
    # A target that is just entering the frame may be perturbed out of it.
    return [start if _can_start(start, width, height) else box for start in boxes]


def _mean(values: tuple[Any, ...], weights: tuple[int, ...]) -> float | list[float]:
    if isinstance(values[0], list):
        return [fmean(shares, weights) for shares in zip(*values, strict=True)]
    return fmean(values, weights)
