"""CSV files with a row for each frame and target, as `track` writes and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from charset_normalizer import from_bytes

from gatrack.errors import FileError
from gatrack.geometry import Box

_BOX = ("x", "y", "width", "height")
_SYNONYMS = {"left": "x", "top": "y", "w": "width", "h": "height", "id": "target"}
_SYNONYMS |= {"targetid": "target", "track": "target", "trackid": "target", "class": "label"}
_COLUMNS = ("frame", "target", *_BOX, "label")
_EMPTY = ("", "-", "na", "n/a", "nan", "null", "none")
_SEPARATORS = ",;\t|"
_HEAD_BYTES = 4096
# A spreadsheet may take any separator or line break for the start of a cell, even inside quotes.
_CELL_START = rf"(?:^|(?<=[{_SEPARATORS}\r\n]))"
_FORMULA = r"""(?=['"\s\0-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20])"""


class Row(NamedTuple):
    frame: int
    target: str
    box: Box | None
    label: str


def as_text(cell: str) -> str:
    """With an apostrophe wherever a spreadsheet could begin a formula."""
    return re.sub(_CELL_START + _FORMULA, "'", cell)


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each with its line's number."""
    for line, cells in _rows(path):
        try:
            target, label = _text(cells.get("target", "0")), _text(cells.get("label", ""))
            row = Row(_frame(cells["frame"]), target, _box(cells), label)
        except ValueError as error:
            raise FileError(f"{path}, line {line}: {error}") from error
        yield line, row


def column_names(path: Path) -> list[str]:
    """Empty for a file that does not begin as such a table."""
    with path.open("rb") as file:
        # The names are ASCII, to which UTF-16 only adds zeros.
        head = file.read(_HEAD_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
    header = _header(iter(head.splitlines())) if "frame" in head.lower() else None
    return header[2] if header else []


def _header(lines: Iterator[str]) -> tuple[int, str, list[str]] | None:
    """The first line that names the columns: its number, its separator and the names."""
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            if {"frame", *_BOX} <= set(names := [_column(cell) for cell in line.split(separator)]):
                return number, separator, names
    return None


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    # In so short a text, a guess among older encodings would garble names without a word.
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16"], threshold=100).best()
    if text is None:
        raise FileError(f'{path} is not UTF-8 text; in a spreadsheet, save it as "CSV UTF-8"')
    lines = io.StringIO(normalize("NFC", str(text)), newline="")
    if (header := _header(lines)) is None:
        raise FileError(f"{path} needs a line that names its columns: {','.join(_COLUMNS)}")
    above, separator, names = header
    if twice := [name for name in _COLUMNS if names.count(name) > 1]:
        raise FileError(f"{path}, line {above}: two columns give the {twice[0]}")
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            is_comment = re.match(r"#(?![A-Z/0]+[!?]|N/A|\w+\0)", "\0".join(cells))
            if not any(cells) or is_comment or list(map(_column, cells)) == names:
                continue
            if any(cells[len(names) :]):
                raise csv.Error(f"there are {len(cells)} cells under {len(names)} columns")
            cells += [""] * (len(names) - len(cells))
            yield above + rows.line_num, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise FileError(f"{path}, line {above + rows.line_num}: {error}") from error


def _column(cell: str) -> str:
    name = re.sub(r"\(.*\)|[\W_]", "", cell.lower())
    return _SYNONYMS.get(name, name)


def _frame(cell: str) -> int:
    if not (whole := re.fullmatch(r"\+?(\d+)([.,]00?)?", cell)):
        raise ValueError(f"the frame must be a plain whole number from 0, not {cell!r}")
    return int(whole[1])


def _box(row: dict[str, str]) -> Box | None:
    if all(row[name].lower() in _EMPTY for name in _BOX):
        return None
    return Box(*(_number(name, row[name]) for name in _BOX))


def _number(name: str, cell: str) -> float:
    if re.fullmatch(r"[1-9]\d?,\d{3}", cell):
        raise ValueError(f"{name} {cell!r} may be thousands or a decimal; write it without a comma")
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(
            f"{name} must be a number, not {cell!r}; to remove the target, empty all of "
            f"{', '.join(_BOX)}"
        ) from None


def _text(cell: str) -> str:
    """Undoes `as_text`."""
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", cell)
