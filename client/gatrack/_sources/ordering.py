"""The order of frames, from the numbers in their names."""

import re
from collections.abc import Collection
from decimal import Decimal
from itertools import pairwise
from typing import Any

from natsort import natsorted, ns

_NUMBER = re.compile(r"(\d+(?:[.,]\d+(?![.,]?\d))?)")
_FRACTION = re.compile(r"(?<=\d)[.,](\d+)(?![.,]?\d)")
# A clock's steps differ by less than this factor, even if it skips a frame.
_MAX_UNEVENNESS = 3
_MAX_COUNTER_DIGITS = 5


def in_order(names: Collection[str]) -> list[str] | None:
    """1.25 comes before 1.5 as a time, but after it as two counters. None if either could be."""
    counted = natsorted(names, alg=ns.IGNORECASE)
    fractions = [digits for name in counted for digits in _FRACTION.findall(name)]
    if not fractions or (timed := sorted(counted, key=_as_times)) == counted:
        return counted
    # Only a time is written 1.05 beside 1.1, and only a counter 1.10 beside 1.9.
    padded = [len(digits) for digits in fractions if re.match(r"0\d", digits)]
    if padded and max(padded) > min(map(len, fractions)):
        return timed
    if any(re.search(r"\d0$", digits) for digits in fractions):
        return counted
    counts = [int(digits[-1]) for name in counted if (digits := _FRACTION.findall(name))]
    if len(steps := _rises(counts)) > 1 and len(set(steps)) == 1:
        return counted
    # Zeros may also pad a counter that later outgrows them, but that would have shown above.
    if padded:
        return timed
    ticks = _rises([_as_times(name)[-2] for name in timed if _NUMBER.search(name)])
    is_steady = bool(ticks) and max(ticks) <= _MAX_UNEVENNESS * min(ticks)
    is_plain = all(map(_NUMBER.fullmatch, names)) or max(map(len, fractions)) > _MAX_COUNTER_DIGITS
    return timed if is_steady or is_plain else None


def _as_times(name: str) -> list[Any]:
    """Text and numbers by turns."""
    parts = enumerate(_NUMBER.split(name.casefold()))
    return [Decimal(part.replace(",", ".")) if index % 2 else part for index, part in parts]


def _rises(values: list[Any]) -> list[Any]:
    return [after - before for before, after in pairwise(values) if after > before]
