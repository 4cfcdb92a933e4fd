"""The lines of a detection file in MOTChallenge form, as detectors and spreadsheets save them."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gatrack._frames import MAX_LABEL_LENGTH
from gatrack.errors import FileError

_FORM = "frame,id,left,top,width,height,score"
_NAMES = _FORM.split(",")
_HEADER = re.compile(
    r"(frame|im|f)\w*,\w*,(bb(ox)?)?(x1?|xmin|left),(bb(ox)?)?(y1?|ymin|top),"
    r"(bb(ox)?)?w(idth)?,(bb(ox)?)?h(eight)?(,\w*(conf|score|prob)\w*(,.*)?)?"
)
_MOST_CELLS = 10
_EMPTY = ("", "-", "na", "n/a", "nan", "null", "none")
NO_SCORE = -1


class Line(NamedTuple):
    """Frames and pixels count from 0 here, and from 1 in the file."""

    number: int
    frame: int
    x: float
    y: float
    width: float
    height: float
    score: float
    label: str


def read_lines(path: Path) -> Iterator[Line]:
    above: set[str] = set()
    begun = has_header = False
    for number, text in enumerate(_texts(path), 1):
        try:
            # A spreadsheet's errors, such as #REF!, are not comments.
            if not (cells := _split(text)) or re.match(r"#(?![A-Z/0]+[!?]|N/A)", cells[0]):
                continue
            if not begun and 2 * sum(map(_is_number, cells)) <= len(cells):
                has_header |= _is_header(cells)
                above.add(text)
            elif text not in above:
                begun = True
                yield _line(number, cells)
        except (ValueError, csv.Error) as error:
            raise FileError(f"{path}, line {number}: {error}") from error
    if above and not (begun or has_header):
        raise FileError(f"{path} has no line of the form {_FORM}")


def _texts(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4))
            with io.TextIOWrapper(file, encoding, "replace") as lines:
                yield from (line.strip(" \n\0\x1a\ufeff") for line in lines)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def _split(text: str) -> list[str]:
    # Only the first cells decide, since a label may hold any of these.
    found = re.match(r"[^;\t|]{0,20}([;\t|])[^;\t|]*\1", text)
    spaced = "," not in text or re.match(r"[^ ,]+ +[^ ,]", text)
    separator = found[1] if found else " " if spaced else ","
    row = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_header(cells: list[str]) -> bool:
    names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells]
    is_header = len(names) > 4 and any(re.fullmatch(r"frame\w*|x\d?|left", name) for name in names)
    if is_header and not _HEADER.fullmatch(",".join(names)):
        raise ValueError(f"the columns must be {_FORM}, in that order")
    return is_header


def _line(number: int, cells: list[str]) -> Line:
    if not 6 <= len(cells) <= _MOST_CELLS:
        raise ValueError(f"it has {len(cells)} cells, not {_FORM} and up to three more")
    numbers = "".join(cells[:7])
    if "," in numbers and "." in numbers:
        raise ValueError("its numbers have both commas and points; write no thousands separators")
    frame, x, y, width, height = (_number(cells[at], _NAMES[at]) for at in (0, 2, 3, 4, 5))
    if frame == 0:
        raise ValueError("frames count from 1 in this form, so add 1 to every frame number")
    if not (1 <= frame < 2**53 and frame.is_integer()) or re.search(r",\d{3}$", cells[0]):
        raise ValueError(f"the frame must be a plain whole number from 1, not {cells[0]!r}")
    if width < 0 or height < 0:
        raise ValueError("the size of a box cannot be negative")
    if 0 < width <= 1 and 0 < height <= 1 and max(x, y) <= 1:
        raise ValueError("the box must be in pixels, not in fractions of the frame")
    score: float = NO_SCORE
    if len(cells) > 6:
        score = _number(cells[6].removesuffix("%"), "score") / (100 if "%" in cells[6] else 1)
    return Line(number, int(frame) - 1, x - 1, y - 1, width, height, score, _label(cells[7:]))


def _label(rest: list[str]) -> str:
    """The eighth cell, unless it is -1 or begins a place in the world, as in MOT15."""
    if not rest or rest[0].lower() in _EMPTY:
        return ""
    if _is_number(label := rest[0]):
        is_place = len(rest) == 3 and _is_number(rest[1]) and _number(rest[1]) != -1
        kind = _number(label)
        return str(int(kind)) if kind >= 0 and kind.is_integer() and not is_place else ""
    if re.fullmatch(r"\(1\)|1-", label):  # How a spreadsheet may write -1.
        return ""
    if "\ufffd" in label or len(label) > MAX_LABEL_LENGTH:
        raise ValueError(f"a label must be UTF-8 text of up to {MAX_LABEL_LENGTH} characters")
    return label


def _number(cell: str, name: str = "") -> float:
    try:
        if math.isfinite(value := float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))):
            return value
    except ValueError:
        pass
    raise ValueError(f"{name} must be a finite number, not {cell[:40]!r}")


def _is_number(cell: str) -> bool:
    return (
        re.fullmatch(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell) is not None
    )
