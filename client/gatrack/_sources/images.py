"""Frames kept as still images: a folder of them, or the pages of a TIFF."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from natsort import natsorted, ns
from numpy.typing import NDArray

from gatrack._sources.image_file import ImageFile
from gatrack.errors import VideoError

Pixels: TypeAlias = NDArray[np.uint8]

TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", *TIFF_SUFFIXES}
_LEVEL_SAMPLES = 9


class Images:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = list_images(path) if path.is_dir() else []
        with ImageFile(path) as stack:
            self.count = len(self._files) or stack.count_pages()
        if not self.count:
            raise VideoError(f"{path} is not a whole, readable image")

    def frames(
        self, start: int, end: int | None, reverse: bool
    ) -> Iterator[tuple[Pixels, None, int]]:
        if (needed := end if reverse and end is not None else start) >= self.count:
            raise VideoError(f"{self._path} has no frame {needed}; its last is {self.count - 1}")
        indexes = range(self.count)[start : None if end is None else end + 1]
        with ImageFile(self._path) as stack:
            for index in reversed(indexes) if reverse else indexes:
                try:
                    pixels = self._read(stack, index)
                except VideoError as error:
                    raise VideoError(f"frame {index}: {error}") from error
                if pixels.dtype != np.uint8:
                    pixels = _stretched(pixels, *self._levels or _extremes(pixels))
                yield _in_colour(pixels), None, index

    def _read(self, stack: ImageFile, index: int) -> NDArray[Any]:
        return _first_page(self._files[index]) if self._files else stack.read(index)

    @cached_property
    def _levels(self) -> tuple[float, float] | None:
        """Black and white for deep images, which seldom fill their bits. All frames share them."""
        found: list[float] = []
        with ImageFile(self._path) as stack:
            for index in set(np.linspace(0, self.count - 1, _LEVEL_SAMPLES, dtype=int)):
                with suppress(VideoError):  # It is reported when its turn comes.
                    found += _extremes(self._read(stack, int(index)))
        return (min(found), max(found)) if found else None


def list_images(folder: Path) -> list[Path]:
    """The folder's images in counting order, so that 2.jpg comes before 10.jpg."""
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES and not (file.name[0] == "." or file.is_dir())
    ]
    if not files:
        raise VideoError(f"{folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    by_stem: dict[str, Path] = {}
    for file in files:
        if (other := by_stem.setdefault(file.stem, file)) is not file:
            raise VideoError(f"{folder} holds both {other.name} and {file.name}; keep one kind")
    # Times in seconds, such as 0.25 and 0.5, are one number each.
    are_times = all(re.fullmatch(r"\d+(\.\d+)?", stem) for stem in by_stem)
    stems = sorted(by_stem, key=Decimal) if are_times else natsorted(by_stem, alg=ns.IGNORECASE)
    return [by_stem[stem] for stem in stems]


def read_image(path: Path) -> Pixels:
    pixels = _first_page(path)
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        pixels = _stretched(pixels, *_extremes(pixels))
    return _in_colour(pixels)


def _first_page(path: Path) -> NDArray[Any]:
    with ImageFile(path) as file:
        return file.read()


def _in_colour(pixels: Pixels) -> Pixels:
    return np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels


def _stretched(pixels: NDArray[Any], low: float, high: float) -> Pixels:
    stretched = (pixels.astype(np.float32) - low) * (255 / (high - low or 1))
    return np.asarray(np.nan_to_num(stretched).round().clip(0, 255), np.uint8)


def _extremes(pixels: NDArray[Any]) -> tuple[float, float]:
    """After a 3 x 3 median, which takes out a sensor's hot and dead pixels."""
    values = np.atleast_3d(np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0))
    values = np.pad(values, ((1, 1), (1, 1), (0, 0)), "edge")
    # Sorting columns of three, then rows of three, is far quicker than a median of nine.
    columns = _sorted(values[:-2], values[1:-1], values[2:])
    lows, middles, highs = (_sorted(each[:, :-2], each[:, 1:-1], each[:, 2:]) for each in columns)
    smooth = _sorted(lows[2], middles[1], highs[0])[1]
    return float(smooth.min()), float(smooth.max())


def _sorted(a: NDArray[Any], b: NDArray[Any], c: NDArray[Any]) -> list[NDArray[Any]]:
    low, high = np.minimum(a, b), np.maximum(a, b)
    return [np.minimum(low, c), np.clip(c, low, high), np.maximum(high, c)]
