"""Compressed video as a camera or a file gives it, and as it travels to a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Self

from gatrack.errors import InvalidFrameError, VideoError

CODECS = ("h264", "hevc")
START_CODES = b"\0\0\x01", b"\0\0\0\x01"
MAX_REORDER_DEPTH = 16
MAX_PACKETS = 1024
"""In one frame's message, and so from a keyframe to a picture that a stream can begin with."""


class OnlyFramesError(VideoError):
    """The source is whole, but cannot go as packets."""

    @classmethod
    def of(cls, name: str, cause: str) -> Self:
        return cls(f"{name} cannot be read as packets, only as frames: {cause}")


@dataclass(frozen=True, slots=True)
class VideoFormat:
    """What it takes to decode and show a stream of packets."""

    codec: str
    """It is "h264", or "hevc" for H.265."""
    parameter_sets: bytes = b""
    """In Annex B form. They may be left out if every keyframe carries its own."""
    reorder_depth: int = 0
    """How many pictures a decoder holds back to put them in order. It is 0 without B-frames."""
    rotation: int = 0
    """Degrees clockwise: 0, 90, 180 or 270."""
    mirrored: bool = False
    """Whether left and right change places, before the rotation."""
    pixel_aspect: float = 1.0
    """A stored pixel's width over its height."""

    def __post_init__(self) -> None:
        sets, aspect, depth = self.parameter_sets, self.pixel_aspect, self.reorder_depth
        for is_right, fault in (
            (self.codec in CODECS, f"codec is {self.codec!r}, not H.264 or H.265"),
            (not sets or sets.startswith(START_CODES), "parameter sets are not in Annex B form"),
            (depth in range(MAX_REORDER_DEPTH + 1), f"reorder_depth is {depth}, not from 0 to 16"),
            (self.rotation in (0, 90, 180, 270), f"rotation is {self.rotation}, no quarter turn"),
            (1 / 8 <= aspect <= 8, f"pixel_aspect is {aspect:g}, not from 1/8 to 8"),
        ):
            if not is_right:
                raise InvalidFrameError(f"the video's {fault}")


@dataclass(frozen=True, slots=True)
class Packet:
    """One picture of H.264 or H.265. `gatrack.open_video(source).packets` gives them."""

    data: bytes = field(repr=False)
    """One access unit in Annex B form, which has a start code before each NAL unit."""
    format: VideoFormat = field(repr=False)
    keyframe: bool
    number: int
    """Its place in decoding order, in which packets come. A jump means that some were lost."""
    index: int
    """Its picture's place in display order."""
    time_s: float | None = None
    earlier: tuple["Packet", ...] = field(default=(), repr=False, compare=False)
    """The packets that its picture needs, from a keyframe on, so that a session can start here."""
    shown: bool = field(default=True, repr=False)
    """False for one that a source gives only in `earlier`, such as one before its start."""

    def __post_init__(self) -> None:
        if not (isinstance(self.data, bytes) and isinstance(self.format, VideoFormat)):
            raise InvalidFrameError("a packet's data must be bytes, and its format a VideoFormat")
        if not all(isinstance(n, Integral) and abs(n) < 2**63 for n in (self.number, self.index)):
            raise InvalidFrameError("a packet's number and index must be 64-bit integers")


@dataclass(frozen=True, slots=True)
class Unit:
    """What a decoder needs of a packet."""

    data: bytes
    index: int
    keyframe: bool
    after_gap: bool


@dataclass(frozen=True, slots=True)
class Units:
    """One frame's picture, as the contract's `Packets` explains it."""

    format: VideoFormat | None
    units: Sequence[Unit]
    index: int
    last: bool
