"""One image file's pages, upright, in grey or BGR, and with all their bits.

Pillow reads the usual kinds. It misreads or shortens many of the others, which go to OpenCV.
"""

import io
import struct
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
from PIL.TiffImagePlugin import TiffImageFile

from gatrack._sources import jpeg
from gatrack._sources.opencv import opencv_for
from gatrack.errors import VideoError

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
# Pillow's names for how a TIFF's samples are stored.
_PLAIN_TIFFS = {"1", "1;I", "L", "L;I", "RGB", "RGBA", "RGBX", "I;16", "I;16B", "I;16N", "F;32F"}
_TAGS = PIL.ExifTags.Base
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
            if (image := self._image) is not None:
                image.seek(page)
                if self._is_usual(image):
                    return upright(self._decode(image), image)
            self._refuse_deep_planes()
            cv2 = self._opencv()
            flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
            if page:
                return np.asarray(cv2.imreadmulti(str(self._path), page, 1, flags=flags)[1][0])
            if (pixels := cv2.imdecode(np.fromfile(self._path, np.uint8), flags)) is None:
                raise ValueError("OpenCV refuses it")
            return np.asarray(pixels)

    def _is_usual(self, image: PIL.ImageFile.ImageFile) -> bool:
        args = image.tile[0].args if image.tile else ""
        layout = str(args[0] if isinstance(args, tuple) else args)
        if not isinstance(image, TiffImageFile):
            return ";16" not in layout or image.mode.startswith("I")
        tags = image.tag_v2
        # Pillow would turn the picture by an XMP note, which viewers leave alone.
        is_noted = _TAGS.Orientation not in tags and _TAGS.Orientation in image.getexif()
        is_signed = 2 in tags.get(_TAGS.SampleFormat, ())
        return layout in _PLAIN_TIFFS and not (is_signed or is_noted)

    def _refuse_deep_planes(self) -> None:
        """Both libraries scramble a TIFF that keeps each colour of over 8 bits apart."""
        with self._path.open("rb") as file:
            if file.peek(2)[:2] in (b"II", b"MM"):
                (tags := PIL.Image.Exif()).load_from_fp(file)
                bits = np.atleast_1d(tags.get(_TAGS.BitsPerSample, 1))
                if tags.get(_TAGS.PlanarConfiguration) == 2 and len(bits) > 1 and bits[0] > 8:
                    raise VideoError(f"{self._path} keeps its colours in planes; interleave them")

    def _decode(self, image: PIL.ImageFile.ImageFile) -> NDArray[Any]:
        if image.format in ("JPEG", "MPO"):
            # This is twice as quick, but also refuses the harmless flaws that Pillow lets pass.
            data = self._path.read_bytes()
            with suppress(ValueError):
                return np.asarray(simplejpeg.decode_jpeg(data, "BGR"))
            if jpeg.is_damaged(data):
                raise ValueError("part of the picture is missing")
        return np.asarray(image) if image.mode.startswith(("I", "F")) else to_bgr(image)

    @cached_property
    def _image(self) -> PIL.ImageFile.ImageFile | None:
        """None for a file that Pillow does not take."""
        file = self._open()
        with suppress(PIL.UnidentifiedImageError, ValueError):
            return PIL.Image.open(file, formats=FORMATS)
        return None

    def _open(self) -> io.BufferedReader:
        try:
            return self.enter_context(self._path.open("rb"))
        except OSError as error:
            raise VideoError(f"cannot read {self._path}: {error.strerror}") from error

    def _opencv(self) -> Any:
        return opencv_for(f"{self._path} is damaged, or is an unusual kind of image, which")

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except VideoError:
            raise
        except Exception as error:  # The decoders raise many kinds.
            raise VideoError(f"{self._path} is not a whole, readable image") from error


def is_deep_png(data: bytes) -> bool:
    return data.startswith(b"\x89PNG") and data[24:25] == b"\x10"


def read_deep_png(data: bytes, header: PIL.Image.Image) -> NDArray[Any]:
    """Upright, in grey or BGR. Pillow would keep only 8 bits of a colour."""
    import av  # It is slow to load, and few frames are deep.

    try:
        [frame] = av.CodecContext.create("png", "r").decode(av.Packet(data))
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    if len(frame.format.components) < 3:
        return upright(frame.to_ndarray(format="gray16le"), header)
    return upright(frame.to_ndarray(format="rgb48le")[..., ::-1], header)


def to_bgr(image: PIL.Image.Image) -> NDArray[np.uint8]:
    image.info.pop("transparency", None)  # It is ignored, which Pillow would warn of.
    data = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "BGR")
    return np.frombuffer(bytearray(data), np.uint8).reshape(image.height, image.width, 3)


def upright(pixels: NDArray[Any], image: PIL.Image.Image) -> NDArray[Any]:
    """A TIFF has no such note: Pillow turns it by its own tags."""
    orientation = None
    with suppress(SyntaxError, ValueError, struct.error):  # A damaged note spoils no picture.
        (exif := PIL.Image.Exif()).load(image.info.get("exif", b""))
        orientation = exif.get(_TAGS.Orientation)
    swaps, down, across = _TURNS.get(orientation or 1, (False, 1, 1))
    return np.ascontiguousarray((pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across])
