"""Frames kept as still images: a folder of them, or the pages of a TIFF."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatrack._sources.image_file import ImageFile
from gatrack._sources.levels import LEVEL_SAMPLES, Levels, Pixels, in_colour, to_8_bits
from gatrack._sources.ordering import in_order
from gatrack.errors import VideoError

TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", *TIFF_SUFFIXES}


class Images:
    def __init__(self, path: Path, files: list[Path] | None = None) -> None:
        """`files` are some of the folder's images, in place of all."""
        self._path = path
        self._files = files or (list_images(path) if path.is_dir() else [])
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
                    pixels = to_8_bits(pixels, self._levels)
                yield in_colour(pixels), None, index

    def _read(self, stack: ImageFile, index: int) -> NDArray[Any]:
        return _first_page(self._files[index]) if self._files else stack.read(index)

    @cached_property
    def _levels(self) -> Levels | None:
        found = []
        with ImageFile(self._path) as stack:
            for index in set(np.linspace(0, self.count - 1, LEVEL_SAMPLES, dtype=int)):
                with suppress(VideoError):  # It is reported when its turn comes.
                    found.append(Levels.of(self._read(stack, int(index))))
        return Levels.spanning(found)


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
    if (stems := in_order(by_stem)) is None:
        raise VideoError(
            f"the order of the images in {folder} is unclear: 1.25 comes before 1.5 as a time, "
            "but after it as a count; give all names the same number of digits after the point"
        )
    return [by_stem[stem] for stem in stems]


def read_image(path: Path) -> Pixels:
    return in_colour(to_8_bits(_first_page(path)))


def _first_page(path: Path) -> NDArray[Any]:
    with ImageFile(path) as file:
        return file.read()
