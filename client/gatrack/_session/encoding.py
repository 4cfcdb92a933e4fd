"""Turning a session's frames into the contract's messages."""

import secrets
from dataclasses import asdict
from typing import Any

import numpy as np
import simplejpeg

from gatrack._frames import (
    Edit,
    Frame,
    Image,
    Lifetimes,
    MoveTarget,
    Numbers,
    Points,
    RemoveTarget,
    Targets,
)
from gatrack._packets import Units
from gatrack._results import ServerInfo
from gatrack._session.feed import Request
from gatrack._session.marks import first_edits
from gatrack._session.preparing import Prepared, Preparer
from gatrack._session.reordering import Ordered, Picture, Sent
from gatrack.masks import RunLengths
from gatrack.v1 import tracker_pb2 as pb

_MAX_JPEG_SIDE = 65_500
_SEQUENCE_BYTES = 20


class Encoder(Preparer):
    """It applies the limit on size too, because gRPC ends a whole stream over one large message."""

    def __init__(
        self, info: ServerInfo, jpeg_quality: int | None, max_side: int | None = None
    ) -> None:
        super().__init__(info, max_side)
        self._jpeg_quality = jpeg_quality

    def start(
        self, frame: Frame | Image, targets: Targets, masks: bool, lifetimes: Lifetimes
    ) -> pb.StartSessionRequest:
        request = pb.StartSessionRequest(
            masks=bool(masks), request_key=secrets.token_hex(16), **asdict(lifetimes)
        )
        prepared = self.prepare(self.reorderer.first(frame), first_edits(targets))
        self._fill(request.frame, prepared)
        if isinstance(prepared.image, Picture):
            fill_packets(request.frame.packets, Sent().units_for(prepared.image))
        self._check_bytes(request.ByteSize())
        return request

    def track(self, frame: Ordered) -> Request:
        """Packets are filled in as the request is sent, since each stream has its own decoder."""
        request, prepared = pb.TrackRequest(), self.prepare(frame)
        self._fill(request.frame, prepared)
        self._check_bytes(request.ByteSize() + _SEQUENCE_BYTES)
        picture = prepared.image if isinstance(prepared.image, Picture) else None
        return Request(prepared.id, prepared.is_droppable, request, picture)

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
        if frame.detections is not None:
            message.detections.SetInParent()
            for each in frame.detections:
                box = _box(each.box)
                message.detections.detections.add(box=box, score=each.score, label=each.label)
        if isinstance(frame.image, Picture):
            return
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


def fill_packets(message: pb.Packets, given: Units) -> None:
    message.index, message.last = given.index, given.last
    if format := given.format:
        codec = pb.CODEC_H264 if format.codec == "h264" else pb.CODEC_H265
        fields: dict[str, Any] = asdict(format) | {"codec": codec}
        message.format.CopyFrom(pb.VideoFormat(**fields))
    for unit in given.units:
        message.packets.add(
            data=unit.data, index=unit.index, keyframe=unit.keyframe, after_gap=unit.after_gap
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
        marked = pb.SetTarget(box=_box(mark))
    return pb.Edit(target_id=edit.id, set=marked)


def _box(box: Numbers) -> pb.Box:
    return pb.Box(x=box[0], y=box[1], width=box[2], height=box[3])


def _point(at: Numbers) -> pb.Point:
    return pb.Point(x=at[0], y=at[1])
