"""One image file's pages, upright, in grey or BGR, and with all their bits."""

import io
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageFile
import simplejpeg
from numpy.typing import NDArray

from gatrack._sources.opencv import opencv_for
from gatrack.errors import VideoError

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# By EXIF orientation: whether rows become columns, and then the steps down and across.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class ImageFile(ExitStack):
    """It stays open, since finding a page anew means reading all before it. Read each page once."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def count_pages(self) -> int:
        with self._refusing_damage():
            if self._image is None:
                return int(self._opencv().imcount(str(self._path)))
            return getattr(self._image, "n_frames", 1)

    def read(self, page: int = 0) -> NDArray[Any]:
        with self._refusing_damage():
            if (image := self._image) is None:
                cv2 = self._opencv()
                flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
                return np.asarray(cv2.imreadmulti(str(self._path), page, 1, flags=flags)[1][0])
            image.seek(page)
            return _upright(self._decode(image), image)

    def _decode(self, image: PIL.ImageFile.ImageFile) -> NDArray[Any]:
        if image.format in ("JPEG", "MPO"):
            # This is twice as quick, but also refuses the harmless flaws that Pillow lets pass.
            with suppress(ValueError):
                return np.asarray(simplejpeg.decode_jpeg(self._path.read_bytes(), "BGR"))
        layout = _layout(image)
        if image.mode.startswith(("I", "F")):
            if image.tile[0].codec_name == "libtiff":  # It has put the bytes in native order.
                _set_layout(image, re.sub(r"B(?=[FS])", "N", layout))
            pixels = np.asarray(image)
            return pixels << 4 if layout == "I;12" else pixels
        if layout.startswith("RGB") and ";16" in layout:
            return _bgr(image).astype(np.uint16) << 8 | self._low_bytes(image.tell(), layout)
        return _bgr(image)

    def _low_bytes(self, page: int, layout: str) -> NDArray[np.uint8]:
        """Of 16-bit colour Pillow keeps the high bytes, so it is told that the order is swapped."""
        self._twin.seek(page)
        _set_layout(self._twin, layout[:-1] + _OTHER_ORDER[layout[-1]])
        return _bgr(self._twin)

    @cached_property
    def _image(self) -> PIL.ImageFile.ImageFile | None:
        """None for a TIFF whose samples Pillow does not know."""
        try:
            return PIL.Image.open(file := self._open(), formats=_FORMATS)
        except PIL.UnidentifiedImageError:
            file.seek(0)
            if file.read(4) in _TIFF_STARTS:
                return None
            raise

    @cached_property
    def _twin(self) -> PIL.ImageFile.ImageFile:
        return PIL.Image.open(self._open(), formats=_FORMATS)

    def _open(self) -> io.BufferedReader:
        try:
            return self.enter_context(self._path.open("rb"))
        except OSError as error:
            raise VideoError(f"cannot read {self._path}: {error.strerror}") from error

    def _opencv(self) -> Any:
        return opencv_for(
            f"{self._path} is damaged, or is a TIFF of 64-bit or colour floats, which"
        )

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except VideoError:
            raise
        except Exception as error:  # The decoders raise many kinds.
            raise VideoError(f"{self._path} is not a whole, readable image") from error


def _layout(image: PIL.ImageFile.ImageFile) -> str:
    """Pillow's name for how the samples are stored, such as RGB;16B."""
    args = image.tile[0].args if image.tile else ""
    return str(args[0] if isinstance(args, tuple) else args)


def _set_layout(image: PIL.ImageFile.ImageFile, layout: str) -> None:
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile in image.tile
    ]


def _bgr(image: PIL.Image.Image) -> NDArray[np.uint8]:
    image.info.pop("transparency", None)  # It is ignored, which Pillow would warn of.
    data = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "BGR")
    return np.frombuffer(bytearray(data), np.uint8).reshape(image.height, image.width, 3)


def _upright(pixels: NDArray[Any], image: PIL.Image.Image) -> NDArray[Any]:
    """A TIFF has no such note: Pillow turns it by its own tags."""
    orientation = None
    with suppress(SyntaxError, ValueError, struct.error):  # A damaged note spoils no picture.
        (exif := PIL.Image.Exif()).load(image.info.get("exif", b""))
        orientation = exif.get(PIL.ExifTags.Base.Orientation)
    swaps, down, across = _TURNS.get(orientation or 1, (False, 1, 1))
    return np.ascontiguousarray((pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across])
