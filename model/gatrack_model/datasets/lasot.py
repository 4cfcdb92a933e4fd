"""LaSOT's sequences, which flag absence beside the boxes and put any numbers in its place."""

from pathlib import Path

import numpy as np

from gatrack_model.datasets.lists import read_flags
from gatrack_model.datasets.sequence import Labels, Sequence
from gatrack_model.formats.ground_truth import read_rows, to_boxes

TEST_LIST = "testing_set.txt"
TEST_SEQUENCES = 280
_FLAG_FILES = ("full_occlusion.txt", "out_of_view.txt")


def is_lasot(files: set[str]) -> bool:
    return not files.isdisjoint(_FLAG_FILES)


def read_lasot(name: str, footage: Path, truth: Path) -> Sequence:
    rows = read_rows(truth)
    absent = np.logical_or(*(read_flags(truth.with_name(file), len(rows)) for file in _FLAG_FILES))
    return Sequence(name, footage, to_boxes(rows, absent), "lasot", Labels(rows, absent))
