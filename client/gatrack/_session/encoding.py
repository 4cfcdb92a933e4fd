"""Turning what callers send into the contract's messages."""

import operator
import os
import reprlib
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

from gatrack._frames import Frame, Image, SetTarget, Targets
from gatrack._results import Limits, Result
from gatrack._session.marks import encode_edit, first_edits
from gatrack._session.shrinking import Shrinker
from gatrack.errors import InvalidFrameError, InvalidInputError, LimitExceededError
from gatrack.v1 import tracker_pb2 as pb

_FORMAT_BY_CHANNELS = {1: pb.PIXEL_FORMAT_GRAY, 3: pb.PIXEL_FORMAT_BGR, 4: pb.PIXEL_FORMAT_BGRA}
_MAX_JPEG_SIDE = 65_500
_SEQUENCE_BYTES = 20


class Encoder:
    """Encodes one session's frames and numbers them.

    It applies the server's limits too, because gRPC ends a whole stream over one large message.
    """

    def __init__(
        self, limits: Limits, jpeg_quality: int | None, max_side: int | None = None
    ) -> None:
        self.shrinker = Shrinker(max_side) if max_side else None
        self._limits = limits
        self._jpeg_quality = jpeg_quality
        self._next_id = 0

    def start(self, frame: Frame | Image, targets: Targets, masks: bool) -> pb.StartSessionRequest:
        request = pb.StartSessionRequest(masks=bool(masks), request_key=secrets.token_hex(16))
        self._fill(request.frame, frame, first_edits(targets))
        self._check_bytes(request.ByteSize())
        return request

    def track(self, frame: Frame | Image) -> pb.TrackRequest:
        request = pb.TrackRequest()
        self._fill(request.frame, frame, [])
        self._check_bytes(request.ByteSize() + _SEQUENCE_BYTES)
        return request

    def follow(self, session: pb.SessionInfo) -> None:
        """Go on from the session's last frame."""
        self._next_id = session.last_answer.frame_id + 1
        if self.shrinker:
            self.shrinker.sent = session.width, session.height

    def restore(self, result: Result) -> Result:
        return self.shrinker.restore(result) if self.shrinker else result

    def _fill(self, message: pb.Frame, given: Frame | Image, marks: list[SetTarget]) -> None:
        frame = given if isinstance(given, Frame) else Frame(given)
        try:
            message.id = self._next_id if frame.id is None else operator.index(frame.id)
            if frame.timestamp is not None:
                message.timestamp = float(frame.timestamp)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(
                f"a frame's id must be a 64-bit integer and its timestamp a number of seconds, "
                f"not {frame.id!r} and {frame.timestamp!r}"
            ) from error
        self._next_id = message.id + 1
        if not isinstance(frame.edits, Iterable):
            raise InvalidInputError(f"edits must be a list, not {reprlib.repr(frame.edits)}")
        message.edits.extend(encode_edit(edit) for edit in (*marks, *frame.edits))
        try:
            self._fill_image(message, frame.image)
        except InvalidInputError as error:
            raise type(error)(f"frame {message.id}: {error}") from error.__cause__

    def _fill_image(self, message: pb.Frame, image: Image) -> None:
        if isinstance(image, PIL.Image.Image):
            if not self.shrinker:
                self._check_pixels(*image.size)
            image = _from_pil(image)
        if isinstance(image, np.ndarray):
            self._fill_array(message, image)
        elif isinstance(image, bytes | bytearray | memoryview):
            self._fill_file(message, bytes(image))
        elif isinstance(image, str | os.PathLike):
            try:
                self._check_bytes(Path(image).stat().st_size)
                self._fill_file(message, Path(image).read_bytes())
            except OSError as error:
                raise InvalidFrameError(f"cannot read {image}: {error.strerror}") from error
        else:
            raise InvalidFrameError(
                "an image must be a NumPy array, a PIL image, bytes or a path, "
                f"not {type(image).__name__}"
            )

    def _fill_file(self, message: pb.Frame, data: bytes) -> None:
        if self.shrinker:
            pixels = _decoded(data)
            if (shrunk := self.shrinker.shrink(pixels, message)) is not pixels:
                return self._fill_pixels(message, shrunk)
        message.encoded = data

    def _fill_array(self, message: pb.Frame, pixels: NDArray[Any]) -> None:
        if pixels.dtype != np.uint8:
            raise InvalidFrameError(f"the array holds {pixels.dtype}; it must hold uint8, 0 to 255")
        if pixels.ndim == 1:  # What cv2.imencode returns.
            return self._fill_file(message, pixels.tobytes())
        channels = 1 if pixels.ndim == 2 else pixels.shape[2] if pixels.ndim == 3 else 0
        if channels not in _FORMAT_BY_CHANNELS or pixels.size == 0:
            raise InvalidFrameError(
                f"the array has shape {pixels.shape}; it must be (rows, columns) or "
                "(rows, columns, 1, 3 or 4), with at least one row and one column"
            )
        self._fill_pixels(
            message, self.shrinker.shrink(pixels, message) if self.shrinker else pixels
        )

    def _fill_pixels(self, message: pb.Frame, pixels: NDArray[Any]) -> None:
        height, width, channels = np.atleast_3d(pixels).shape
        self._check_pixels(width, height)
        if self._jpeg_quality is None or max(width, height) > _MAX_JPEG_SIDE:
            raw = message.raw
            raw.width, raw.height, raw.format = width, height, _FORMAT_BY_CHANNELS[channels]
            raw.pixels = pixels.tobytes()
        else:
            options = (cv2.IMWRITE_JPEG_QUALITY, self._jpeg_quality)
            message.encoded = cv2.imencode(".jpg", pixels, options)[1].tobytes()

    def _check_pixels(self, width: int, height: int) -> None:
        if width * height > (limit := self._limits.max_frame_pixels):
            raise LimitExceededError(
                f"the frame is {width}x{height}, or {width * height:,} pixels; "
                f"the limit is {limit:,} pixels"
            )

    def _check_bytes(self, size: int) -> None:
        if size > (limit := self._limits.max_message_bytes):
            raise LimitExceededError(f"the frame takes {size:,} bytes; the limit is {limit:,}")


def _decoded(data: bytes) -> NDArray[Any]:
    with suppress(cv2.error):
        if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)) is not None:
            return pixels
    raise InvalidFrameError(f"the frame's {len(data):,} bytes are not a whole, readable image")


def _from_pil(image: PIL.Image.Image) -> NDArray[Any]:
    try:
        upright = PIL.ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):
            # Pillow would clip these to white. The server keeps the high byte of a 16-bit PNG.
            return np.asarray(np.asarray(upright) >> 8, np.uint8)
        if upright.mode in ("I", "F"):
            return np.asarray(upright)
        return np.asarray(upright.convert("RGB"))[..., ::-1]
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidFrameError(f"the PIL image cannot be read: {error}") from error
