"""Who holds what: sessions, their slots and their streams.

No method here awaits, so each change is atomic on the event loop.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from gatrack.errors import (
    GatrackError,
    ServerFullError,
    ServerUnavailableError,
    SessionNotFoundError,
    SessionSupersededError,
)
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.networks.model import State
from gatrack_model.tracking.motion import Motion
from gatrack_server.device import Device, Parked
from gatrack_server.engine.capacity import SlotPool
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import MEGABYTE, Settings
from gatrack_server.sessions.snapshots import Record, Snapshot


def not_found(session_id: str, settings: Settings) -> SessionNotFoundError:
    return SessionNotFoundError(
        f"session {session_id[:64]!r} is unknown: it never existed, was ended, or expired "
        f"after {settings.idle_timeout_s:g} s without a frame"
    )


def superseded() -> SessionSupersededError:
    return SessionSupersededError("a newer stream has taken over the session")


@dataclass(frozen=True)
class Update:
    """All that one frame changes."""

    motions: dict[str, Motion]
    states: dict[str, State]
    answer: pb.FrameAnswer


@dataclass(eq=False)
class Session:
    id: str
    owner: str
    record: Record
    last_active: float
    parked: Parked | None
    """The targets' states while no stream is attached; with one, they are in `slots`."""
    slots: dict[str, int] = field(default_factory=dict)
    writer: "Writer | None" = None
    opening: pb.OpenStream = field(default_factory=pb.OpenStream)
    """That of its latest stream."""

    @property
    def live(self) -> bool:
        return self.writer is not None and self.opening.mode == pb.STREAM_MODE_LIVE

    def describe(self) -> pb.SessionInfo:
        return self.record.describe(self.id, attached=self.writer is not None)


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
        self._owned: Counter[str] = Counter()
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
        self._check_count()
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

    def check_adoption(self, targets: int) -> None:
        self._check_count()
        self.check_room(targets)

    def add(self, session_id: str, owner: str, snapshot: Snapshot) -> Session:
        self.check_room(len(snapshot.states))
        parked = Parked()
        parked.set_result(snapshot.states)
        session = Session(session_id, owner, snapshot.record, self._clock(), parked)
        self._sessions[session_id] = session
        self._owned[owner] += 1
        self._targets += len(snapshot.states)
        return session

    def find(self, session_id: str, owner: str) -> Session | None:
        session = self._sessions.get(session_id)
        return session if session and session.owner == owner else None

    def holds(self, session: Session) -> bool:
        return self._sessions.get(session.id) is session

    def owned_by(self, owner: str) -> int:
        return self._owned[owner]

    def any_live(self) -> bool:
        return any(session.live for session in self._sessions.values())

    def attach(self, session: Session, opening: pb.OpenStream) -> Writer:
        if session.parked is not None:
            slots = self._pool.allocate(len(session.record.motions))
            session.slots = dict(zip(session.record.motions, slots, strict=True))
            self._device.unpark(session.parked, session.slots)
            session.parked = None
        self._revoke(session, superseded())
        session.writer, session.opening = Writer(session), opening
        session.last_active = self._clock()
        self._metrics.streams.inc()
        return session.writer

    def park(self, session: Session) -> Parked:
        """Its targets' states as of its last commit."""
        return session.parked or self._device.park(session.slots)

    def detach(self, writer: Writer) -> None:
        session = writer.session
        if session.writer is writer:
            self._revoke(session, SessionSupersededError("the stream has ended"))
            session.parked = self.park(session)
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

    def commit(self, writer: Writer, update: Update, acknowledged: int) -> None:
        """Apply a frame to all of the session's targets, or raise and apply it to none."""
        writer.check()
        session = writer.session
        growth = len(update.motions) - len(session.record.motions)
        self.check_room(growth)
        kept = {name: slot for name, slot in session.slots.items() if name in update.motions}
        self._pool.release([slot for name, slot in session.slots.items() if name not in kept])
        added = [name for name in update.motions if name not in kept]
        session.slots = kept | dict(zip(added, self._pool.allocate(len(added)), strict=True))
        self._device.write({session.slots[name]: state for name, state in update.states.items()})
        self._targets += growth
        session.record = replace(
            session.record.answered(update.answer, acknowledged),
            motions=update.motions,
            last_answer=update.answer,
            frames_applied=session.record.frames_applied + 1,
        )

    def end(self, session: Session) -> None:
        self._end(session, "closed", "was ended")

    def time_left_s(self, session: Session) -> float:
        busy = session.writer and session.writer.busy
        return self._settings.idle_timeout_s - (0 if busy else self._clock() - session.last_active)

    def expire_idle(self) -> None:
        story = f"expired after {self._settings.idle_timeout_s:g} s without a frame"
        for session in [s for s in self._sessions.values() if self.time_left_s(s) < 0]:
            self._end(session, "expired", story)

    def close(self) -> None:
        """Let go of every session, so that no late stream hands work to a stopped device."""
        for session in list(self._sessions.values()):
            self.forget(session, ServerUnavailableError("the server is stopping"))

    def forget(self, session: Session, reason: GatrackError) -> None:
        """Free what the session holds here. It may go on elsewhere."""
        if self.holds(session):
            del self._sessions[session.id]
            self._revoke(session, reason)
            self._free_slots(session)
            session.parked = None
            self._owned[session.owner] -= 1
            self._targets -= len(session.record.motions)

    def _end(self, session: Session, cause: str, story: str) -> None:
        self.forget(session, SessionNotFoundError(f"session {session.id!r} {story}"))
        self._metrics.sessions_ended[cause].inc()

    def _check_count(self) -> None:
        if len(self._sessions) + self._starting >= self._settings.max_sessions:
            raise ServerFullError(
                f"the server is full: it has its limit of {self._settings.max_sessions:,} sessions"
            )

    def _revoke(self, session: Session, reason: GatrackError) -> None:
        if session.writer is not None:
            session.writer.revoked.set_result(reason)
            session.writer = None
            self._metrics.streams.dec()

    def _free_slots(self, session: Session) -> None:
        self._pool.release(list(session.slots.values()))
        session.slots = {}
