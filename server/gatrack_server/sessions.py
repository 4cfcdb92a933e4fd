"""Who holds what: sessions, their slots and their streams.

No method here awaits, so each change is atomic on the event loop.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gatrack.errors import (
    GatrackError,
    ServerFullError,
    SessionNotFoundError,
    SessionSupersededError,
)
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.motion import FrameSize, Motion
from gatrack_model.seam import State
from gatrack_server.capacity import SlotPool
from gatrack_server.device import Device, Parked
from gatrack_server.metrics import Metrics
from gatrack_server.settings import MEGABYTE, Settings


@dataclass(frozen=True)
class Update:
    """All that one frame changes."""

    size: FrameSize
    motions: dict[str, Motion]
    states: dict[str, State]
    answer: pb.FrameAnswer


@dataclass(eq=False)
class Session:
    id: str
    size: FrameSize
    masks: bool
    motions: dict[str, Motion]
    last_answer: pb.FrameAnswer
    last_active: float
    parked: Parked | None
    """The targets' states while no stream is attached; with one, they are in `slots`."""
    slots: dict[str, int] = field(default_factory=dict)
    writer: "Writer | None" = None
    frames_applied: int = 1

    def describe(self) -> pb.SessionInfo:
        return pb.SessionInfo(
            session_id=self.id,
            width=self.size.width,
            height=self.size.height,
            frames_applied=self.frames_applied,
            last_answer=self.last_answer,
            attached=self.writer is not None,
        )


@dataclass(eq=False)
class Writer:
    """One stream's right to change a session. `revoked` gets the reason when that ends."""

    session: Session
    revoked: asyncio.Future[GatrackError] = field(default_factory=asyncio.Future)
    busy: bool = False

    def check(self) -> None:
        if self.revoked.done():
            raise self.revoked.result()


class Sessions:
    def __init__(
        self, settings: Settings, device: Device, metrics: Metrics, clock: Callable[[], float]
    ) -> None:
        self._settings = settings
        self._device = device
        self._metrics = metrics
        self._clock = clock
        self._sessions: dict[str, Session] = {}
        self._pool = SlotPool(settings.max_targets)
        self._starting = 0
        # Attached targets count too, so that there is always room to park them.
        self._targets = 0
        self._max_targets = settings.session_memory_mb * MEGABYTE // device.runner.state_bytes
        metrics.sessions.set_function(lambda: len(self._sessions))
        metrics.targets.set_function(lambda: self._targets)
        metrics.free_slots.set_function(lambda: self._pool.free)

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place for a session while its first frame is worked on."""
        if len(self._sessions) + self._starting >= self._settings.max_sessions:
            raise ServerFullError(
                f"the server is full: it has its limit of {self._settings.max_sessions:,} sessions"
            )
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1

    def check_room(self, new_targets: int) -> None:
        self._pool.check(new_targets)
        if self._targets + new_targets > self._max_targets:
            raise ServerFullError(
                f"the server is full: {new_targets:,} more targets were asked for, and its "
                f"{self._settings.session_memory_mb:,} MB of session memory hold "
                f"{self._targets:,} of at most {self._max_targets:,}"
            )

    def create(self, first: Update, masks: bool) -> Session:
        self.check_room(len(first.motions))
        parked = Parked()
        parked.set_result(first.states)
        session_id = secrets.token_hex(16)
        session = Session(
            session_id, first.size, masks, first.motions, first.answer, self._clock(), parked
        )
        self._sessions[session_id] = session
        self._targets += len(first.motions)
        return session

    def get(self, session_id: str) -> Session:
        if session_id not in self._sessions:
            raise SessionNotFoundError(
                f"session {session_id[:64]!r} is unknown: it never existed, was ended, or expired "
                f"after {self._settings.idle_timeout_s:g} s without a frame"
            )
        return self._sessions[session_id]

    def attach(self, session_id: str) -> Writer:
        session = self.get(session_id)
        if session.parked is not None:
            slots = self._pool.allocate(len(session.motions))
            session.slots = dict(zip(session.motions, slots, strict=True))
            self._device.unpark(session.parked, session.slots)
            session.parked = None
        self._revoke(session, SessionSupersededError("a newer stream has taken over the session"))
        session.writer = Writer(session)
        session.last_active = self._clock()
        self._metrics.streams.inc()
        return session.writer

    def detach(self, writer: Writer) -> None:
        session = writer.session
        if session.writer is writer:
            self._revoke(session, SessionSupersededError("the stream has ended"))
            session.parked = self._device.park(session.slots)
            self._free_slots(session)

    @contextmanager
    def working(self, writer: Writer) -> Iterator[None]:
        """A session is not idle while one of its frames is queued or being tracked."""
        writer.check()
        writer.busy = True
        try:
            yield
        finally:
            writer.busy = False
            writer.session.last_active = self._clock()

    def commit(self, writer: Writer, update: Update) -> None:
        """Apply a frame to all of the session's targets, or raise and apply it to none."""
        writer.check()
        session = writer.session
        growth = len(update.motions) - len(session.motions)
        self.check_room(growth)
        kept = {name: slot for name, slot in session.slots.items() if name in update.motions}
        self._pool.release([slot for name, slot in session.slots.items() if name not in kept])
        added = [name for name in update.motions if name not in kept]
        session.slots = kept | dict(zip(added, self._pool.allocate(len(added)), strict=True))
        self._device.write({session.slots[name]: state for name, state in update.states.items()})
        self._targets += growth
        session.motions = update.motions
        session.last_answer = update.answer
        session.frames_applied += 1

    def end(self, session_id: str) -> None:
        self._remove(self.get(session_id), "closed", "was ended")

    def expire_idle(self) -> None:
        timeout_s = self._settings.idle_timeout_s
        oldest = self._clock() - timeout_s
        for session in list(self._sessions.values()):
            if session.last_active < oldest and not (session.writer and session.writer.busy):
                self._remove(session, "expired", f"expired after {timeout_s:g} s without a frame")

    def close(self) -> None:
        """End every session, so that no late stream hands work to a stopped device."""
        for session in list(self._sessions.values()):
            self._remove(session, "closed", "ended with the server")

    def _remove(self, session: Session, cause: str, story: str) -> None:
        del self._sessions[session.id]
        self._revoke(session, SessionNotFoundError(f"session {session.id!r} {story}"))
        self._free_slots(session)
        self._targets -= len(session.motions)
        self._metrics.sessions_ended[cause].inc()

    def _revoke(self, session: Session, reason: GatrackError) -> None:
        if session.writer is not None:
            session.writer.revoked.set_result(reason)
            session.writer = None
            self._metrics.streams.dec()

    def _free_slots(self, session: Session) -> None:
        self._pool.release(list(session.slots.values()))
        session.slots = {}
