"""MOTChallenge folders: one video, and many people who hide each other."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from natsort import natsorted
from numpy.typing import NDArray

from gatrack.errors import DatasetError
from gatrack.geometry import Box
from gatrack.video import Pixels, open_video
from gatrack_model.formats.ground_truth import Rows, read_text

_TRUTHS, _FOOTAGE = ("gt/gt.txt", "gt.txt"), ("img1", "img", "video.mp4")
_DETECTIONS = "det/det.txt", "det.txt"
_PEDESTRIAN = 1
# Riders, people who never move, figures such as mannequins, and reflections. MOT20 adds vehicles.
_DISTRACTORS, _MOT20_DISTRACTORS = (2, 7, 8, 12), (2, 6, 7, 8, 12)
_VISIBLE, _MARKABLE = 0.5, 0.8
_MIN_VISIBLE_FRAMES = 20
# A tracker must also notice that a person has gone.
_FRAMES_AFTER = 30


class Person(NamedTuple):
    """Frames count from 0."""

    name: str
    first: int
    last: int
    labels: dict[int, Box]
    """Cut off at the frame's edge, but whole behind things."""
    visible: set[int]


class Truth(NamedTuple):
    """What identities are scored against."""

    rows: Rows
    """Frame, id, x, y, width and height. Frames and pixels count from 0."""
    scored: NDArray[np.bool_]
    distractors: NDArray[np.bool_]
    """A box on one of these is neither right nor wrong."""


@dataclass(frozen=True)
class Crowd:
    name: str
    footage: Path
    lines: Rows
    """Those of gt.txt, each with frame, id, x, y, width, height, flag, class and visibility."""

    @cached_property
    def table(self) -> Rows:
        """A row for each label that is scored: frame, id, x, y, width, height and visibility."""
        scored: Rows = self.lines[self.lines[:, 6] != 0]
        return np.delete(scored, [6, 7], axis=1)

    def detections(self, name: Path | None = None) -> Path | None:
        """The file of that name in its folder, or the benchmark's own."""
        return _first(self.footage.parent, (str(name), f"det/{name}") if name else _DETECTIONS)

    def truth(self) -> Truth:
        flags, classes = self.lines[:, 6:8].T
        if not (scored := (flags != 0) & (classes <= _PEDESTRIAN)).any():
            raise DatasetError(
                f"the gt.txt of {self.name} has no line whose class, the eighth number, is 1"
            )
        pairs, counts = np.unique(self.lines[scored, :2], axis=0, return_counts=True)
        for frame, number in pairs[counts > 1]:
            raise DatasetError(
                f"the gt.txt of {self.name} has id {number:g} twice in frame {frame:.0f}"
            )
        kinds = _MOT20_DISTRACTORS if self.name.startswith("MOT20") else _DISTRACTORS
        return Truth(self.lines[:, :6] - (1, 0, 1, 1, 0, 0), scored, np.isin(classes, kinds))

    def frames(self) -> Iterator[Pixels]:
        count = 0
        for count, frame in enumerate(open_video(self.footage).frames, 1):  # noqa: B007
            yield frame.pixels
        self.check_count(count)

    def check_count(self, count: int) -> None:
        if count < (labelled := int(self.table[:, 0].max())):
            raise DatasetError(
                f"{self.footage} has {count} frames, but labels up to frame {labelled}"
            )

    def people(self, picture: Box) -> Iterator[Person]:
        """Each is marked when first nearly whole in the picture. Passing glimpses are left out."""
        for name, labels, visible, marks in self._labels(picture):
            if marks and sum(map(min(marks).__lt__, visible)) >= _MIN_VISIBLE_FRAMES:
                yield Person(name, min(marks), max(labels) + _FRAMES_AFTER, labels, visible)

    def visible_boxes(self, picture: Box) -> Iterator[dict[int, Box]]:
        """For each person who shows at all, by frame."""
        for _, labels, visible, _ in self._labels(picture):
            if visible:
                yield {frame: labels[frame] for frame in visible}

    def _labels(self, picture: Box) -> Iterator[tuple[str, dict[int, Box], set[int], list[int]]]:
        """Each person's name and boxes, and the frames where they are visible and markable."""
        for number in np.unique(self.table[:, 1]):
            labels, visible, marks = {}, set(), []
            for frame, _, *whole, visibility in self.table[self.table[:, 1] == number].tolist():
                if box := Box(*whole).intersection(picture):
                    labels[index := int(frame) - 1] = box
                    visible |= {index} if visibility >= _VISIBLE else set()
                    marks += [index] * (visibility >= _MARKABLE and box.iou(Box(*whole)) > 0.99)
            yield f"{self.name}/{number:g}", labels, visible, marks


def find_crowds(folder: Path) -> list[Crowd]:
    """The folder itself, or those in it. Empty if it has another layout."""
    if not folder.is_dir() or any(folder.glob("groundtruth*.txt")):
        return []
    if crowd := _read(folder):
        return [crowd]
    children = (child for child in natsorted(folder.iterdir()) if not child.name.startswith("."))
    children = (child for child in children if _first(child, _TRUTHS))
    crowds = [child for child in children if not any(child.glob("groundtruth*.txt"))]
    if crowds and (sequence := next(folder.glob("*/groundtruth*.txt"), None)):
        raise DatasetError(
            f"{folder} mixes MOTChallenge folders, such as {crowds[0].name}, with sequences, "
            f"such as {sequence.parent.name}; give each kind a folder of its own"
        )
    return [crowd for child in crowds if (crowd := _read(child))]


def _read(folder: Path) -> Crowd | None:
    if not (truth := _first(folder, _TRUTHS)):
        return None
    if not (footage := _first(folder, _FOOTAGE)):
        raise DatasetError(f"{folder} has no footage beside its gt.txt: img1/, img/ or video.mp4")
    lines = [line for line in read_text(truth).splitlines() if line.strip(" ,\t")]
    rule = "each line is frame,id,x,y,w,h, and may go on with flag,class,visibility"
    try:
        rows = np.loadtxt(
            io.StringIO("\n".join(lines) or "-"), delimiter=",", quotechar='"', ndmin=2
        )
    except ValueError as error:
        raise DatasetError(f"{truth}: {rule}; {error}") from error
    if rows.shape[1] < 6 or not np.isfinite(rows).all() or rows[:, 0].min() < 1:
        raise DatasetError(f"{truth}: {rule}, all finite, with frames counted from 1")
    # A flag of 0 marks what is not scored. MOT15's ten columns end in a place, not a class.
    given = rows[:, :7] if rows.shape[1] > 9 else rows
    rows = np.pad(given, ((0, 0), (0, 9 - given.shape[1])), constant_values=1)
    if not rows[:, 6].any():
        raise DatasetError(f"{truth} has no line whose flag, the seventh number, is not 0")
    return Crowd(folder.resolve().name, footage, rows)


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)
