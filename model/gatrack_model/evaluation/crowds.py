"""Tracks every person of some MOTChallenge videos from one mark, and sums up how well."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from random import Random
from statistics import fmean
from typing import Any, Protocol

from tqdm import tqdm

from gatrack import Box, RemoveTarget, SetTarget
from gatrack._frames import Edit
from gatrack.errors import DatasetError
from gatrack.video import Pixels
from gatrack_model.datasets.mot import Crowd, Person
from gatrack_model.evaluation.following import Following, score_auroc
from gatrack_model.evaluation.report import perturbed

Answer = tuple[Box | None, float]
"""A target's box, unless it is lost, and its score."""


class Group(Protocol):
    """Targets that are tracked together."""

    def advance(self, frame: Pixels, edits: list[Edit]) -> Mapping[str, Answer]:
        """The answers for at least the targets that were set in earlier frames."""

    def close(self) -> None: ...


def score_crowds(
    crowds: list[Crowd], new_group: Callable[[], Group], starts: int = 0, shared: bool = False
) -> dict[str, Any]:
    """The object that `gatrack eval --json` prints. Its means are over people."""
    tallies: dict[str, list[Following]] = defaultdict(list)
    for crowd in crowds:
        for start in range(starts) or [None]:
            for name, tally in _follow(crowd, new_group, start, shared).items():
                tallies[name].append(tally)
    if not tallies:
        raise DatasetError(
            f"{crowds[0].name} has nobody who shows for 20 frames after a whole view"
        )

    def summary(runs: list[Following]) -> dict[str, float | None]:
        shares = [run.shares() for run in runs]
        means = {key: fmean(each[key] for each in shares) for key in ("followed", "wrong")}
        return means | {"score_auroc": score_auroc(runs)}

    rows = [
        {"name": n, "frames": len(runs[0].wrong)} | summary(runs) for n, runs in tallies.items()
    ]
    everyone = summary([run for runs in tallies.values() for run in runs])
    return {"protocol": "mot", "shared": shared, **everyone, "targets": rows}


def _follow(
    crowd: Crowd, new_group: Callable[[], Group], start: int | None, shared: bool
) -> dict[str, Following]:
    people = list(crowd.people(Box(0, 0, *next(crowd.frames()).shape[1::-1])))
    tallies = {person.name: Following() for person in people}
    teams = [people] if shared else [[person] for person in people]
    groups: dict[int, Group] = {}
    try:
        for index, frame in enumerate(
            tqdm(crowd.frames(), crowd.name, unit="frame", mininterval=1)
        ):
            for number, team in enumerate(teams):
                if not any(person.first <= index <= person.last for person in team):
                    if number in groups:
                        groups.pop(number).close()
                    continue
                edits = list(_edits(team, index, start, removing=number in groups))
                if number not in groups:
                    groups[number] = new_group()
                answers = groups[number].advance(frame, edits)
                for person in (each for each in team if each.first < index <= each.last):
                    box, score = answers[person.name]
                    visible = index in person.visible
                    tallies[person.name].add(box, person.labels.get(index), visible, score)
    finally:
        for group in groups.values():
            group.close()
    return tallies


def _edits(team: list[Person], index: int, start: int | None, removing: bool) -> Iterator[Edit]:
    for person in team:
        if index == person.first:
            box = person.labels[index]
            mark = box if start is None else perturbed(box, Random(f"{person.name} {start}"))
            yield SetTarget(person.name, mark)
        elif removing and index == person.last + 1:
            yield RemoveTarget(person.name)
