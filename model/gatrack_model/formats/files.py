"""Writes that leave a file whole or as it was, even after a kill or a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFTS = ".gatrack-*.partial"
"""What a kill can leave behind."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    # The next attempt overwrites a draft that a kill left.
    draft = path.with_name(DRAFTS.replace("*", path.name))
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
