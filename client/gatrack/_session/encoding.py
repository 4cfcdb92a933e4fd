"""Turning a session's frames into the contract's messages."""

import secrets

import numpy as np
import simplejpeg

from gatrack._frames import Edit, Frame, Image, MoveTarget, Numbers, Points, RemoveTarget, Targets
from gatrack._results import Limits
from gatrack._session.feed import Request
from gatrack._session.marks import first_edits
from gatrack._session.preparing import Prepared, Preparer
from gatrack.geometry import Box
from gatrack.masks import RunLengths
from gatrack.v1 import tracker_pb2 as pb

_MAX_JPEG_SIDE = 65_500
_SEQUENCE_BYTES = 20


class Encoder(Preparer):
    """It applies the limit on size too, because gRPC ends a whole stream over one large message."""

    def __init__(
        self, limits: Limits, jpeg_quality: int | None, max_side: int | None = None
    ) -> None:
        super().__init__(limits, max_side)
        self._jpeg_quality = jpeg_quality

    def start(self, frame: Frame | Image, targets: Targets, masks: bool) -> pb.StartSessionRequest:
        request = pb.StartSessionRequest(masks=bool(masks), request_key=secrets.token_hex(16))
        self._fill(request.frame, self.prepare(frame, first_edits(targets)))
        self._check_bytes(request.ByteSize())
        return request

    def track(self, frame: Frame | Image) -> Request:
        request, prepared = pb.TrackRequest(), self.prepare(frame)
        self._fill(request.frame, prepared)
        self._check_bytes(request.ByteSize() + _SEQUENCE_BYTES)
        return Request(prepared.id, bool(prepared.edits), request)

    def follow(self, session: pb.SessionInfo) -> None:
        """Go on from the session's last frame."""
        self._next_id = session.last_answer.frame_id + 1
        if self.shrinker:
            self.shrinker.sent = session.width, session.height

    def _fill(self, message: pb.Frame, frame: Prepared) -> None:
        message.id = frame.id
        if frame.timestamp is not None:
            message.timestamp = frame.timestamp
        message.edits.extend(map(_edit, frame.edits))
        if isinstance(frame.image, bytes):
            message.encoded = frame.image
            return
        pixels, order = frame.image
        if self._jpeg_quality is None or max(pixels.shape) > _MAX_JPEG_SIDE:
            raw = message.raw
            raw.height, raw.width = pixels.shape[:2]
            raw.format, raw.pixels = getattr(pb, f"PIXEL_FORMAT_{order}"), pixels.tobytes()
        else:
            message.encoded = simplejpeg.encode_jpeg(
                np.ascontiguousarray(pixels), self._jpeg_quality, order, colorsubsampling="420"
            )


def _edit(edit: Edit) -> pb.Edit:
    if isinstance(edit, RemoveTarget):
        return pb.Edit(target_id=edit.id, remove=pb.RemoveTarget())
    if isinstance(edit, MoveTarget):
        return pb.Edit(target_id=edit.id, move=pb.MoveTarget(center=_point(edit.center)))
    if isinstance(mark := edit.mark, RunLengths):
        marked = pb.SetTarget(
            mask=pb.Mask(width=mark.width, height=mark.height, counts=mark.counts)
        )
    elif isinstance(mark, Points):
        positive, negative = map(_point, mark.positive), map(_point, mark.negative)
        marked = pb.SetTarget(points=pb.Points(positive=positive, negative=negative))
    else:
        marked = pb.SetTarget(box=pb.Box(**Box(*mark)._asdict()))
    return pb.Edit(target_id=edit.id, set=marked)


def _point(at: Numbers) -> pb.Point:
    return pb.Point(x=at[0], y=at[1])
