"""From a frame as it was sent to upright BGR pixels, once. Its header is checked first."""

import io
import math
import re
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gatrack._frames import RawImage
from gatrack._sources import jpeg
from gatrack._sources.image_file import is_deep_png, read_deep_png, upright
from gatrack._sources.levels import in_colour, to_8_bits
from gatrack.errors import InvalidFrameError, ServerFullError
from gatrack.geometry import FrameSize
from gatrack.video import Pixels
from gatrack_model.tracking.crops import Window

_TO_BGR = {
    "RGB": cv2.COLOR_RGB2BGR,
    "GRAY": cv2.COLOR_GRAY2BGR,
    "BGRA": cv2.COLOR_BGRA2BGR,
    "RGBA": cv2.COLOR_RGBA2BGR,
}
_BY_REDUCTION = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
_NO_MEMORY = re.compile("insufficient memory|allocat", re.IGNORECASE)
# Used directly, since Image.open would apply Pillow's own pixel limit instead of ours.
_READERS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8\xff": JpegImageFile,
    b"\x89PNG": PngImageFile,
    b"RIFF": WebPImageFile,
}


class Picture(NamedTuple):
    size: FrameSize
    pixels: Pixels
    reduction: int = 1
    """How many times smaller than the frame `pixels` is."""

    def cut(self, windows: list[Window]) -> list[Pixels]:
        return [window.cut(self.pixels, reduction=self.reduction) for window in windows]


def stored_size(image: bytes | RawImage, max_pixels: int) -> FrameSize:
    """The size that the frame declares, before any EXIF rotation."""
    return _inspect(image, max_pixels)[0]


def decode(
    image: bytes | RawImage, max_pixels: int, expected: FrameSize | None = None, reduction: int = 1
) -> Picture:
    """The frame must be of the `expected` size once it is upright.

    A JPEG is decoded up to `reduction` times smaller, which is quicker.
    """
    stored, header = _inspect(image, max_pixels)
    if expected and expected not in (stored, stored[::-1]):
        raise _resized(stored, expected)
    if isinstance(image, RawImage):
        reduction, pixels = 1, _from_raw(image)
    else:
        assert header
        reduction = math.gcd(8, reduction, *stored) if reduction > 1 and _scales(header) else 1
        pixels = _from_file(image, header, reduction)
    size = FrameSize(pixels.shape[1] * reduction, pixels.shape[0] * reduction)
    if expected and size != expected:
        raise _resized(size, expected)
    return Picture(size, pixels, reduction)


def _inspect(image: bytes | RawImage, max_pixels: int) -> tuple[FrameSize, ImageFile | None]:
    if isinstance(image, RawImage):
        size, header = FrameSize(*image.pixels.shape[1::-1]), None
    else:
        size = FrameSize(*(header := _read_header(image)).size)
    size.check(max_pixels)
    return size, header


def _scales(header: ImageFile | None) -> bool:
    # Colour that is sampled more coarsely than by two would be reduced twice over.
    return isinstance(header, JpegImageFile) and all(
        max(across, down) <= 2 for _, across, down, _ in header.layer
    )


def _resized(size: FrameSize, expected: FrameSize) -> InvalidFrameError:
    return InvalidFrameError(
        f"the frame is {size}, but this session's frames are {expected}; "
        "resize it, or start a new session"
    )


def _read_header(data: bytes) -> ImageFile:
    if not data:
        raise InvalidFrameError("the frame is empty: 0 bytes, where an image is needed")
    reader = next((r for magic, r in _READERS.items() if data.startswith(magic)), None)
    if reader is None:
        raise InvalidFrameError(
            f"the frame is not a JPEG, PNG or WebP image: its {len(data):,} bytes "
            f"begin with {data[:8]!r}"
        )
    try:
        return reader(io.BytesIO(data))
    except (SyntaxError, OSError, ValueError, EOFError) as error:
        raise InvalidFrameError(
            f"the frame's {len(data):,} bytes are a truncated or damaged {reader.format} image"
        ) from error


def _from_file(data: bytes, header: ImageFile, reduction: int) -> Pixels:
    size = FrameSize(*header.size)
    try:
        if isinstance(header, JpegImageFile):
            return _from_jpeg(data, header, reduction)
        if is_deep_png(data):
            return np.ascontiguousarray(in_colour(to_8_bits(read_deep_png(data, header))))
        return _by_opencv(data, reduction)
    except (MemoryError, ValueError, cv2.error) as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise ServerFullError(f"there is no memory left to decode a {size} frame") from None
        raise InvalidFrameError(
            f"the frame's {len(data):,} bytes are a truncated or damaged {size} image"
        ) from None


def _from_jpeg(data: bytes, header: ImageFile, reduction: int) -> Pixels:
    width, height = (side // reduction for side in header.size)
    least = {"min_width": width, "min_height": height} if reduction > 1 else {}
    try:
        # Unlike OpenCV, it objects to damage. Crops are resampled, so colour needs no smoothing.
        pixels = simplejpeg.decode_jpeg(data, "BGR", fastupsample=True, **least)
    except ValueError as error:
        if _NO_MEMORY.search(str(error)) or jpeg.is_damaged(data):
            raise
        return _by_opencv(data + jpeg.END, reduction)  # It is only untidy, or of a rare kind.
    return np.ascontiguousarray(upright(pixels, header) if "exif" in header.info else pixels)


def _by_opencv(data: bytes, reduction: int) -> Pixels:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), _BY_REDUCTION[reduction])
    if pixels is None:
        raise ValueError("unreadable")
    return np.asarray(pixels, np.uint8)


def _from_raw(raw: RawImage) -> Pixels:
    # OpenCV would copy a strided array for every crop.
    pixels = np.ascontiguousarray(raw.pixels)
    return pixels if raw.order == "BGR" else np.asarray(cv2.cvtColor(pixels, _TO_BGR[raw.order]))
