"""A project as a table, written a few frames at a time."""

import tempfile
from contextlib import ExitStack
from pathlib import PurePath
from typing import Literal, TextIO, cast

from gatrack import Result
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.tables import SUFFIXES, open_table
from gatrack_cli.ui.library import Work

Format = Literal["csv", "jsonl", "mot", "cvat"]
_FRAMES_AT_ONCE = 100


def export(work: Work, format: Format) -> tuple[str, TextIO]:
    """A name for the download, and a temporary file that the caller reads and closes."""
    frames, project = work.frames, work.project
    labels = {str(target): label for target, label in project.labels().items()}
    clip = Clip(work.name, frames.width, frames.height, frames.count, labels, frames.stored_size())
    stop = max((span.reached for span in project.spans() if span.shape), default=0)
    frames.check(max(stop - 1, 0))  # After a restart, the frames may still be on their way.
    with ExitStack() as stack:
        file = cast(
            TextIO, stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline=""))
        )
        with open_table(format, file, clip) as write:
            for first in range(0, stop, _FRAMES_AT_ONCE):
                last = min(first + _FRAMES_AT_ONCE, stop) - 1
                results = project.results(first, last)
                for frame in range(first, last + 1):
                    write(Result(frame, frames.time_s(frame), results.get(frame, {})))
        file.seek(0)
        stack.pop_all()
    return PurePath(work.name).stem + SUFFIXES[format], file
