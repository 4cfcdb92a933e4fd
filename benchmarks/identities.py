"""HOTA from the same detections, for gatrack and for ByteTrack and BoT-SORT.

The two come from `pip install --no-deps trackers==2.6.1`. With its dependencies, it would replace
the installed OpenCV.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path

import click
import cv2
import numpy as np
import supervision as sv

import gatrack
from gatrack_model.datasets.mot import Crowd, Truth, find_crowds
from gatrack_model.evaluation.identities import as_rows, count, figures
from gatrack_model.formats.detection_file import DetectionFile

PEERS = ("ByteTrack", "BoT-SORT")
NAMES = ("gatrack", *PEERS)
ROWS = ("det-yolox.txt:1,5,10,15", "det.txt:1,10")


@dataclass
class Version:
    """A video that may be reversed, shrunk and thinned out, with its labels and detections."""

    crowd: Crowd
    reverse: bool
    shrink: float
    step: int

    def __post_init__(self) -> None:
        video = gatrack.open_video(self.crowd.footage)
        self.original = next(video.frames).pixels.shape[1::-1]
        self.size = [round(side / self.shrink) for side in self.original]
        self.scales = np.tile(np.divide(self.size, self.original), 2)
        self.order = range(video.frame_count)[:: -self.step if self.reverse else self.step]
        self.frame_rate = (video.frame_rate or 30) / self.step

    def pictures(self) -> Iterator[np.ndarray]:
        for frame in gatrack.open_video(self.crowd.footage, reverse=self.reverse).frames:
            if frame.index in self.order:
                yield cv2.resize(frame.pixels, self.size, interpolation=cv2.INTER_AREA)

    def truth(self) -> Truth:
        whole = self.crowd.truth()
        rows, *kinds = (part[np.isin(whole.rows[:, 0], self.order)] for part in whole)
        rows[:, 0] = (rows[:, 0] - self.order.start) / self.order.step
        rows[:, 2:] *= self.scales
        return Truth(rows, *kinds)

    def detections(self, path: Path, every: int) -> list[list[gatrack.Detection] | None]:
        with closing(DetectionFile(path, every=1)) as file:
            file.fit(*self.original)
            return [
                None
                if number % every
                else [
                    gatrack.Detection(each.box * self.scales, each.score) for each in file.at(frame)
                ]
                for number, frame in enumerate(self.order)
            ]


def run_gatrack(client: gatrack.LocalClient, video: Version, detections: list) -> np.ndarray:
    pairs = zip(video.pictures(), detections, strict=True)
    frames = (gatrack.Frame(pixels, detections=found) for pixels, found in pairs)
    with client.start_session(next(frames)) as session:
        return as_rows(chain([session.first_result], session.track(frames)))


def new_peer(name: str, frame_rate: float):
    from trackers import BoTSORTTracker, ByteTrackTracker  # Only these columns need it.

    if name == "ByteTrack":
        return ByteTrackTracker(frame_rate=frame_rate)
    return BoTSORTTracker(frame_rate=frame_rate, enable_cmc=False)


def run_peer(tracker, detections: list) -> np.ndarray:
    """Between detections, a box keeps its last velocity and size. Growing scores lower."""
    rows, last, moving = [], {}, {}
    for frame, found in enumerate(detections):
        if found is not None:
            xyxy = np.reshape([gatrack.Box(*each.box).xyxy for each in found], (-1, 4))
            scores = np.array([each.score for each in found])
            tracked, moving = tracker.update(sv.Detections(xyxy, confidence=scores)), {}
            for name, box in zip(tracked.tracker_id, sv.xyxy_to_xywh(tracked.xyxy), strict=True):
                if name >= 0:
                    then, before = last.get(name, (frame - 1, box))
                    move = np.subtract(gatrack.Box(*box).center, gatrack.Box(*before).center)
                    moving[name], last[name] = move / (frame - then), (frame, box)
        for name, velocity in moving.items():
            then, box = last[name]
            rows.append((frame, name, *box[:2] + velocity * (frame - then), *box[2:]))
    return np.reshape(rows, (-1, 6))


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--rows",
    multiple=True,
    default=ROWS,
    show_default=True,
    help="A file of detections and the intervals to use it at. A video without it is left out.",
)
@click.option("--only", type=click.Choice(NAMES), multiple=True, help="Run just these trackers.")
@click.option("--reverse", is_flag=True, help="Play each video backwards.")
@click.option("--shrink", default=1.0, help="Divide each video's sides by this.")
@click.option("--step", default=1, help="Keep only every STEPth frame. Intervals count those.")
@click.option("--model", default="fast")
def main(folder, rows, only, reverse, shrink, step, model) -> None:
    """FOLDER is a MOTChallenge folder, or a folder of them. It prints a Markdown table."""
    names = only or NAMES
    print("Each cell is HOTA / IDF1 / identity switches.\n")
    print("| Video | Detections | Every |", *(f"{name} |" for name in names))
    print("|---" * (3 + len(names)) + "|")
    with gatrack.LocalClient(model) as client:
        for crowd, row in product(find_crowds(folder), rows):
            file, _, intervals = row.partition(":")
            if not (path := crowd.detections(Path(file))):
                continue
            video = Version(crowd, reverse, shrink, step)
            for every in map(int, intervals.split(",")):
                detections, cells = video.detections(path, every), [crowd.name, file, every]
                for name in names:
                    if name in PEERS:
                        peer = new_peer(name, video.frame_rate / every)
                        tracked = run_peer(peer, detections)
                    else:
                        tracked = run_gatrack(client, video, detections)
                    scores = figures([count(video.truth(), tracked)])
                    cells.append("{hota:.3f} / {idf1:.3f} / {switches}".format(**scores))
                print("|", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
