"""Telling from a folder's layout which sequences it holds."""

import logging
import os
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from natsort import natsorted

from gatrack.errors import DatasetError
from gatrack.video import IMAGE_SUFFIXES
from gatrack_model.datasets.got10k import is_got10k, read_got10k
from gatrack_model.datasets.lasot import is_lasot, read_lasot
from gatrack_model.datasets.lists import attribute_files, read_attributes, read_names
from gatrack_model.datasets.otb import is_otb, read_otb
from gatrack_model.datasets.sequence import Sequence
from gatrack_model.datasets.tracked import find_table, read_tracked
from gatrack_model.datasets.uav123 import find_annotations, read_uav123
from gatrack_model.formats.ground_truth import read_ground_truth

logger = logging.getLogger(__name__)

_LAYOUT = "groundtruth_rect.txt or the CSV of gatrack track, and either a video or img/"
_GROUND_TRUTH_NAMES = ("groundtruth_rect.txt", "groundtruth.txt")
_FOOTAGE_NAMES = ("video.mp4", "img", "color")
_VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".ts", ".mts", ".wmv")


def find_sequences(folder: Path, names: Path | None = None) -> list[Sequence]:
    """The sequences in `folder`, which may itself be one; only those that `names` lists."""
    if not folder.is_dir():
        raise DatasetError(f"{folder} is not a folder")
    wanted = set(read_names(names)) if names else None
    if annotations := find_annotations(folder):
        sequences = read_uav123(annotations, wanted)
    else:
        sequences = _read_sequences(folder) or _read_children(folder, wanted)
    sequences = [s for s in sequences if wanted is None or s.name in wanted]
    if wanted:
        _check_complete(wanted - {s.name for s in sequences}, f"{names}", folder)
    if not sequences:
        raise DatasetError(
            f"{folder} holds no sequences: each is a folder with {_LAYOUT}, "
            "or part of OTB, UAV123, GOT-10k or LaSOT as downloaded"
        )
    files = attribute_files(annotations or folder)
    return [
        replace(s, attributes=read_attributes(files.get(s.name.lower()), s.benchmark))
        for s in sequences
    ]


def _check_complete(missing: set[str], listing: str, folder: Path) -> None:
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise DatasetError(f"{listing} names {min(missing)[:80]!r}{more}, which {folder} lacks")


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return natsorted(Path(e) for e in entries if e.is_dir() and not e.name.startswith("."))


def _read_children(folder: Path, wanted: set[str] | None) -> list[Sequence]:
    children = _subfolders(folder)
    splits = [c for c in children if c.name in ("train", "val", "test") and _lists_got10k(c)]
    if len(splits) > 1:
        raise DatasetError(f"{folder} has several splits; give one: {', '.join(map(str, splits))}")
    if splits:
        return _read_children(splits[0], wanted)
    if wanted is None and _lists_got10k(folder):
        listed = set(read_names(folder / "list.txt"))
        _check_complete(listed - {c.name for c in children}, f"{folder / 'list.txt'}", folder)
        children = [child for child in children if child.name in listed]
    children = [member for child in children for member in _category(child) or [child]]
    if wanted:
        # Only these are read, since the rest may be millions of boxes.
        videos = wanted | {name.rpartition("-")[0] for name in wanted}
        children = [child for child in children if child.resolve().name in videos]
    found = {child: _read_sequences(child) for child in children}
    if any(found.values()):
        for child, sequences in found.items():
            if not sequences and child.name not in ("att", "anno", "annos"):
                logger.warning("%s is left out: a sequence has %s", child, _LAYOUT)
    return [sequence for sequences in found.values() for sequence in sequences]


def _lists_got10k(folder: Path) -> bool:
    return (folder / "list.txt").is_file() and any(folder.glob("GOT-10k_*"))


def _category(folder: Path) -> list[Path]:
    """LaSOT keeps cat-1, cat-2 and so on in cat/."""
    if any((folder / name).exists() for name in _GROUND_TRUTH_NAMES):
        return []
    pattern = re.escape(folder.name) + r"-\d+"
    return [child for child in _subfolders(folder) if re.fullmatch(pattern, child.name)]


def _read_sequences(folder: Path) -> list[Sequence]:
    # Names, not paths: GOT-10k has 1.4 million images among these entries.
    with os.scandir(folder) as listing:
        entries = {entry.name.lower(): entry.path for entry in listing}
    name = folder.resolve().name
    truth = next((Path(entries[file]) for file in _GROUND_TRUTH_NAMES if file in entries), None)
    truths = {name: truth} if truth else _numbered_truths(name, entries)
    # Of a CSV beside a ground-truth file, nothing says that it is more than a tracker's output.
    table = find_table([truth] if truth else [] if truths else _tables(folder, entries))
    footage = next((Path(entries[file]) for file in _FOOTAGE_NAMES if file in entries), None)
    if (truths or table) and not footage:
        footage = _other_footage(folder, entries)
    if footage and table:
        return read_tracked(name, footage, table)
    if footage and truths:
        return [_read(title, footage, file, set(entries)) for title, file in truths.items()]
    if footage or truths or (table and not _subfolders(folder)):
        lacking = "ground truth" if footage else "footage"
        raise DatasetError(f"{folder} has no {lacking}: a sequence has {_LAYOUT}")
    return []


def _tables(folder: Path, entries: dict[str, str]) -> list[Path]:
    """Results that were left in a folder of sequences do not make it a sequence."""
    tables = _ending_in((".csv",), entries)
    return [] if tables and any(folder.glob("*/groundtruth*.txt")) else tables


def _ending_in(suffixes: tuple[str, ...], entries: dict[str, str]) -> list[Path]:
    return [Path(p) for file, p in entries.items() if file.endswith(suffixes) and file[0] != "."]


def _other_footage(folder: Path, entries: dict[str, str]) -> Path | None:
    """The folder's own images, or its one video."""
    videos = _ending_in(_VIDEO_SUFFIXES, entries)
    images = (file for file in entries if file.endswith(tuple(IMAGE_SUFFIXES)))
    # One image beside a video is its thumbnail.
    if len(list(islice(images, 2))) > bool(videos):
        return folder
    if len(videos) > 1:
        names = " and ".join(sorted(video.name for video in videos))
        raise DatasetError(f"{folder} has both {names}; keep only the one that is labelled")
    return next(iter(videos), None)


def _numbered_truths(name: str, entries: dict[str, str]) -> dict[str, Path]:
    """OTB numbers the files of a video with two targets, and leaves one of Human4's blank."""
    return {
        f"{name}-{match[1]}": Path(path)
        for file, path in natsorted(entries.items())
        if (match := re.fullmatch(r"groundtruth_rect\.(\d+)\.txt", file))
        and Path(path).read_bytes().strip()
    }


def _read(name: str, footage: Path, truth: Path, files: set[str]) -> Sequence:
    if is_got10k(name, files):
        return read_got10k(name, footage, truth)
    if is_lasot(files):
        return read_lasot(name, footage, truth)
    if is_otb(name, footage):
        return read_otb(name, footage, truth)
    return Sequence(name, footage, read_ground_truth(truth))
