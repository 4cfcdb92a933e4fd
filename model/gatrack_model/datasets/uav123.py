"""UAV123, UAV123@10fps and UAV20L: boxes in anno/, and videos in data_seq/ that they share."""

import re
from pathlib import Path

import numpy as np
from natsort import natsorted

from gatrack.errors import DatasetError
from gatrack_model.datasets.sequence import Labels, Sequence
from gatrack_model.formats.ground_truth import read_rows, read_text, to_boxes

_VIDEOS = {"UAV123": "UAV123", "UAV123_10fps": "UAV123_10fps", "UAV20L": "UAV123"}
_SPAN = r"'name'\s*,\s*'(\w+)'.*?'startFrame'\s*,\s*(\d+)\s*,\s*'endFrame'\s*,\s*(\d+)"


def find_annotations(folder: Path) -> Path | None:
    """The set that `folder` is, or else the main one of the download that it is."""
    if folder.name in _VIDEOS and folder.absolute().parent.name == "anno":
        return folder.absolute()
    return next((folder / "anno" / s for s in _VIDEOS if (folder / "anno" / s).is_dir()), None)


def read_uav123(annotations: Path, wanted: set[str] | None) -> list[Sequence]:
    root = annotations.parent.parent
    videos, config = root / "data_seq" / _VIDEOS[annotations.name], root / "configSeqs.m"
    # One file lists several sets, and a name may be in two of them with different lengths.
    spans = {
        (name, int(last) + 1 - int(first)): range(int(first), int(last) + 1)
        for name, first, last in re.findall(_SPAN, read_text(config) if config.exists() else "")
    }
    sequences = []
    for truth in natsorted(annotations.glob("[!.]*.txt")):
        name = truth.stem
        if wanted is not None and name not in wanted:
            continue
        rows, footage = read_rows(truth), videos / re.sub(r"_\d+$", "", name)
        numbers = spans.get((name, len(rows)))
        if (videos / name).is_dir():
            footage = videos / name
            # Some copies give each part a folder of its own, with its images numbered anew.
            numbers = None if re.search(r"_\d+$", name) else numbers
        elif not footage.is_dir():
            raise DatasetError(f"{truth} has no images: {footage} is missing")
        elif numbers is None:
            raise DatasetError(
                f"{name} is {len(rows)} frames of {footage}, but no startFrame and endFrame "
                f"in {config} say which; that file comes with the download"
            )
        labels = Labels(rows, np.asarray(np.isnan(rows).any(axis=1)))
        sequences.append(Sequence(name, footage, to_boxes(rows), "uav123", labels, (), numbers))
    return sequences
