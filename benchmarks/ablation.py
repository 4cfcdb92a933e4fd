"""`fast` with one part switched off, through the evaluation code of `gatrack eval`."""

import json
from dataclasses import replace
from pathlib import Path

import click
import cv2
import torch
from direct import DirectTracker

from gatrack_model.datasets import find_sequences
from gatrack_model.evaluation.report import Study
from gatrack_model.formats.model_file import read_model_file
from gatrack_model.networks.fast.identity import ADAPT_AT_LEAST_ABOVE
from gatrack_model.networks.fast.model import RULES, load_model
from gatrack_model.networks.fast.network import Recent
from gatrack_model.networks.fast.state import EXPERIENCE, unpack

ZEROED_WEIGHTS = {"corners": "corners.to_heatmaps.", "judge": "corners.to_correction."}
FROZEN_STATE = {"recent": Recent._fields}
FIXED_STATE = {
    "continuity": ("trust", 0),
    "colours": ("usual_colours", 1),
    "wary-updates": ("adapt_above", ADAPT_AT_LEAST_ABOVE),
}
CHANGED_RULES = {
    "wide-looks": {"lost_widening": 1, "searches_per_frame": 1, "second_look_above": 2}
}


class Ablated(DirectTracker):
    def __init__(self, model: str, part: str) -> None:
        self._part, file = part, read_model_file(model)
        for name in file.weights:
            if name.startswith(ZEROED_WEIGHTS.get(part, ())):
                file.weights[name] = 0 * file.weights[name]
        loaded = load_model(file, torch.device("cpu"))
        loaded.rules = replace(RULES, **CHANGED_RULES.get(part, {}))
        super().__init__(loaded)

    def remember(self, changes: dict, first: bool) -> None:
        parts = unpack(changes["experience"], EXPERIENCE)
        self._first = parts if first else self._first
        for name in FROZEN_STATE.get(self._part, ()):
            parts[name].copy_(self._first[name])
        if fixed := FIXED_STATE.get(self._part):
            parts[fixed[0]].fill_(fixed[1])
        super().remember(changes, first)


@click.command()
@click.argument(
    "part",
    type=click.Choice(["none", *ZEROED_WEIGHTS, *FROZEN_STATE, *FIXED_STATE, *CHANGED_RULES]),
)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="fast")
@click.option("--starts", default=0)
@click.option("--absences", default=0)
def main(part: str, folder: Path, model: str, starts: int, absences: int) -> None:
    cv2.setNumThreads(1)
    print(json.dumps(Study(find_sequences(folder), starts, absences).run(Ablated(model, part))))


if __name__ == "__main__":
    main()
