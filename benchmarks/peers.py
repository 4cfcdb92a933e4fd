"""OpenCV's trackers and NanoTrack V3, at their defaults, as `gatrack eval` scores them."""

import json
from pathlib import Path

import click
import cv2
from nanotrack_v3 import NanoTrackV3

from gatrack import Box
from gatrack_model.datasets import find_sequences
from gatrack_model.datasets.mot import find_crowds
from gatrack_model.evaluation.crowds import score_crowds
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


PEERS = {
    "nano": create_nano,
    "nano3": NanoTrackV3,
    "vit": create_vit,
    "csrt": lambda _: cv2.TrackerCSRT.create(),
}


class Peer:
    def __init__(self, name: str, models: Path) -> None:
        self._create = lambda: PEERS[name](models)

    def init(self, frame, box: Box) -> None:
        self._tracker = self._create()
        self._tracker.init(frame, [round(value) for value in box])

    def update(self, frame) -> Box | None:
        found, box = self._tracker.update(frame)
        return Box(*box) if found else None

    def advance(self, frame, edits) -> dict:
        """As a group of one in a crowd."""
        for edit in edits:
            self._name = edit.id
            self.init(frame, edit.mark)
            return {}
        return {self._name: (self.update(frame), self._tracker.getTrackingScore())}

    def close(self) -> None:
        del self._tracker


@click.command()
@click.argument("name", type=click.Choice(PEERS))
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("models", type=click.Path(exists=True, path_type=Path))
@click.option("--starts", default=0)
@click.option("--absences", default=0)
def main(name: str, folder: Path, models: Path, starts: int, absences: int) -> None:
    """MODELS holds the ONNX files. csrt needs opencv-contrib-python-headless."""
    cv2.setNumThreads(1)
    if crowds := find_crowds(folder):
        report = score_crowds(crowds, lambda: Peer(name, models), starts)
    else:
        report = Study(find_sequences(folder), starts, absences).run(Peer(name, models))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
