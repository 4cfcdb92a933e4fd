"""From a frame's bytes to upright BGR pixels. The header is checked before anything is decoded."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gatrack.errors import InvalidFrameError, LimitExceededError
from gatrack.v1 import tracker_pb2 as pb
from gatrack.video import Pixels
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.motion import FrameSize
from gatrack_server import jpeg

_RAW_FORMATS: dict[int, tuple[int, int | None]] = {
    pb.PIXEL_FORMAT_BGR: (3, None),
    pb.PIXEL_FORMAT_RGB: (3, cv2.COLOR_RGB2BGR),
    pb.PIXEL_FORMAT_GRAY: (1, cv2.COLOR_GRAY2BGR),
    pb.PIXEL_FORMAT_BGRA: (4, cv2.COLOR_BGRA2BGR),
    pb.PIXEL_FORMAT_RGBA: (4, cv2.COLOR_RGBA2BGR),
}
# Used directly, since Image.open would apply Pillow's own pixel limit instead of ours.
_READERS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8\xff": JpegImageFile,
    b"\x89PNG": PngImageFile,
    b"RIFF": WebPImageFile,
}


@dataclass
class Picture:
    """A frame that is decoded as far as its crops have needed."""

    size: FrameSize
    pixels: Pixels
    reduction: int = 1
    """How many times smaller than the frame."""
    encoded: bytes = b""
    """The file, if `pixels` may be only its upper rows."""

    def cut(self, window: Window) -> Pixels:
        if len(self.pixels) * self.reduction < min(window.last_row, self.size.height):
            self.pixels, self.reduction = _from_file(self.encoded, self.size), 1
        return window.cut(self.pixels, reduction=self.reduction)


def stored_size(frame: pb.Frame, max_pixels: int) -> FrameSize:
    """The size that the frame declares, before any EXIF rotation."""
    return _inspect(frame, max_pixels)[0]


def decode(
    frame: pb.Frame, max_pixels: int, expected: FrameSize | None, windows: Sequence[Window] = ()
) -> Picture:
    """The frame must have the `expected` size once it is upright.

    `windows` are those likely to be cut, and no later one may be closer than all of them.
    """
    stored, header = _inspect(frame, max_pixels)
    if expected and sorted(stored) != sorted(expected):
        raise _resized(stored, expected)
    data = frame.encoded
    if windows and stored == expected and isinstance(header, JpegImageFile):
        rows, reduction = max(w.last_row for w in windows), min(w.reduction for w in windows)
        if part := jpeg.decode_part(header, data, rows, reduction):
            return Picture(stored, *part, data)
    pixels = _from_file(data, stored) if header else _from_raw(frame.raw)
    size = FrameSize(*pixels.shape[1::-1])
    if expected and size != expected:
        raise _resized(size, expected)
    return Picture(size, pixels)


def _inspect(frame: pb.Frame, max_pixels: int) -> tuple[FrameSize, ImageFile | None]:
    header = None if frame.HasField("raw") else _read_header(frame.encoded)
    size = FrameSize(*header.size) if header else FrameSize(frame.raw.width, frame.raw.height)
    if (pixels := size.width * size.height) == 0:
        raise InvalidFrameError(f"the frame is {size}: it needs at least one row and one column")
    if pixels > max_pixels:
        raise LimitExceededError(
            f"the frame is {size}, or {pixels:,} pixels; the limit is {max_pixels:,} pixels"
        )
    return size, header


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


def _from_file(data: bytes, stored: FrameSize) -> Pixels:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InvalidFrameError(
            f"the frame's {len(data):,} bytes are a truncated or damaged {stored} image"
        )
    return np.asarray(pixels, np.uint8)


def _from_raw(raw: pb.RawImage) -> Pixels:
    if raw.format not in _RAW_FORMATS:
        known = ", ".join(map(pb.PixelFormat.Name, _RAW_FORMATS))
        raise InvalidFrameError(f"raw pixel format {raw.format} is not one of {known}")
    channels, conversion = _RAW_FORMATS[raw.format]
    data, needed = raw.pixels, raw.width * raw.height * channels
    if len(data) != needed:
        raise InvalidFrameError(
            f"the frame has {len(data):,} bytes of raw pixels, but {raw.width}x{raw.height} "
            f"in {pb.PixelFormat.Name(raw.format)} needs {needed:,}"
        )
    pixels = np.frombuffer(data, np.uint8).reshape(raw.height, raw.width, channels)
    return pixels if conversion is None else np.asarray(cv2.cvtColor(pixels, conversion), np.uint8)
