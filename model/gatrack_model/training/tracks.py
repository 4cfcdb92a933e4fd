"""Labelled objects, in one picture or over many."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gatrack.geometry import Box

_MIN_PASTED_SIZE = 28

Polygons = tuple[NDArray[np.float32], ...]


@dataclass(frozen=True, slots=True)
class Sighting:
    """One object in one picture."""

    image: Path
    box: Box
    polygons: Polygons = ()
    category: str = ""

    @property
    def size(self) -> float:
        return math.sqrt(self.box.area)

    @property
    def can_paste(self) -> bool:
        return bool(self.polygons) and self.size >= _MIN_PASTED_SIZE

    def labels(self) -> bytes:
        return f"{self.image.name} {self.box}".encode()


class Track:
    """The sightings of one object. They are arrays, since a dataset has millions."""

    __slots__ = ("_boxes", "_category", "_files", "_folder", "_frames", "_polygons")

    def __init__(
        self,
        folder: Path,
        rows: Iterable[tuple[int, str, Box]],
        polygons: Sequence[Polygons] = (),
        category: str = "",
    ) -> None:
        """One or more rows of a frame's number, its file in `folder`, and the box.

        Any `polygons` are those of each frame, in order of time.
        """
        frames, files, boxes = zip(*sorted(rows), strict=True)
        self._folder, self._polygons, self._category = folder, polygons, category
        self._frames, self._files, self._boxes = np.array(frames), np.array(files), np.array(boxes)

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Sighting:
        image, box = self._folder / self._files[index], Box(*self._boxes[index].tolist())
        return Sighting(image, box, self._polygons[index] if self._polygons else (), self._category)

    def labels(self) -> bytes:
        return self._folder.name.encode() + self._frames.tobytes() + self._boxes.tobytes()

    def near(self, index: int, frames: int) -> range:
        """The sightings that are at most so many frames from this one."""
        frame = self._frames[index]
        return range(*self._frames.searchsorted([frame - frames, frame + frames + 1]))


def fingerprint(subjects: Iterable[Track | Sighting]) -> int:
    """Changes when objects are added, removed or labelled anew."""
    return sum(zlib.crc32(subject.labels()) for subject in subjects)
