from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PixelFormat(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PIXEL_FORMAT_UNSPECIFIED: _ClassVar[PixelFormat]
    PIXEL_FORMAT_BGR: _ClassVar[PixelFormat]
    PIXEL_FORMAT_RGB: _ClassVar[PixelFormat]
    PIXEL_FORMAT_GRAY: _ClassVar[PixelFormat]
    PIXEL_FORMAT_BGRA: _ClassVar[PixelFormat]
    PIXEL_FORMAT_RGBA: _ClassVar[PixelFormat]

class Codec(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CODEC_UNSPECIFIED: _ClassVar[Codec]
    CODEC_H264: _ClassVar[Codec]
    CODEC_H265: _ClassVar[Codec]

class TargetState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TARGET_STATE_UNSPECIFIED: _ClassVar[TargetState]
    TARGET_STATE_TRACKING: _ClassVar[TargetState]
    TARGET_STATE_LOST: _ClassVar[TargetState]

class ErrorCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_CODE_UNSPECIFIED: _ClassVar[ErrorCode]
    ERROR_CODE_INVALID_INPUT: _ClassVar[ErrorCode]
    ERROR_CODE_INVALID_FRAME: _ClassVar[ErrorCode]
    ERROR_CODE_INVALID_BOX: _ClassVar[ErrorCode]
    ERROR_CODE_UNKNOWN_TARGET: _ClassVar[ErrorCode]
    ERROR_CODE_LIMIT_EXCEEDED: _ClassVar[ErrorCode]
    ERROR_CODE_SESSION_NOT_FOUND: _ClassVar[ErrorCode]
    ERROR_CODE_SESSION_SUPERSEDED: _ClassVar[ErrorCode]
    ERROR_CODE_SERVER_FULL: _ClassVar[ErrorCode]
    ERROR_CODE_SERVER_UNAVAILABLE: _ClassVar[ErrorCode]
    ERROR_CODE_INTERNAL: _ClassVar[ErrorCode]
    ERROR_CODE_UNSUPPORTED: _ClassVar[ErrorCode]
    ERROR_CODE_UNAUTHENTICATED: _ClassVar[ErrorCode]
    ERROR_CODE_SESSION_INCOMPATIBLE: _ClassVar[ErrorCode]

class StreamMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STREAM_MODE_UNSPECIFIED: _ClassVar[StreamMode]
    STREAM_MODE_LOSSLESS: _ClassVar[StreamMode]
    STREAM_MODE_LIVE: _ClassVar[StreamMode]
PIXEL_FORMAT_UNSPECIFIED: PixelFormat
PIXEL_FORMAT_BGR: PixelFormat
PIXEL_FORMAT_RGB: PixelFormat
PIXEL_FORMAT_GRAY: PixelFormat
PIXEL_FORMAT_BGRA: PixelFormat
PIXEL_FORMAT_RGBA: PixelFormat
CODEC_UNSPECIFIED: Codec
CODEC_H264: Codec
CODEC_H265: Codec
TARGET_STATE_UNSPECIFIED: TargetState
TARGET_STATE_TRACKING: TargetState
TARGET_STATE_LOST: TargetState
ERROR_CODE_UNSPECIFIED: ErrorCode
ERROR_CODE_INVALID_INPUT: ErrorCode
ERROR_CODE_INVALID_FRAME: ErrorCode
ERROR_CODE_INVALID_BOX: ErrorCode
ERROR_CODE_UNKNOWN_TARGET: ErrorCode
ERROR_CODE_LIMIT_EXCEEDED: ErrorCode
ERROR_CODE_SESSION_NOT_FOUND: ErrorCode
ERROR_CODE_SESSION_SUPERSEDED: ErrorCode
ERROR_CODE_SERVER_FULL: ErrorCode
ERROR_CODE_SERVER_UNAVAILABLE: ErrorCode
ERROR_CODE_INTERNAL: ErrorCode
ERROR_CODE_UNSUPPORTED: ErrorCode
ERROR_CODE_UNAUTHENTICATED: ErrorCode
ERROR_CODE_SESSION_INCOMPATIBLE: ErrorCode
STREAM_MODE_UNSPECIFIED: StreamMode
STREAM_MODE_LOSSLESS: StreamMode
STREAM_MODE_LIVE: StreamMode

class Box(_message.Message):
    __slots__ = ("x", "y", "width", "height")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    width: float
    height: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ..., width: _Optional[float] = ..., height: _Optional[float] = ...) -> None: ...

class Point(_message.Message):
    __slots__ = ("x", "y")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ...) -> None: ...

class Points(_message.Message):
    __slots__ = ("positive", "negative")
    POSITIVE_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_FIELD_NUMBER: _ClassVar[int]
    positive: _containers.RepeatedCompositeFieldContainer[Point]
    negative: _containers.RepeatedCompositeFieldContainer[Point]
    def __init__(self, positive: _Optional[_Iterable[_Union[Point, _Mapping]]] = ..., negative: _Optional[_Iterable[_Union[Point, _Mapping]]] = ...) -> None: ...

class Mask(_message.Message):
    __slots__ = ("width", "height", "counts")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...

class RawImage(_message.Message):
    __slots__ = ("width", "height", "format", "pixels")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    format: PixelFormat
    pixels: bytes
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ..., format: _Optional[_Union[PixelFormat, str]] = ..., pixels: _Optional[bytes] = ...) -> None: ...

class VideoFormat(_message.Message):
    __slots__ = ("codec", "parameter_sets", "reorder_depth", "rotation", "mirrored", "pixel_aspect")
    CODEC_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_SETS_FIELD_NUMBER: _ClassVar[int]
    REORDER_DEPTH_FIELD_NUMBER: _ClassVar[int]
    ROTATION_FIELD_NUMBER: _ClassVar[int]
    MIRRORED_FIELD_NUMBER: _ClassVar[int]
    PIXEL_ASPECT_FIELD_NUMBER: _ClassVar[int]
    codec: Codec
    parameter_sets: bytes
    reorder_depth: int
    rotation: int
    mirrored: bool
    pixel_aspect: float
    def __init__(self, codec: _Optional[_Union[Codec, str]] = ..., parameter_sets: _Optional[bytes] = ..., reorder_depth: _Optional[int] = ..., rotation: _Optional[int] = ..., mirrored: bool = ..., pixel_aspect: _Optional[float] = ...) -> None: ...

class Packet(_message.Message):
    __slots__ = ("data", "index", "keyframe", "after_gap")
    DATA_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    KEYFRAME_FIELD_NUMBER: _ClassVar[int]
    AFTER_GAP_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    index: int
    keyframe: bool
    after_gap: bool
    def __init__(self, data: _Optional[bytes] = ..., index: _Optional[int] = ..., keyframe: bool = ..., after_gap: bool = ...) -> None: ...

class Packets(_message.Message):
    __slots__ = ("format", "packets", "index", "last")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PACKETS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    format: VideoFormat
    packets: _containers.RepeatedCompositeFieldContainer[Packet]
    index: int
    last: bool
    def __init__(self, format: _Optional[_Union[VideoFormat, _Mapping]] = ..., packets: _Optional[_Iterable[_Union[Packet, _Mapping]]] = ..., index: _Optional[int] = ..., last: bool = ...) -> None: ...

class Detection(_message.Message):
    __slots__ = ("box", "score", "label")
    BOX_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    box: Box
    score: float
    label: str
    def __init__(self, box: _Optional[_Union[Box, _Mapping]] = ..., score: _Optional[float] = ..., label: _Optional[str] = ...) -> None: ...

class Detections(_message.Message):
    __slots__ = ("detections",)
    DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    detections: _containers.RepeatedCompositeFieldContainer[Detection]
    def __init__(self, detections: _Optional[_Iterable[_Union[Detection, _Mapping]]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("id", "timestamp", "encoded", "raw", "packets", "edits", "sequence", "acknowledged", "detections", "keep")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    PACKETS_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    id: int
    timestamp: float
    encoded: bytes
    raw: RawImage
    packets: Packets
    edits: _containers.RepeatedCompositeFieldContainer[Edit]
    sequence: int
    acknowledged: int
    detections: Detections
    keep: bool
    def __init__(self, id: _Optional[int] = ..., timestamp: _Optional[float] = ..., encoded: _Optional[bytes] = ..., raw: _Optional[_Union[RawImage, _Mapping]] = ..., packets: _Optional[_Union[Packets, _Mapping]] = ..., edits: _Optional[_Iterable[_Union[Edit, _Mapping]]] = ..., sequence: _Optional[int] = ..., acknowledged: _Optional[int] = ..., detections: _Optional[_Union[Detections, _Mapping]] = ..., keep: bool = ...) -> None: ...

class Edit(_message.Message):
    __slots__ = ("target_id", "set", "move", "remove")
    TARGET_ID_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    target_id: str
    set: SetTarget
    move: MoveTarget
    remove: RemoveTarget
    def __init__(self, target_id: _Optional[str] = ..., set: _Optional[_Union[SetTarget, _Mapping]] = ..., move: _Optional[_Union[MoveTarget, _Mapping]] = ..., remove: _Optional[_Union[RemoveTarget, _Mapping]] = ...) -> None: ...

class SetTarget(_message.Message):
    __slots__ = ("box", "points", "mask")
    BOX_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    box: Box
    points: Points
    mask: Mask
    def __init__(self, box: _Optional[_Union[Box, _Mapping]] = ..., points: _Optional[_Union[Points, _Mapping]] = ..., mask: _Optional[_Union[Mask, _Mapping]] = ...) -> None: ...

class MoveTarget(_message.Message):
    __slots__ = ("center",)
    CENTER_FIELD_NUMBER: _ClassVar[int]
    center: Point
    def __init__(self, center: _Optional[_Union[Point, _Mapping]] = ...) -> None: ...

class RemoveTarget(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TargetResult(_message.Message):
    __slots__ = ("target_id", "state", "box", "score", "mask", "velocity", "expected_box", "label", "whole_box")
    TARGET_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    VELOCITY_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_BOX_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    WHOLE_BOX_FIELD_NUMBER: _ClassVar[int]
    target_id: str
    state: TargetState
    box: Box
    score: float
    mask: Mask
    velocity: Velocity
    expected_box: Box
    label: str
    whole_box: Box
    def __init__(self, target_id: _Optional[str] = ..., state: _Optional[_Union[TargetState, str]] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., score: _Optional[float] = ..., mask: _Optional[_Union[Mask, _Mapping]] = ..., velocity: _Optional[_Union[Velocity, _Mapping]] = ..., expected_box: _Optional[_Union[Box, _Mapping]] = ..., label: _Optional[str] = ..., whole_box: _Optional[_Union[Box, _Mapping]] = ...) -> None: ...

class Velocity(_message.Message):
    __slots__ = ("x", "y")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ...) -> None: ...

class FrameResult(_message.Message):
    __slots__ = ("targets", "started", "ended", "unstarted")
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    UNSTARTED_FIELD_NUMBER: _ClassVar[int]
    targets: _containers.RepeatedCompositeFieldContainer[TargetResult]
    started: _containers.RepeatedScalarFieldContainer[str]
    ended: _containers.RepeatedScalarFieldContainer[str]
    unstarted: int
    def __init__(self, targets: _Optional[_Iterable[_Union[TargetResult, _Mapping]]] = ..., started: _Optional[_Iterable[str]] = ..., ended: _Optional[_Iterable[str]] = ..., unstarted: _Optional[int] = ...) -> None: ...

class FrameError(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: ErrorCode
    message: str
    def __init__(self, code: _Optional[_Union[ErrorCode, str]] = ..., message: _Optional[str] = ...) -> None: ...

class FrameDropped(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FrameAnswer(_message.Message):
    __slots__ = ("frame_id", "timestamp", "result", "dropped", "error", "sequence")
    FRAME_ID_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    frame_id: int
    timestamp: float
    result: FrameResult
    dropped: FrameDropped
    error: FrameError
    sequence: int
    def __init__(self, frame_id: _Optional[int] = ..., timestamp: _Optional[float] = ..., result: _Optional[_Union[FrameResult, _Mapping]] = ..., dropped: _Optional[_Union[FrameDropped, _Mapping]] = ..., error: _Optional[_Union[FrameError, _Mapping]] = ..., sequence: _Optional[int] = ...) -> None: ...

class StartSessionRequest(_message.Message):
    __slots__ = ("frame", "masks", "request_key", "box", "forget_after_frames", "min_start_score")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_KEY_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    FORGET_AFTER_FRAMES_FIELD_NUMBER: _ClassVar[int]
    MIN_START_SCORE_FIELD_NUMBER: _ClassVar[int]
    frame: Frame
    masks: bool
    request_key: str
    box: Box
    forget_after_frames: int
    min_start_score: float
    def __init__(self, frame: _Optional[_Union[Frame, _Mapping]] = ..., masks: bool = ..., request_key: _Optional[str] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., forget_after_frames: _Optional[int] = ..., min_start_score: _Optional[float] = ...) -> None: ...

class StartSessionResponse(_message.Message):
    __slots__ = ("session_id", "answer")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    answer: FrameAnswer
    def __init__(self, session_id: _Optional[str] = ..., answer: _Optional[_Union[FrameAnswer, _Mapping]] = ...) -> None: ...

class OpenStream(_message.Message):
    __slots__ = ("session_id", "mode", "claim", "attempt", "resume")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    mode: StreamMode
    claim: str
    attempt: int
    resume: bool
    def __init__(self, session_id: _Optional[str] = ..., mode: _Optional[_Union[StreamMode, str]] = ..., claim: _Optional[str] = ..., attempt: _Optional[int] = ..., resume: bool = ...) -> None: ...

class TrackRequest(_message.Message):
    __slots__ = ("open", "frame")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    open: OpenStream
    frame: Frame
    def __init__(self, open: _Optional[_Union[OpenStream, _Mapping]] = ..., frame: _Optional[_Union[Frame, _Mapping]] = ...) -> None: ...

class TrackResponse(_message.Message):
    __slots__ = ("opened", "answer", "durable_sequence", "unacknowledged", "stored")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    DURABLE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    UNACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    opened: SessionInfo
    answer: FrameAnswer
    durable_sequence: int
    unacknowledged: _containers.RepeatedCompositeFieldContainer[FrameAnswer]
    stored: bool
    def __init__(self, opened: _Optional[_Union[SessionInfo, _Mapping]] = ..., answer: _Optional[_Union[FrameAnswer, _Mapping]] = ..., durable_sequence: _Optional[int] = ..., unacknowledged: _Optional[_Iterable[_Union[FrameAnswer, _Mapping]]] = ..., stored: bool = ...) -> None: ...

class SessionInfo(_message.Message):
    __slots__ = ("session_id", "width", "height", "frames_applied", "last_answer", "attached", "sequence")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    FRAMES_APPLIED_FIELD_NUMBER: _ClassVar[int]
    LAST_ANSWER_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    width: int
    height: int
    frames_applied: int
    last_answer: FrameAnswer
    attached: bool
    sequence: int
    def __init__(self, session_id: _Optional[str] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., frames_applied: _Optional[int] = ..., last_answer: _Optional[_Union[FrameAnswer, _Mapping]] = ..., attached: bool = ..., sequence: _Optional[int] = ...) -> None: ...

class GetSessionRequest(_message.Message):
    __slots__ = ("session_id",)
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    def __init__(self, session_id: _Optional[str] = ...) -> None: ...

class GetSessionResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: SessionInfo
    def __init__(self, session: _Optional[_Union[SessionInfo, _Mapping]] = ...) -> None: ...

class EndSessionRequest(_message.Message):
    __slots__ = ("session_id", "claim")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    claim: str
    def __init__(self, session_id: _Optional[str] = ..., claim: _Optional[str] = ...) -> None: ...

class EndSessionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ("starting",)
    STARTING_FIELD_NUMBER: _ClassVar[int]
    starting: bool
    def __init__(self, starting: bool = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "digest", "reports_loss", "masks", "point_starts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    REPORTS_LOSS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    POINT_STARTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    reports_loss: bool
    masks: bool
    point_starts: bool
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., reports_loss: bool = ..., masks: bool = ..., point_starts: bool = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_frame_pixels", "max_message_bytes", "max_targets_per_session", "max_targets", "max_sessions", "idle_timeout_seconds")
    MAX_FRAME_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_TARGETS_PER_SESSION_FIELD_NUMBER: _ClassVar[int]
    MAX_TARGETS_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    max_frame_pixels: int
    max_message_bytes: int
    max_targets_per_session: int
    max_targets: int
    max_sessions: int
    idle_timeout_seconds: float
    def __init__(self, max_frame_pixels: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., max_targets_per_session: _Optional[int] = ..., max_targets: _Optional[int] = ..., max_sessions: _Optional[int] = ..., idle_timeout_seconds: _Optional[float] = ...) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ("version", "device", "model", "limits", "packets", "detections")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    PACKETS_FIELD_NUMBER: _ClassVar[int]
    DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    model: ModelInfo
    limits: Limits
    packets: bool
    detections: bool
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., model: _Optional[_Union[ModelInfo, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., packets: bool = ..., detections: bool = ...) -> None: ...
