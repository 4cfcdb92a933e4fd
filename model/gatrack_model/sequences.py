"""Sequence folders: a video or a folder of images, beside its ground truth."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from natsort import natsorted

from gatrack.errors import DatasetError
from gatrack.geometry import Box
from gatrack.video import IMAGE_SUFFIXES, Pixels, open_video
from gatrack_model.ground_truth import read_ground_truth

logger = logging.getLogger(__name__)

_LAYOUT = "groundtruth_rect.txt, and either video.mp4 or img/"
_GROUND_TRUTH_NAMES = ("groundtruth_rect.txt", "groundtruth.txt")
_FOOTAGE_NAMES = ("video.mp4", "img", "color")


@dataclass(frozen=True)
class Sequence:
    name: str
    footage: Path
    boxes: list[Box | None]

    def frames(self) -> Iterator[Pixels]:
        """Raises unless there is exactly one frame per box, as they could not be paired."""
        count = 0
        for count, frame in enumerate(open_video(self.footage).frames, 1):
            if count <= len(self.boxes):
                yield frame.pixels
        if count != len(self.boxes):
            raise DatasetError(
                f"{self.footage} has {count} frames, but its ground truth has {len(self.boxes)} "
                "boxes; give one line per frame, with 0,0,0,0 where the target is absent"
            )

    def check_length(self) -> None:
        """Raises as `frames` would, but at once. Only a doubtful count costs a full decode."""
        if open_video(self.footage).frame_count != len(self.boxes):
            for _ in self.frames():
                pass


def find_sequences(folder: Path) -> list[Sequence]:
    """The sequences in `folder`, which may itself be one."""
    if not folder.is_dir():
        raise DatasetError(f"{folder} is not a folder")
    if own := _read_sequences(folder):
        return own
    children = natsorted(c for c in folder.iterdir() if c.is_dir() and not c.name.startswith("."))
    found = {child: _read_sequences(child) for child in children}
    if not any(found.values()):
        raise DatasetError(f"{folder} holds no sequences: each is a folder with {_LAYOUT}")
    for child, sequences in found.items():
        if not sequences:
            logger.warning("%s is left out: a sequence has %s", child, _LAYOUT)
    return [sequence for sequences in found.values() for sequence in sequences]


def _read_sequences(folder: Path) -> list[Sequence]:
    entries = {entry.name.lower(): entry for entry in folder.iterdir()}
    name = folder.resolve().name
    truth = next((entries[file] for file in _GROUND_TRUTH_NAMES if file in entries), None)
    # OTB numbers the files of a sequence with two targets, and leaves one of them empty.
    numbered = {
        f"{name}-{match[1]}": entry
        for file, entry in natsorted(entries.items())
        if (match := re.fullmatch(r"groundtruth_rect\.(\d+)\.txt", file)) and entry.stat().st_size
    }
    truths = {name: truth} if truth else numbered
    footage = next((entries[file] for file in _FOOTAGE_NAMES if file in entries), None)
    # GOT-10k keeps the images beside the ground truth.
    if truths and not footage and any(e.suffix.lower() in IMAGE_SUFFIXES for e in entries.values()):
        footage = folder
    if footage and truths:
        return [Sequence(title, footage, read_ground_truth(f)) for title, f in truths.items()]
    if footage or truths:
        lacking = "ground truth" if footage else "footage"
        raise DatasetError(f"{folder} has no {lacking}: a sequence has {_LAYOUT}")
    return []
