"""From a frame's bytes to upright BGR pixels. The header is checked before anything is decoded."""

import io

import cv2
import numpy as np
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gatrack.errors import InvalidFrameError, LimitExceededError
from gatrack.v1 import tracker_pb2 as pb
from gatrack.video import Pixels
from gatrack_model.motion import FrameSize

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


def stored_size(frame: pb.Frame, max_pixels: int) -> FrameSize:
    """The size that the frame declares, before any EXIF rotation."""
    if frame.HasField("raw"):
        size = FrameSize(frame.raw.width, frame.raw.height)
    else:
        size = _header_size(frame.encoded)
    if (pixels := size.width * size.height) == 0:
        raise InvalidFrameError(f"the frame is {size}: it needs at least one row and one column")
    if pixels > max_pixels:
        raise LimitExceededError(
            f"the frame is {size}, or {pixels:,} pixels; the limit is {max_pixels:,} pixels"
        )
    return size


def decode(frame: pb.Frame, max_pixels: int, expected: FrameSize | None) -> Pixels:
    """The frame's pixels, which must have the `expected` size once they are upright."""
    stored = stored_size(frame, max_pixels)
    if expected and sorted(stored) != sorted(expected):
        raise _resized(stored, expected)
    pixels = _from_raw(frame.raw) if frame.HasField("raw") else _from_file(frame.encoded, stored)
    if expected and (size := size_of(pixels)) != expected:
        raise _resized(size, expected)
    return pixels


def size_of(pixels: Pixels) -> FrameSize:
    return FrameSize(pixels.shape[1], pixels.shape[0])


def _resized(size: FrameSize, expected: FrameSize) -> InvalidFrameError:
    return InvalidFrameError(
        f"the frame is {size}, but this session's frames are {expected}; "
        "resize it, or start a new session"
    )


def _header_size(data: bytes) -> FrameSize:
    if not data:
        raise InvalidFrameError("the frame is empty: 0 bytes, where an image is needed")
    reader = next((r for magic, r in _READERS.items() if data.startswith(magic)), None)
    if reader is None:
        raise InvalidFrameError(
            f"the frame is not a JPEG, PNG or WebP image: its {len(data):,} bytes "
            f"begin with {data[:8]!r}"
        )
    try:
        return FrameSize(*reader(io.BytesIO(data)).size)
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
