"""Bringing deep pictures, which have over 8 bits and seldom fill them, to 8 bits."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8]

LEVEL_SAMPLES = 9
"""How many frames, spread over a recording, give the levels that all of its frames share."""


class Levels(NamedTuple):
    """The values that become black and white."""

    low: float
    high: float

    @classmethod
    def of(cls, pixels: NDArray[Any]) -> Self:
        """The extremes after a 3 x 3 median, which takes out a sensor's hot and dead pixels."""
        values = np.atleast_3d(np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0))
        values = np.pad(values, ((1, 1), (1, 1), (0, 0)), "edge")
        # Sorting columns of three, then rows of three, is far quicker than a median of nine.
        columns = _sorted(values[:-2], values[1:-1], values[2:])
        lows, middles, highs = (_sorted(c[:, :-2], c[:, 1:-1], c[:, 2:]) for c in columns)
        smooth = _sorted(lows[2], middles[1], highs[0])[1]
        return cls(float(smooth.min()), float(smooth.max()))

    @classmethod
    def spanning(cls, several: Iterable["Levels | None"]) -> Self | None:
        values = [value for levels in several if levels for value in levels]
        return cls(min(values), max(values)) if values else None


def to_8_bits(pixels: NDArray[Any], levels: Levels | None = None) -> Pixels:
    """Stretched between `levels`, or else the picture's own."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = levels or Levels.of(pixels)
    stretched = (pixels.astype(np.float32) - low) * (255 / (high - low or 1))
    return np.asarray(np.nan_to_num(stretched).round().clip(0, 255), np.uint8)


def in_colour(pixels: Pixels) -> Pixels:
    return np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels


def _sorted(a: NDArray[Any], b: NDArray[Any], c: NDArray[Any]) -> list[NDArray[Any]]:
    low, high = np.minimum(a, b), np.maximum(a, b)
    return [np.minimum(low, c), np.clip(c, low, high), np.maximum(high, c)]
