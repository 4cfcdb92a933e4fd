"""What a frame costs `fast` and TrackerNano on one core, from decoded pixels to a box."""

import time
from pathlib import Path
from statistics import fmean, median

import click
import cv2
import torch
from direct import DirectTracker
from peers import Peer

from gatrack_model.datasets import find_sequences
from gatrack_model.evaluation.scores import follow
from gatrack_model.formats.model_file import read_model_file
from gatrack_model.networks.fast.model import load_model


class Timed:
    def __init__(self, tracker) -> None:
        self.init, self._update, self.times = tracker.init, tracker.update, []

    def update(self, frame):
        began = time.perf_counter()
        box = self._update(frame)
        self.times.append(1000 * (time.perf_counter() - began))
        return box


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("models", type=click.Path(exists=True, path_type=Path))
def main(folder: Path, models: Path) -> None:
    """MODELS holds TrackerNano's ONNX files. The two trackers take turns, frame by frame."""
    cv2.setNumThreads(1)
    ours = Timed(DirectTracker(load_model(read_model_file("fast"), torch.device("cpu"))))
    theirs = Timed(Peer("nano", models))
    for sequence in find_sequences(folder):
        for _ in zip(follow(ours, sequence), follow(theirs, sequence), strict=True):
            pass
    for title, average in ("median", median), ("mean", fmean):
        a, b = average(ours.times), average(theirs.times)
        print(f"{title:6}  fast {a:.2f} ms  TrackerNano {b:.2f} ms  ratio {a / b:.2f}")


if __name__ == "__main__":
    main()
