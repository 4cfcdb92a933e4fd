"""The `--keyframes` file: a CSV whose rows add, correct and remove targets."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

from charset_normalizer import from_bytes

from gatrack import Box, InvalidBoxError
from gatrack.errors import FileError
from gatrack.geometry import visible_part
from gatrack_cli.formats.tables import FORMULA

_BOX = ("x", "y", "width", "height")
_SYNONYMS = {"left": "x", "top": "y", "w": "width", "h": "height", "id": "target"}
_SYNONYMS |= {"targetid": "target", "track": "target", "trackid": "target", "class": "label"}
_COLUMNS = ("frame", "target", *_BOX, "label")
_EMPTY = ("", "-", "na", "n/a", "nan", "null", "none")
_MAX_NAME_LENGTH = 128


@dataclass
class Keyframes:
    path: Path | None = None
    boxes: dict[int, dict[str, Box | None]] = field(default_factory=dict)
    """By frame and then by target. None removes the target."""
    labels: dict[str, str] = field(default_factory=dict)
    """For every target that the file names."""

    @property
    def marked_frames(self) -> list[int]:
        return sorted(frame for frame, boxes in self.boxes.items() if any(boxes.values()))

    def check_fit(self, width: int, height: int) -> None:
        for frame, boxes in self.boxes.items():
            for target, box in boxes.items():
                try:
                    if box:
                        visible_part(box, width, height)
                except InvalidBoxError as error:
                    where = f"{self.path}, frame {frame}, target {target}"
                    raise FileError(f"{where}: {error}") from error


def read_keyframes(path: Path, other_targets: list[str]) -> Keyframes:
    """`other_targets` are marked on the command line, and the file may correct or remove them."""
    keyframes = Keyframes(path)
    marked = set(other_targets)
    removals: dict[str, int] = {}
    spellings: dict[str, str] = {}
    for line, row in _rows(path):
        try:
            frame, box = _frame(row["frame"]), _box(row)
            target, label = _text(row.get("target", "0")), _text(row.get("label", ""))
            if not 0 < len(target) <= _MAX_NAME_LENGTH:
                raise ValueError(f"a target needs a name of 1 to {_MAX_NAME_LENGTH} characters")
            plain = normalize("NFKC", target).casefold().rstrip(".")
            if (other := spellings.setdefault(plain, target)) != target:
                raise ValueError(f"{other!r} and {target!r} look like one target; spell them alike")
            if keyframes.boxes.setdefault(frame, {}).setdefault(target, box) != box:
                raise ValueError(f"target {target!r} has another row for frame {frame}")
            known = keyframes.labels[target] = keyframes.labels.get(target) or label
            if label and label != known:
                raise ValueError(f"target {target!r} is labelled both {known!r} and {label!r}")
        except ValueError as error:
            raise FileError(f"{path}, line {line}: {error}") from error
        if box:
            marked.add(target)
        else:
            removals.setdefault(target, line)
    for target, line in removals.items():
        if target not in marked:
            raise FileError(f"{path}, line {line}: target {target!r} has no box in any frame")
    if not keyframes.boxes:
        raise FileError(f"{path} has no rows under its header")
    return keyframes


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The header is the first line that names the columns, and it tells the separator."""
    # In so short a text, a guess among older encodings would garble names without a word.
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16"], threshold=100).best()
    if text is None:
        raise FileError(f'{path} is not UTF-8 text; in a spreadsheet, save it as "CSV UTF-8"')
    lines = io.StringIO(normalize("NFC", str(text)), newline=None)
    headers = (
        (number, separator, names)
        for number, line in enumerate(lines, 1)
        for separator in ",;\t|"
        if {"frame", *_BOX} <= set(names := [_column(cell) for cell in line.split(separator)])
    )
    if (header := next(headers, None)) is None:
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
    """Without the apostrophe that the CSV output puts before a formula."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell
