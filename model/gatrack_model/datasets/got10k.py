"""GOT-10k's sequences: images, boxes and labels side by side in one folder."""

import re
from pathlib import Path

import numpy as np

from gatrack.errors import DatasetError
from gatrack.video import list_images
from gatrack_model.datasets.lists import read_flags
from gatrack_model.datasets.sequence import Labels, Sequence
from gatrack_model.formats.ground_truth import read_rows, read_text, to_boxes


def is_got10k(name: str, files: set[str]) -> bool:
    return name.startswith("GOT-10k_") or {"absence.label", "cover.label"} <= files


def read_got10k(name: str, footage: Path, truth: Path) -> Sequence:
    rows = read_rows(truth)
    if name.startswith("GOT-10k_Test") and len(rows) == 1:
        rows = np.vstack([rows, np.full((len(list_images(footage)) - 1, 4), np.nan)])
        labels = Labels(rows, np.ones(len(rows), bool), withheld=True)
        return Sequence(name, footage, to_boxes(rows), "got10k", labels)
    # Despite its name, cover.label says how much of the target shows.
    covered = ~read_flags(truth.with_name("cover.label"), len(rows))
    absent = read_flags(truth.with_name("absence.label"), len(rows))
    labels = Labels(rows, covered, _frame_size(truth.with_name("meta_info.ini")))
    return Sequence(name, footage, to_boxes(rows, covered | absent), "got10k", labels)


def _frame_size(path: Path) -> tuple[int, int]:
    if match := re.search(r"^resolution: *\((\d+), *(\d+)\)", read_text(path), re.MULTILINE):
        return int(match[1]), int(match[2])
    raise DatasetError(f"{path} has no line such as 'resolution: (1920, 1080)'")
