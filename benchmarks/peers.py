"""OpenCV's trackers, at their defaults, through the evaluation code of `gatrack eval`."""

import json
from pathlib import Path

import click
import cv2

from gatrack import Box
from gatrack_model.datasets import find_sequences
from gatrack_model.evaluation.report import Study


def create_nano(models: Path):
    parameters = cv2.TrackerNano_Params()
    parameters.backbone = str(models / "nanotrack_backbone_sim.onnx")
    parameters.neckhead = str(models / "nanotrack_head_sim.onnx")
    return cv2.TrackerNano.create(parameters)


def create_vit(models: Path):
    parameters = cv2.TrackerVit_Params()
    parameters.net = str(models / "object_tracking_vittrack_2023sep.onnx")
    return cv2.TrackerVit.create(parameters)


PEERS = {"nano": create_nano, "vit": create_vit, "csrt": lambda _: cv2.TrackerCSRT.create()}


class Peer:
    def __init__(self, name: str, models: Path) -> None:
        self._create = lambda: PEERS[name](models)

    def init(self, frame, box: Box) -> None:
        self._tracker = self._create()
        self._tracker.init(frame, [round(value) for value in box])

    def update(self, frame) -> Box | None:
        found, box = self._tracker.update(frame)
        return Box(*box) if found else None


@click.command()
@click.argument("name", type=click.Choice(PEERS))
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("models", type=click.Path(exists=True, path_type=Path))
@click.option("--starts", default=0)
@click.option("--absences", default=0)
def main(name: str, folder: Path, models: Path, starts: int, absences: int) -> None:
    """MODELS holds the ONNX files. csrt needs opencv-contrib-python-headless."""
    cv2.setNumThreads(1)
    study = Study(find_sequences(folder), starts, absences)
    print(json.dumps(study.run(Peer(name, models))))


if __name__ == "__main__":
    main()
