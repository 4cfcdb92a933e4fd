"""What `update` costs `gatrack.Tracker` and TrackerNano on one core, on decoded frames."""

import os
import time
from itertools import islice
from pathlib import Path

import click
import cv2
import numpy as np
from peers import create_nano

import gatrack
from gatrack_model.datasets import find_sequences

TURN_FRAMES = 10


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("models", type=click.Path(exists=True, path_type=Path))
def main(folder: Path, models: Path) -> None:
    """MODELS holds TrackerNano's ONNX files. The two trackers take turns of ten frames."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    cv2.setNumThreads(1)
    ours, theirs, in_sight = [], [], []
    for sequence in find_sequences(folder):
        # All at once, or the decoder's threads would read ahead during a tracker's turn.
        frames, trackers = iter([*sequence.frames()]), (gatrack.Tracker(), create_nano(models))
        first = next(frames)
        for tracker in trackers:
            tracker.init(first, [round(value) for value in sequence.boxes[0]])
        while turn := list(islice(frames, TURN_FRAMES)):
            for tracker, times in zip(trackers, (ours, theirs), strict=True):
                for frame in turn:
                    began = time.perf_counter()
                    found, _ = tracker.update(frame)
                    times.append(1000 * (time.perf_counter() - began))
                    in_sight += [found] * (times is ours)
    print("mean ms a frame, and gatrack's rate as a multiple of TrackerNano's")
    for title, rows in ("in sight", np.array(in_sight)), ("all", slice(None)):
        a, b = np.array(ours)[rows], np.array(theirs)[rows]
        rate = b.sum() / a.sum()
        print(f"{title:8}  {len(a):6} frames  {a.mean():.2f}  {b.mean():.2f}  {rate:.2f}x")


if __name__ == "__main__":
    main()
