"""`fast` with one part switched off, through the evaluation code of `gatrack eval`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import click
import cv2
from plain import OneTarget

from gatrack._settings import TrackingSettings
from gatrack_model.backends.onnx_runtime import OnnxBackend
from gatrack_model.catalog import ModelSource
from gatrack_model.datasets import find_sequences
from gatrack_model.evaluation.report import Study
from gatrack_model.formats.model_file import read_model_file
from gatrack_model.in_process import InProcess
from gatrack_model.networks.fast.network import Recent
from gatrack_model.networks.fast.state import EXPERIENCE

ZEROED_WEIGHTS = {"corners": "corners.to_heatmaps.", "judge": "corners.to_correction."}
CHANGED_THRESHOLDS = {
    "continuity": {"continuity_score": 0},
    "colours": {"return_likeness_from": -2, "return_likeness_to": -1},
    "wary-updates": {"adapt_above": 0.3},
    "wide-searches": {"lost_widening": 1, "searches_per_frame": 1, "confirm_above": 2},
}


class WithoutRecent(OnnxBackend):
    """The recent nodes stay those of the marked frame."""

    def commit(self, slots: list[int]) -> None:
        end = sum(math.prod(EXPERIENCE[name]) for name in Recent._fields)
        for slot in slots:
            self._staged[slot][:end] = self._cache[slot]["experience"][:end]
        super().commit(slots)


def ablated(model: str, part: str) -> OneTarget:
    file, settings = read_model_file(model), TrackingSettings()
    for name in file.weights:
        if name.startswith(ZEROED_WEIGHTS.get(part, ())):
            file.weights[name] = 0 * file.weights[name]
    changed = replace(file.thresholds, **CHANGED_THRESHOLDS.get(part, {}))
    source = ModelSource.of(replace(file, thresholds=changed))
    backend = WithoutRecent(*source, settings) if part == "recent" else source.open(settings)
    return OneTarget(InProcess(settings, backend))


@click.command()
@click.argument(
    "part",
    type=click.Choice(["none", *ZEROED_WEIGHTS, "recent", *CHANGED_THRESHOLDS]),
)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="fast")
@click.option("--starts", default=0)
@click.option("--absences", default=0)
def main(part: str, folder: Path, model: str, starts: int, absences: int) -> None:
    cv2.setNumThreads(1)
    print(json.dumps(Study(find_sequences(folder), starts, absences).run(ablated(model, part))))


if __name__ == "__main__":
    main()
