"""Between the contract's messages and the server's own values. No other code knows both."""

from dataclasses import fields
from typing import Any

import numpy as np
from google.protobuf import json_format

from gatrack import MoveTarget, Point, Points, RemoveTarget, RunLengths, ServerInfo, SetTarget
from gatrack._frames import Detection, Edit, Lifetimes, RawImage
from gatrack._packets import MAX_PACKETS, Unit, Units, VideoFormat
from gatrack.errors import GatrackError, InvalidBoxError, InvalidFrameError, InvalidInputError
from gatrack.geometry import FrameSize
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.results import to_box, to_result
from gatrack.v1.status import code_of, error_from_frame
from gatrack_model.decoding.planes import Planes
from gatrack_model.tracking.detections import check_count
from gatrack_model.tracking.edits import check_sizes
from gatrack_server.engine.engine import MAX_SEQUENCE, Frame
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.sessions import Answer, Summary

_CODECS: dict[int, str] = {pb.CODEC_H264: "h264", pb.CODEC_H265: "hevc"}
_RAW_FORMATS: dict[int, tuple[str, int]] = {
    pb.PIXEL_FORMAT_BGR: ("BGR", 3),
    pb.PIXEL_FORMAT_RGB: ("RGB", 3),
    pb.PIXEL_FORMAT_GRAY: ("GRAY", 1),
    pb.PIXEL_FORMAT_BGRA: ("BGRA", 4),
    pb.PIXEL_FORMAT_RGBA: ("RGBA", 4),
}


def to_frame(message: pb.Frame, settings: Settings, decoded: Planes | None = None) -> Frame:
    """A frame of packets is `decoded` already."""
    edits: list[Edit] = []
    if given := message.edits:
        points = (len(e.set.points.positive) + len(e.set.points.negative) for e in given)
        runs = (len(edit.set.mask.counts) for edit in given)
        check_sizes(len(given), points, runs, settings.max_targets_per_session)
        edits = list(map(_to_edit, given))
    timestamp = message.timestamp if message.HasField("timestamp") else None
    image = _to_raw(message.raw, settings) if message.HasField("raw") else message.encoded
    detections = _to_detections(message.detections) if message.HasField("detections") else None
    numbers = message.sequence, message.acknowledged
    return Frame(message.id, timestamp, decoded or image, edits, *numbers, detections)


def is_droppable(message: pb.Frame) -> bool:
    return not (message.keep or message.edits or message.HasField("detections"))


def to_units(message: pb.Packets) -> Units:
    format = None
    if message.HasField("format"):
        given = message.format
        codec, aspect = _CODECS.get(given.codec, str(given.codec)), given.pixel_aspect or 1
        showing = given.rotation, given.mirrored, aspect
        format = VideoFormat(codec, given.parameter_sets, given.reorder_depth, *showing)
    # One too many is enough for the decoder to refuse them.
    packets = message.packets[: MAX_PACKETS + 1]
    units = [Unit(each.data, each.index, each.keyframe, each.after_gap) for each in packets]
    return Units(format, units, message.index, message.last)


def to_lifetimes(request: pb.StartSessionRequest) -> Lifetimes:
    names = (each.name for each in fields(Lifetimes))
    return Lifetimes(**{name: getattr(request, name) for name in names if request.HasField(name)})


def to_first_frame(
    request: pb.StartSessionRequest, settings: Settings, decoded: Planes | None
) -> Frame:
    frame = to_frame(request.frame, settings, decoded)
    if not request.HasField("box"):
        return frame
    if any(isinstance(edit, SetTarget) and edit.id == "0" for edit in frame.edits):
        raise InvalidInputError("target '0' is marked both by `box` and by a `set` edit; give one")
    return frame._replace(edits=[SetTarget("0", to_box(request.box)), *frame.edits])


def unapplied(message: pb.Frame, error: GatrackError | None) -> Answer:
    """The answer to a frame that was refused, or without an error, dropped."""
    timestamp = message.timestamp if message.HasField("timestamp") else None
    sequence = message.sequence if message.sequence <= MAX_SEQUENCE else 0
    # A copy, since a traceback would keep the frame in memory.
    return Answer(message.id, timestamp, sequence, error and type(error)(str(error)))


def fill_answer(message: pb.FrameAnswer, answer: Answer) -> pb.FrameAnswer:
    message.frame_id, timestamp, message.sequence, outcome = answer
    if timestamp is not None:
        message.timestamp = timestamp
    if outcome is None:
        message.dropped.SetInParent()
    elif isinstance(outcome, GatrackError):
        message.error.code, message.error.message = code_of(outcome), str(outcome)
    else:
        message.result.SetInParent()
        if outcome.started or outcome.ended or outcome.unstarted:
            changes = pb.FrameResult(
                started=outcome.started, ended=outcome.ended, unstarted=outcome.unstarted
            )
            message.result.CopyFrom(changes)
        add = message.result.targets.add
        for name, target in outcome.targets.items():
            state = pb.TARGET_STATE_TRACKING if target.box else pb.TARGET_STATE_LOST
            entry = add(target_id=name, state=state, score=target.score, label=target.label)
            entry.velocity.x, entry.velocity.y = target.velocity
            if known := target.box or target.expected_box:
                box = entry.box if target.box else entry.expected_box
                box.x, box.y, box.width, box.height = known
            if target.whole_box:
                entry.whole_box.CopyFrom(pb.Box(**target.whole_box._asdict()))
            if mask := target.run_lengths:
                entry.mask.CopyFrom(
                    pb.Mask(width=mask.width, height=mask.height, counts=mask.counts)
                )
    return message


def from_answer(answer: Answer) -> pb.FrameAnswer:
    return fill_answer(pb.FrameAnswer(), answer)


def from_summary(summary: Summary) -> pb.SessionInfo:
    return pb.SessionInfo(
        session_id=summary.id,
        width=summary.size.width,
        height=summary.size.height,
        frames_applied=summary.frames_applied,
        last_answer=from_answer(summary.last_answer),
        attached=summary.attached,
        sequence=summary.sequence,
    )


def from_info(info: ServerInfo) -> pb.GetInfoResponse:
    limits = info.limits
    return pb.GetInfoResponse(
        version=info.version,
        device=info.device,
        model=pb.ModelInfo(
            name=info.model,
            digest=info.model_digest,
            reports_loss=info.reports_loss,
            masks=info.masks,
            point_starts=info.point_starts,
        ),
        limits=pb.Limits(
            max_frame_pixels=limits.max_frame_pixels,
            max_message_bytes=limits.max_message_bytes,
            max_targets_per_session=limits.max_targets_per_session,
            max_targets=limits.max_targets,
            max_sessions=limits.max_sessions,
            idle_timeout_seconds=limits.idle_timeout_s,
        ),
        packets=info.packets,
        detections=info.detections,
    )


# A stored session holds its answers and its summary as the contract has them.


def dump_answer(answer: Answer) -> dict[str, Any]:
    return json_format.MessageToDict(from_answer(answer))


def load_answer(stored: dict[str, Any]) -> Answer:
    """Raises ValueError."""
    try:
        message = json_format.ParseDict(stored, pb.FrameAnswer(), ignore_unknown_fields=True)
    except json_format.Error as error:
        raise ValueError(str(error)) from error
    return _to_answer(message)


def dump_summary(summary: Summary) -> bytes:
    return from_summary(summary).SerializeToString()


def load_summary(data: bytes) -> Summary:
    info = pb.SessionInfo.FromString(data)
    size, last = FrameSize(info.width, info.height), _to_answer(info.last_answer)
    return Summary(info.session_id, size, info.frames_applied, last, info.sequence, info.attached)


def _to_answer(message: pb.FrameAnswer) -> Answer:
    result = to_result(message)
    answer = Answer(result.frame_id, result.timestamp, message.sequence, None)
    if message.HasField("error"):
        return answer._replace(outcome=error_from_frame(message.error))
    return answer if message.HasField("dropped") else answer._replace(outcome=result)


def _to_edit(edit: pb.Edit) -> Edit:
    name, mark = edit.target_id, edit.set
    if edit.HasField("remove"):
        return RemoveTarget(name)
    if edit.HasField("move"):
        if not edit.move.HasField("center"):
            raise InvalidBoxError(f"the move of target {name[:128]!r} has no centre")
        return MoveTarget(name, _to_point(edit.move.center))
    if not edit.HasField("set"):
        raise InvalidInputError(f"the edit of target {name[:128]!r} is not a set, move or remove")
    if mark.HasField("box"):
        return SetTarget(name, to_box(mark.box))
    if mark.HasField("points"):
        both = mark.points.positive, mark.points.negative
        return SetTarget(name, Points(*([_to_point(p) for p in points] for points in both)))
    if mark.HasField("mask"):
        return SetTarget(name, RunLengths(mark.mask.width, mark.mask.height, (*mark.mask.counts,)))
    raise InvalidBoxError(f"target {name[:128]!r}: it has no box, points or mask")


def _to_detections(message: pb.Detections) -> list[Detection]:
    check_count(len(message.detections))
    return [
        Detection(to_box(each.box), each.score if each.HasField("score") else 1, each.label)
        for each in message.detections
    ]


def _to_point(point: pb.Point) -> Point:
    return Point(point.x, point.y)


def _to_raw(raw: pb.RawImage, settings: Settings) -> RawImage:
    FrameSize(raw.width, raw.height).check(settings.max_frame_pixels)
    if raw.format not in _RAW_FORMATS:
        known = ", ".join(map(pb.PixelFormat.Name, _RAW_FORMATS))
        raise InvalidFrameError(f"raw pixel format {raw.format} is not one of {known}")
    order, channels = _RAW_FORMATS[raw.format]
    data, needed = raw.pixels, raw.width * raw.height * channels
    if len(data) != needed:
        raise InvalidFrameError(
            f"the frame has {len(data):,} bytes of raw pixels, but {raw.width}x{raw.height} "
            f"in {pb.PixelFormat.Name(raw.format)} needs {needed:,}"
        )
    return RawImage(np.frombuffer(data, np.uint8).reshape(raw.height, raw.width, channels), order)
