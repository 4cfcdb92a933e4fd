"""Ground-truth files: one box a line, as the tracking benchmarks publish them."""

import math
import re
from pathlib import Path

from charset_normalizer import from_path

from gatrack.errors import DatasetError
from gatrack.geometry import Box

_COLUMN_NAMES = (("x", "left"), ("y", "top"), ("w", "width"), ("h", "height"))


def read_ground_truth(path: Path) -> list[Box | None]:
    """One box per frame, None where the target is absent."""
    text = from_path(path).best()
    if text is None:
        raise DatasetError(f"{path} is not a text file")
    return parse_ground_truth(str(text), str(path))


def parse_ground_truth(text: str, name: str) -> list[Box | None]:
    boxes: list[Box | None] = []
    for number, line in enumerate(text.splitlines(), 1):
        where = f"{name}, line {number} ({line.strip()[:80]!r})"
        # A spreadsheet's errors, such as #REF!, are not comments.
        is_comment = re.match(r"\s*#(?![A-Z/0]+[!?]|N/A)", line) is not None
        cells = _split(line.lstrip("# \t") if is_comment else line)
        values = [value for value in map(_number, cells) if value is not None]
        if not boxes and _names_other_columns(cells):
            raise DatasetError(f"{where}: the columns must be x,y,w,h, from the top-left corner")
        if is_comment or not cells:
            continue
        if len(values) == len(cells) and len(values) in (4, 8):
            boxes.append(_box(values, where))
        elif boxes or 2 * len(values) > len(cells):
            raise DatasetError(f"{where}: expected x,y,w,h or the eight numbers of a polygon")
    if not boxes:
        raise DatasetError(f"{name} holds no boxes")
    return boxes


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


def _box(values: list[float], where: str) -> Box | None:
    if any(math.isnan(value) for value in values):
        return None
    if len(values) == 8:
        xs, ys = values[0::2], values[1::2]
        values = list(Box.from_xyxy(min(xs), min(ys), max(xs), max(ys)))
    box = Box(*values)
    if not all(math.isfinite(value) for value in box) or box.width < 0 or box.height < 0:
        raise DatasetError(f"{where}: a box must be finite, and its size cannot be negative")
    return box if box.area > 0 else None
