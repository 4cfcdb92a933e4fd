"""From the contract's replies to what callers get back."""

from gatrack._results import Limits, Result, ServerInfo, SessionInfo, State, Target
from gatrack.geometry import Box, Point
from gatrack.masks import RunLengths
from gatrack.v1 import tracker_pb2 as pb


def to_box(box: pb.Box) -> Box:
    return Box(box.x, box.y, box.width, box.height)


def to_result(answer: pb.FrameAnswer) -> Result:
    targets = {}
    for target in answer.result.targets:
        box = to_box(target.box) if target.HasField("box") else None
        expected = to_box(target.expected_box) if target.HasField("expected_box") else None
        whole = to_box(target.whole_box) if target.HasField("whole_box") else None
        state = State.TRACKING if target.state == pb.TARGET_STATE_TRACKING else State.LOST
        mask = target.mask
        runs = RunLengths(mask.width, mask.height, tuple(mask.counts)) if mask.counts else None
        name, velocity = target.target_id, Point(target.velocity.x, target.velocity.y)
        targets[name] = Target(
            name, box, target.score, state, runs, velocity, expected, target.label, whole
        )
    timestamp = answer.timestamp if answer.HasField("timestamp") else None
    changes = tuple(answer.result.started), tuple(answer.result.ended), answer.result.unstarted
    return Result(answer.frame_id, timestamp, targets, (), *changes)


def to_server_info(info: pb.GetInfoResponse) -> ServerInfo:
    model, limits = info.model, info.limits
    return ServerInfo(
        info.version,
        info.device,
        model.name,
        model.digest,
        model.reports_loss,
        model.masks,
        model.point_starts,
        Limits(
            limits.max_frame_pixels,
            limits.max_message_bytes,
            limits.max_targets_per_session,
            limits.max_targets,
            limits.max_sessions,
            limits.idle_timeout_seconds,
        ),
        info.packets,
        info.detections,
    )


def to_session_info(info: pb.SessionInfo) -> SessionInfo:
    last = to_result(info.last_answer)
    return SessionInfo(
        info.session_id, info.width, info.height, info.frames_applied, last, info.attached
    )
