"""Frames kept as still images: a folder of them, or the pages of a TIFF."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np
from natsort import natsorted, ns
from numpy.typing import NDArray

from gatrack.errors import VideoError

Pixels: TypeAlias = NDArray[np.uint8]

TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", *TIFF_SUFFIXES}
_ANY_DEPTH = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_LEVEL_SAMPLES = 9


class Images:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = list_images(path) if path.is_dir() else []
        if not path.exists():
            raise VideoError(f"cannot read {path}: No such file or directory")
        self.count = len(self._files) or cv2.imcount(str(path))
        if not self.count:
            raise VideoError(f"{path} is not a whole, readable image")

    def frames(
        self, start: int, end: int | None, reverse: bool
    ) -> Iterator[tuple[Pixels, None, int]]:
        if (needed := end if reverse and end is not None else start) >= self.count:
            raise VideoError(f"{self._path} has no frame {needed}; its last is {self.count - 1}")
        indexes = range(self.count)[start : None if end is None else end + 1]
        for index in reversed(indexes) if reverse else indexes:
            try:
                pixels = self._read(index)
            except VideoError as error:
                raise VideoError(f"frame {index}: {error}") from error
            if pixels.dtype != np.uint8:
                low, high = self._levels or _extremes(pixels)
                stretched = (pixels.astype(np.float32) - low) * (255 / (high - low or 1))
                pixels = np.nan_to_num(stretched).round().clip(0, 255).astype(np.uint8)
            if pixels.ndim == 2:
                pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
            yield pixels, None, index

    def _read(self, index: int) -> NDArray[Any]:
        if self._files:
            return _decode(self._files[index], _ANY_DEPTH)
        is_read, pages = cv2.imreadmulti(str(self._path), index, 1, flags=_ANY_DEPTH)
        if not is_read:
            raise VideoError(f"{self._path} has a page that cannot be read")
        return pages[0]

    @cached_property
    def _levels(self) -> tuple[float, float] | None:
        """Black and white for deep images, which seldom fill their bits. All frames share them."""
        found: list[float] = []
        for index in set(np.linspace(0, self.count - 1, _LEVEL_SAMPLES, dtype=int)):
            with suppress(VideoError):  # It is reported when its turn comes.
                found += _extremes(self._read(int(index)))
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
    return np.asarray(_decode(path, cv2.IMREAD_COLOR), np.uint8)


def _decode(path: Path, flags: int) -> NDArray[Any]:
    try:
        data = np.fromfile(path, np.uint8)
    except OSError as error:
        raise VideoError(f"cannot read {path}: {error.strerror}") from error
    with suppress(cv2.error):
        if (pixels := cv2.imdecode(data, flags)) is not None:
            return pixels
    raise VideoError(f"{path} is not a whole, readable image")


def _extremes(pixels: NDArray[Any]) -> tuple[float, float]:
    # The median takes out a sensor's hot and dead pixels.
    smooth = cv2.medianBlur(np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0), 3)
    return float(smooth.min()), float(smooth.max())
