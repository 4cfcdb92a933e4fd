"""Ground-truth files: one box a line, as the tracking benchmarks publish them."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np
from charset_normalizer import from_bytes
from numpy.typing import NDArray

from gatrack.errors import DatasetError
from gatrack.geometry import Box

Rows: TypeAlias = NDArray[np.float64]
"""x, y, width and height for each frame."""

_COLUMN_NAMES = (("x", "left"), ("y", "top"), ("w", "width"), ("h", "height"))


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}") from error
    # Guessing takes a millisecond or more, and a benchmark has tens of thousands of files.
    if data.isascii() and 0 not in data:
        return data.decode()
    if (text := from_bytes(data).best()) is None:
        raise DatasetError(f"{path} is not a text file")
    return str(text)


def read_ground_truth(path: Path) -> list[Box | None]:
    """One box per frame, None where the target is absent."""
    return parse_ground_truth(read_text(path), str(path))


def parse_ground_truth(text: str, name: str) -> list[Box | None]:
    boxes: list[Box | None] = []
    for box, where in _parse(text, name):
        if box.width < 0 or box.height < 0:
            raise DatasetError(f"{where}: the size of a box cannot be negative")
        boxes.append(box if box.area > 0 else None)
    return boxes


def read_rows(path: Path) -> Rows:
    """A benchmark's numbers as they stand. LaSOT's include negative sizes."""
    text = read_text(path)
    # As published, a file needs none of the tolerance below, which is far slower.
    with suppress(ValueError):
        rows = np.loadtxt(text.strip().splitlines() or ["-"], delimiter=",", comments=None, ndmin=2)
        if rows.shape[1] == 4 and not np.isinf(rows).any():
            return rows
    return np.array([box for box, _ in _parse(text, str(path))])


def to_boxes(rows: Rows, absent: NDArray[np.bool_] | bool = False) -> list[Box | None]:
    shown = np.isfinite(rows).all(axis=1) & (rows[:, 2:] > 0).all(axis=1) & np.logical_not(absent)
    pairs = zip(rows.tolist(), shown.tolist(), strict=True)
    return [Box(*row) if is_shown else None for row, is_shown in pairs]


def _parse(text: str, name: str) -> Iterator[tuple[Box, str]]:
    """Each row, and where it stands."""
    begun = False
    for number, line in enumerate(text.splitlines(), 1):
        where = f"{name}, line {number} ({line.strip()[:80]!r})"
        # A spreadsheet's errors, such as #REF!, are not comments.
        is_comment = re.match(r"\s*#(?![A-Z/0]+[!?]|N/A)", line) is not None
        cells = _split(line.lstrip("# \t") if is_comment else line)
        values = [value for value in map(_number, cells) if value is not None]
        if not begun and _names_other_columns(cells):
            raise DatasetError(f"{where}: the columns must be x,y,w,h, from the top-left corner")
        if is_comment or not cells:
            continue
        if len(values) == len(cells) and len(values) in (4, 8):
            begun = True
            yield _box(values, where), where
        elif begun or 2 * len(values) > len(cells):
            raise DatasetError(f"{where}: expected x,y,w,h or the eight numbers of a polygon")
    if not begun:
        raise DatasetError(f"{name} holds no boxes")


def _split(line: str) -> list[str]:
    line = line.replace('"', " ").replace("'", " ").strip()
    cells = re.findall(r"[^\s;|]+", line)
    if re.fullmatch(r"(-?\d+,-?\d+ +){3}-?\d+,-?\d+", line):
        return re.split(r"[, ]+", line)  # The four corners of a polygon.
    if len(cells) in (4, 8) and all(_number(cell) is not None for cell in cells):
        return cells  # Any commas are decimal marks.
    return re.findall(r"[^\s;|,]+", line)


def _number(cell: str) -> float | None:
    if cell.lower() in ("na", "n/a", "#n/a", "null", "none"):
        return math.nan
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _names_other_columns(cells: list[str]) -> bool:
    """Whether a line above the boxes is a header for some other layout, rather than a title."""
    names = [cell.lower().replace("_", "") for cell in cells]
    coordinate = r"(c|cent(er|re))?[xy](\d|min|max|c|cent(er|re))?$|left$"
    if len(names) != 4 or not any(re.match(coordinate, name) for name in names):
        return False
    if any(re.search(r"^c[xy]|^[xy]c|cent", name) for name in names):
        return True
    return not all(name.startswith(known) for name, known in zip(names, _COLUMN_NAMES, strict=True))


def _box(values: list[float], where: str) -> Box:
    if any(math.isnan(value) for value in values):
        return Box(*[math.nan] * 4)
    if not all(math.isfinite(value) for value in values):
        raise DatasetError(f"{where}: a box must be finite")
    if len(values) == 8:
        xs, ys = values[0::2], values[1::2]
        return Box.from_xyxy(min(xs), min(ys), max(xs), max(ys))
    return Box(*values)
