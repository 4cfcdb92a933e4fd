"""The small files beside the boxes: lists of names, flags and attributes."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gatrack.errors import DatasetError
from gatrack_model.formats.ground_truth import read_text

# In the order of the flags in each benchmark's files.
_ATTRIBUTES = {
    "otb": "IV OPR SV OCC DEF MB FM IPR OV BC LR",
    "uav123": "SV ARC LR FM FOC POC OV BC IV VC CM SOB",
    "lasot": "IV POC DEF MB CM ROT BC VC SV FOC FM OV LR ARC",
}


def read_names(path: Path) -> list[str]:
    names = [name for line in read_text(path).splitlines() if (name := line.strip(' \t",;'))]
    if not names:
        raise DatasetError(f"{path} names no sequences; give one name a line")
    return names


def read_flags(path: Path, count: int, of: str = "frame") -> NDArray[np.bool_]:
    """Whether each of `count` whole numbers is above zero."""
    cells = re.findall(r'[^\s,;"]+', read_text(path))
    if wrong := [cell for cell in set(cells) if not cell.isdecimal()]:
        raise DatasetError(f"{path} holds {min(wrong)[:40]!r}; expected whole numbers from 0")
    if len(cells) != count:
        raise DatasetError(f"{path} holds {len(cells)} numbers; expected {count}, one per {of}")
    return np.array([int(cell) > 0 for cell in cells])


def attribute_files(folder: Path) -> dict[str, Path]:
    """By the sequence's name in lower case, as OTB's toolkit spells names its own way."""
    places = ("att", "anno/att", "annos/att")
    return {file.stem.lower(): file for at in places for file in (folder / at).glob("*.txt")}


def read_attributes(path: Path | None, benchmark: str) -> tuple[str, ...]:
    if path is None or benchmark not in _ATTRIBUTES:
        return ()
    names = _ATTRIBUTES[benchmark].split()
    flags = read_flags(path, len(names), "attribute")
    return tuple(name for name, flag in zip(names, flags, strict=True) if flag)
