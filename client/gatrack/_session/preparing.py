"""Checking what callers give as a frame, and bringing it to one form."""

import io
import operator
import os
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
from numpy.typing import NDArray

from gatrack._frames import Detection, Edit, Frame, Image, RawImage
from gatrack._packets import Packet
from gatrack._results import Result, ServerInfo
from gatrack._session.marks import plain_detections, plain_edit
from gatrack._session.reordering import Ordered, Picture, Reorderer
from gatrack._session.shrinking import Shrinker
from gatrack._sources import jpeg
from gatrack._sources.image_file import FORMATS, is_deep_png, read_deep_png, to_bgr
from gatrack._sources.levels import Levels, to_8_bits
from gatrack.errors import (
    InvalidFrameError,
    InvalidInputError,
    LimitExceededError,
    UnsupportedError,
)
from gatrack.geometry import FrameSize

_ORDER_BY_CHANNELS = {1: "GRAY", 3: "BGR", 4: "BGRA"}
_MIN_GREYS = 32


class Prepared(NamedTuple):
    id: int
    timestamp: float | None
    image: bytes | RawImage | Picture
    edits: list[Edit]
    detections: list[Detection] | None

    @property
    def is_droppable(self) -> bool:
        return not self.edits and self.detections is None


class Preparer:
    """Numbers one session's frames, and applies the limits to them."""

    def __init__(self, info: ServerInfo, max_side: int | None) -> None:
        self.shrinker = Shrinker(max_side) if max_side else None
        self.reorderer = Reorderer(info.limits.max_message_bytes // 2)
        self._info, self._limits = info, info.limits
        self._next_id = 0
        self._levels: Levels | None = None

    def prepare(self, given: Ordered, marks: Sequence[Edit] = ()) -> Prepared:
        picture = given if isinstance(given, Picture) else None
        given = given.given if isinstance(given, Picture) else given
        frame = given if isinstance(given, Frame) else Frame(given)
        try:
            number = self._next_id if frame.id is None else operator.index(frame.id)
            timestamp = None if frame.timestamp is None else float(frame.timestamp)
            number.to_bytes(8, signed=True)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(
                f"a frame's id must be a 64-bit integer and its timestamp a number of seconds, "
                f"not {frame.id!r} and {frame.timestamp!r}"
            ) from error
        self._next_id = number + 1
        if not isinstance(frame.edits, Iterable):
            raise InvalidInputError(f"edits must be a list, not {reprlib.repr(frame.edits)}")
        edits = [plain_edit(edit) for edit in (*marks, *frame.edits)]
        try:
            detections = None if frame.detections is None else self._detections(frame.detections)
            if picture:
                self._check_packet(picture.packet)
                timestamp = picture.packet.time_s if timestamp is None else timestamp
                return Prepared(number, timestamp, picture, edits, detections)
            image = self._read(frame.image)
            if isinstance(image, bytes) and is_deep_png(image):
                image = self._stretched(self._deep_png(image))
            if self.shrinker:
                pixels = _decoded(image) if isinstance(image, bytes) else image
                small, edits = self.shrinker.shrink(pixels, edits)
                image = image if small is pixels else small
                detections = detections and self.shrinker.shrink_detections(detections)
            if isinstance(image, bytes):
                return Prepared(number, timestamp, image, edits, detections)
            height, width, channels = image.shape
            FrameSize(width, height).check(self._limits.max_frame_pixels)
        except InvalidInputError as error:
            raise type(error)(f"frame {number}: {error}") from error.__cause__
        raw = RawImage(image, _ORDER_BY_CHANNELS[channels])
        return Prepared(number, timestamp, raw, edits, detections)

    def restore(self, result: Result) -> Result:
        """In the caller's own pixels."""
        return self.shrinker.restore(result) if self.shrinker else result

    def _detections(self, given: Iterable[Detection]) -> list[Detection]:
        if not self._info.detections:
            raise UnsupportedError(
                f"detections need a newer server, or a model that can lose a target; this is "
                f"{self._info.model} in gatrack {self._info.version}"
            )
        return plain_detections(given)

    def _check_packet(self, packet: Packet) -> None:
        if not self._info.packets:
            raise UnsupportedError("this server is too old for packets; send the video's frames")
        if self.shrinker:
            raise InvalidFrameError("max_side cannot shrink a packet; send the video's frames")
        self._check_bytes(len(packet.data))

    def _read(self, image: Image) -> bytes | NDArray[Any]:
        """A file's bytes, or (rows, columns, channels)."""
        if isinstance(image, np.ndarray):
            return _from_array(np.asarray(image))
        if isinstance(image, PIL.Image.Image):
            if not self.shrinker:
                FrameSize(*image.size).check(self._limits.max_frame_pixels)
            pixels = _from_pil(image)
            return _from_array(self._stretched(pixels) if image.mode.startswith("I;16") else pixels)
        if isinstance(image, bytes | bytearray | memoryview):
            return bytes(image)
        if isinstance(image, Packet):
            raise InvalidFrameError(
                "update takes no packets, since a picture may need later ones; use track"
            )
        if not isinstance(image, str | os.PathLike):
            raise InvalidFrameError(
                "an image must be a NumPy array, a PIL image, bytes or a path, "
                f"not {type(image).__name__}"
            )
        try:
            self._check_bytes(Path(image).stat().st_size)
            return Path(image).read_bytes()
        except OSError as error:
            raise InvalidFrameError(f"cannot read {image}: {error.strerror}") from error

    def _deep_png(self, data: bytes) -> NDArray[Any]:
        try:
            header = PIL.Image.open(io.BytesIO(data), formats=["PNG"])
            if not self.shrinker:
                FrameSize(*header.size).check(self._limits.max_frame_pixels)
            return read_deep_png(data, header)
        except InvalidInputError:
            raise
        except (OSError, ValueError, PIL.Image.DecompressionBombError) as error:
            raise _unreadable(data) from error

    def _stretched(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Between the extremes of the session's 16-bit frames so far, as later ones are unknown."""
        if pixels.size:
            self._levels = Levels.spanning([self._levels, Levels.of(pixels)])
        return np.atleast_3d(to_8_bits(pixels, self._levels or Levels(0, 1)))

    def _check_bytes(self, size: int) -> None:
        if size > (limit := self._limits.max_message_bytes):
            raise LimitExceededError(f"the frame takes {size:,} bytes; the limit is {limit:,}")


def _from_array(pixels: NDArray[Any]) -> bytes | NDArray[Any]:
    if pixels.dtype != np.uint8:
        raise InvalidFrameError(f"the array holds {pixels.dtype}; it must hold uint8, 0 to 255")
    if pixels.ndim == 1:  # What cv2.imencode returns.
        return pixels.tobytes()
    channels = 1 if pixels.ndim == 2 else pixels.shape[2] if pixels.ndim == 3 else 0
    if channels not in _ORDER_BY_CHANNELS or pixels.size == 0:
        raise InvalidFrameError(
            f"the array has shape {pixels.shape}; it must be (rows, columns) or "
            "(rows, columns, 1, 3 or 4), with at least one row and one column"
        )
    return pixels[..., None] if pixels.ndim == 2 else pixels


def _decoded(data: bytes) -> NDArray[Any]:
    try:
        pixels = _from_pil(PIL.Image.open(io.BytesIO(data), formats=FORMATS))
    except (OSError, ValueError, PIL.Image.DecompressionBombError):
        pixels = None
    if pixels is None:
        raise _unreadable(data)
    return np.atleast_3d(to_8_bits(pixels))


def _unreadable(data: bytes) -> InvalidFrameError:
    return InvalidFrameError(f"the frame's {len(data):,} bytes are not a whole, readable image")


def _from_pil(image: PIL.Image.Image) -> NDArray[Any]:
    try:
        stored = _unread_file(image)
        if image.format in ("JPEG", "MPO") and stored and jpeg.is_damaged(stored):
            raise ValueError("its JPEG file is truncated or damaged")
        upright = PIL.ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            return np.asarray(upright)
        pixels = to_bgr(upright)
        if is_deep_png(stored) and np.ptp(pixels) < _MIN_GREYS:
            raise ValueError("Pillow flattens its 16-bit colours; give the file's path instead")
        return pixels
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidFrameError(f"the PIL image cannot be read: {error}") from error


def _unread_file(image: PIL.Image.Image) -> bytes:
    """The file behind an image that Pillow has not decoded yet, and would decode without a word."""
    if not (isinstance(image, PIL.ImageFile.ImageFile) and image.tile and image.fp):
        return b""
    if image.format not in ("JPEG", "MPO", "PNG"):
        return b""
    image.fp.seek(0)
    return image.fp.read()
