"""Footage beside the CSV that `gatrack track` or `gatrack ui` wrote for it."""

import math
import re
from collections import defaultdict
from pathlib import Path

from gatrack.errors import DatasetError, FileError
from gatrack.geometry import Box
from gatrack_model.datasets.sequence import Sequence
from gatrack_model.formats import box_tables

_MAX_FRAMES = 10_000_000


def find_table(files: list[Path]) -> Path | None:
    """The one that holds results. A `state` column tells them from keyframes, which have gaps."""
    tables = [file for file in files if file.is_file() and "state" in box_tables.column_names(file)]
    if len(tables) > 1:
        names = " and ".join(sorted(table.name for table in tables))
        raise DatasetError(f"{tables[0].parent} has both {names}; keep one as its labels")
    return next(iter(tables), None)


def read_tracked(name: str, footage: Path, table: Path) -> list[Sequence]:
    """A sequence for each target, from its first box to its last row. It is absent where lost."""
    sequences, targets = [], _boxes_by_target(table)
    for target, boxes in targets.items():
        if shown := [frame for frame, box in boxes.items() if box]:
            span = range(min(shown), max(boxes) + 1)
            # The name becomes that of result files.
            safe = re.sub(r"\W", lambda found: f"%{ord(found[0]):02X}", target)
            title = f"{name}-{safe}" if len(targets) > 1 else name
            sequences.append(Sequence(title, footage, [*map(boxes.get, span)], span=span))
    if not sequences:
        raise DatasetError(f"{table} holds no boxes")
    return sequences


def _boxes_by_target(table: Path) -> dict[str, dict[int, Box | None]]:
    targets: dict[str, dict[int, Box | None]] = defaultdict(dict)
    try:
        for line, row in box_tables.read_rows(table):
            where = f"{table}, line {line}"
            if row.frame > _MAX_FRAMES:
                raise DatasetError(f"{where}: the highest frame allowed is {_MAX_FRAMES:,}")
            if row.box and not (min(row.box[2:]) > 0 and math.isfinite(sum(row.box))):
                raise DatasetError(f"{where}: a box must be finite, with a size above 0")
            if targets[row.target].setdefault(row.frame, row.box) != row.box:
                raise DatasetError(f"{where}: {row.target!r} has another row for this frame")
    except FileError as error:
        raise DatasetError(str(error)) from error
    return targets
