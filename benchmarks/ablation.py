"""`fast` with one part switched off, through the evaluation code of `gatrack eval`."""

import json
from dataclasses import replace
from pathlib import Path

import click
import cv2
from plain import OneTarget

from gatrack._settings import TrackingSettings
from gatrack_model.catalog import ModelSource
from gatrack_model.datasets import find_sequences
from gatrack_model.datasets.mot import find_crowds
from gatrack_model.evaluation.crowds import score_crowds
from gatrack_model.evaluation.report import Study
from gatrack_model.formats.model_file import read_model_file
from gatrack_model.in_process import InProcess

ZEROED_WEIGHTS = {
    "corners": "corners.to_heatmaps.",
    "masks": "from_masks.",
    "judge": "judge.to_corrections.",
}
CHANGED_THRESHOLDS = {
    "recent": {"adapt_above": 2},
    "lag": {"adapt_every": 1},
    "brightening": {"brightness": 0},
    "waiting": {"waiting_frames": 0},
    "wide-searches": {"lost_widening": 1, "searches_per_frame": 1, "confirm_above": 2},
}


def ablated(model: str, part: str) -> InProcess:
    file, settings = read_model_file(model), TrackingSettings()
    for name in file.weights:
        if name.startswith(ZEROED_WEIGHTS.get(part, ())):
            file.weights[name] = 0 * file.weights[name]
    changed = replace(file.thresholds, **CHANGED_THRESHOLDS.get(part, {}))
    source = ModelSource.of(replace(file, thresholds=changed))
    return InProcess(settings, source.open(settings))


@click.command()
@click.argument(
    "part",
    type=click.Choice(["none", *ZEROED_WEIGHTS, *CHANGED_THRESHOLDS]),
)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="fast")
@click.option("--starts", default=0)
@click.option("--absences", default=0)
def main(part: str, folder: Path, model: str, starts: int, absences: int) -> None:
    cv2.setNumThreads(1)
    core = ablated(model, part)
    if crowds := find_crowds(folder):
        report = score_crowds(crowds, lambda: OneTarget(core), starts)
    else:
        report = Study(find_sequences(folder), starts, absences).run(OneTarget(core))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
