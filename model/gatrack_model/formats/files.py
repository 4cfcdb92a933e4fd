"""Writes that leave a file or folder whole or as it was, even after a kill or a power cut."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFTS = ".gatrack-*.partial"
"""What a kill can leave behind."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a file, or make a folder, that becomes `path` if the block succeeds.

    Close the draft within the block. A symlink is followed, and a folder that holds anything is
    never replaced. A pipe or a device cannot be replaced, so it is its own draft.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path
        return
    path = path.resolve()
    prefix, suffix = _affixes(path)
    # A folder of its own keeps two writers apart, and lets the draft have the name's suffix.
    with tempfile.TemporaryDirectory(suffix, prefix, path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        for written in filter(Path.is_file, Path(folder).rglob("*")):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)


def remove_drafts(path: Path) -> None:
    """Frees what killed writers of `path` left. The caller must be its only writer."""
    path = path.resolve()
    for folder in path.parent.glob("*".join(map(glob.escape, _affixes(path)))):
        shutil.rmtree(folder, ignore_errors=True)


def _affixes(path: Path) -> tuple[str, str]:
    prefix, suffix = DRAFTS.split("*")
    # The whole name may already be as long as the file system allows.
    return f"{prefix}{path.name[:40]}-", suffix
