"""What callers get back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from gatrack.errors import InvalidInputError
from gatrack.geometry import Box, Point
from gatrack.masks import Mask, RunLengths


class State(StrEnum):
    TRACKING = "tracking"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class Target:
    """One target in one frame. `box` is None while it is lost; `score` lies in [0, 1]."""

    id: str
    box: Box | None
    score: float
    state: State
    run_lengths: RunLengths | None = field(default=None, repr=False)
    """The mask in its compact form, if the session asked for masks and the target is in sight."""
    velocity: Point = field(default=Point(0, 0))
    """Pixels a frame, to the right and down, averaged over the last few frames."""
    expected_box: Box | None = None
    """For the first 30 frames of a loss, where that velocity would have taken it."""
    label: str = ""
    """That of the detection which started it."""
    whole_box: Box | None = None
    """`box` before the frame's edge cut it. None unless it did, and a detection started it."""

    @property
    def mask(self) -> Mask | None:
        """A boolean array of the frame's size, decoded afresh on each use."""
        return self.run_lengths.decode() if self.run_lengths else None


@dataclass(frozen=True, slots=True)
class Result:
    """One frame's targets, by id. `box`, `score` and the other shortcuts need exactly one."""

    frame_id: int
    timestamp: float | None
    targets: Mapping[str, Target]
    dropped: tuple[int, ...] = ()
    """In a live session's `track`, the ids of the frames skipped since the previous result."""
    started: tuple[str, ...] = ()
    """The targets that this frame's detections started."""
    ended: tuple[str, ...] = ()
    """Targets that detections once started, and that are gone from this frame on."""
    unstarted: int = 0
    """How many detections started no target, since the session or the server had no room."""

    @property
    def box(self) -> Box | None:
        return self._only().box

    @property
    def score(self) -> float:
        return self._only().score

    @property
    def state(self) -> State:
        return self._only().state

    @property
    def mask(self) -> Mask | None:
        return self._only().mask

    @property
    def velocity(self) -> Point:
        return self._only().velocity

    @property
    def expected_box(self) -> Box | None:
        return self._only().expected_box

    def _only(self) -> Target:
        if len(self.targets) != 1:
            raise InvalidInputError(
                f"this result has {len(self.targets)} targets, not one; use result.targets"
            )
        return next(iter(self.targets.values()))


@dataclass(frozen=True, slots=True)
class Limits:
    max_frame_pixels: int
    max_message_bytes: int
    max_targets_per_session: int
    max_targets: int
    max_sessions: int
    idle_timeout_s: float


@dataclass(frozen=True, slots=True)
class ServerInfo:
    version: str
    device: str
    model: str
    model_digest: str
    reports_loss: bool
    masks: bool
    point_starts: bool
    limits: Limits
    packets: bool = False
    detections: bool = False


@dataclass(frozen=True, slots=True)
class SessionInfo:
    id: str
    width: int
    height: int
    frames_applied: int
    last_result: Result
    attached: bool
