"""Sequence folders: a video or a folder of images, beside its ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from natsort import natsorted

from gatrack.errors import DatasetError
from gatrack.geometry import Box
from gatrack.video import Pixels, open_video
from gatrack_model.ground_truth import read_ground_truth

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


def find_sequences(folder: Path) -> list[Sequence]:
    """The sequences in `folder`, which may itself be one."""
    if not folder.is_dir():
        raise DatasetError(f"{folder} is not a folder")
    if only := _read_sequence(folder):
        return [only]
    children = natsorted(child for child in folder.iterdir() if child.is_dir())
    sequences = [sequence for child in children if (sequence := _read_sequence(child))]
    if not sequences:
        raise DatasetError(
            f"{folder} holds no sequences: each is a folder with {_GROUND_TRUTH_NAMES[0]} "
            "and either video.mp4 or img/"
        )
    return sequences


def _read_sequence(folder: Path) -> Sequence | None:
    entries = {entry.name.lower(): entry for entry in folder.iterdir()}
    truth = next((entries[name] for name in _GROUND_TRUTH_NAMES if name in entries), None)
    footage = next((entries[name] for name in _FOOTAGE_NAMES if name in entries), None)
    if truth is None and footage is None:
        return None
    if truth is None:
        raise DatasetError(f"{folder} has footage but no {' or '.join(_GROUND_TRUTH_NAMES)}")
    # GOT-10k keeps the images beside the ground truth.
    return Sequence(folder.resolve().name, footage or folder, read_ground_truth(truth))
