"""gatrack, OpenCV's trackers and a plain PyTorch loop on the same JPEGs, on one core. Linux only.

Every side decodes, and they take turns of a few frames, so the ratios hold on a noisy machine.
"""

import os
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import click
import cv2
import numpy as np
import torch
from peers import PEERS, Peer
from plain import OneTarget, plain_core

import gatrack
from gatrack import Box, Frame, RemoveTarget, SetTarget
from gatrack._private_server import PrivateServer
from gatrack_cli.commands.bench.footage import encode
from gatrack_model.datasets import find_sequences

TURN_FRAMES = 10


def read_clip(folder: Path, limit: int) -> list[Frame]:
    """A sequence, or video.mp4 with a MOT gt.txt, whose targets are set and removed as labelled."""
    edits, footage = defaultdict(list), folder / "video.mp4"
    if (folder / "gt.txt").exists():
        rows = np.loadtxt(folder / "gt.txt", delimiter=",")
        for number in np.unique(rows[:, 1]):
            own, name = rows[rows[:, 1] == number], f"{number:g}"
            first = own[own[:, 0].argmin()]
            edits[int(first[0]) - 1].append(SetTarget(name, Box(*first[2:6])))
            edits[int(own[:, 0].max())].append(RemoveTarget(name))
    else:
        [sequence] = find_sequences(folder)
        edits[0], footage = [SetTarget("0", sequence.boxes[0])], sequence.footage
    frames = islice(gatrack.open_video(footage).frames, limit)
    return [Frame(encode(f.pixels), edits=edits.get(n, ())) for n, f in enumerate(frames)]


class Served:
    """The SDK's plainest call."""

    def __init__(self, client: gatrack.Client | gatrack.LocalClient) -> None:
        self._client, self._session = client, None

    def play(self, frames: list[Frame]) -> list:
        return [self._session.update(frame) for frame in frames]

    def start(self, frame: Frame) -> None:
        self._session = self._client.start_session(frame)


class Loop:
    """One tracker for each target, on a frame that is decoded once."""

    def __init__(self, create) -> None:
        self._create, self._trackers = create, {}

    def start(self, frame: Frame) -> None:
        self._trackers = {}
        self.play([frame])

    def play(self, frames: list[Frame]) -> None:
        for frame in frames:
            pixels = cv2.imdecode(np.frombuffer(frame.image, np.uint8), cv2.IMREAD_COLOR)
            for edit in frame.edits:
                self._trackers.pop(edit.id, None)
            for tracker in self._trackers.values():
                tracker.update(pixels)
            for edit in frame.edits:
                if isinstance(edit, SetTarget):
                    self._trackers[edit.id] = tracker = self._create()
                    tracker.init(pixels, edit.mark.intersection(Box(0, 0, *pixels.shape[1::-1])))


def race(sides: dict, clip: list[Frame]) -> tuple[dict[str, float], list]:
    """Each side's seconds for all frames after the first, and gatrack's results."""
    seconds, results = dict.fromkeys(sides, 0.0), []
    for side in sides.values():
        side.start(clip[0])
    for first in range(1, len(clip), TURN_FRAMES):
        for name, side in sides.items():
            began = time.perf_counter()
            answers = side.play(clip[first : first + TURN_FRAMES])
            seconds[name] += time.perf_counter() - began
            results += answers if name == "gatrack" else []
    return seconds, results


@click.command()
@click.argument("models", type=click.Path(exists=True, path_type=Path))
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--frames", default=300, show_default=True, help="The most from each folder.")
@click.option("--without", multiple=True, type=click.Choice([*PEERS, "plain"]))
def main(models: Path, folders: tuple[Path, ...], frames: int, without: tuple[str, ...]) -> None:
    """MODELS holds the peers' ONNX files. csrt needs opencv-contrib-python-headless."""
    cv2.setNumThreads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    plain = plain_core(torch.device("cpu"))
    with ExitStack() as stack:
        server = stack.enter_context(PrivateServer(device="cpu"))
        client = stack.enter_context(gatrack.Client(server.address))
        sides = {"gatrack": Served(client), "local": Served(gatrack.LocalClient(device="cpu"))}
        sides |= {name: Loop(lambda name=name: Peer(name, models)) for name in PEERS}
        sides["plain"] = Loop(lambda: OneTarget(plain))
        sides = {name: side for name, side in sides.items() if name not in without}
        print("ms a frame, and gatrack's rate as a multiple of that side's")
        totals = dict.fromkeys(sides, 0.0)
        all_results = []
        for folder in folders:
            seconds, results = race(sides, read_clip(folder, frames))
            report(folder.name, seconds, results)
            totals = {name: totals[name] + seconds[name] for name in sides}
            all_results += results
        if len(folders) > 1:
            report("all", totals, all_results)


def report(title: str, seconds: dict[str, float], results: list) -> None:
    targets = [target for result in results for target in result.targets.values()]
    lost = sum(target.box is None for target in targets) / len(targets)
    cells = (
        f"{name} {1000 * taken / len(results):6.1f} {taken / seconds['gatrack']:5.2f}x"
        for name, taken in seconds.items()
    )
    print(
        f"{title:12} {len(targets) / len(results):4.1f} targets {lost:4.0%} lost", *cells, sep=" | "
    )


if __name__ == "__main__":
    main()
