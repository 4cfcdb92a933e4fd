"""Who holds what: sessions, their slots and their streams.

No method here awaits, so each change is atomic on the event loop.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gatrack import Result
from gatrack._frames import Lifetimes
from gatrack.errors import (
    GatrackError,
    ServerUnavailableError,
    SessionNotFoundError,
    SessionSupersededError,
)
from gatrack.geometry import FrameSize
from gatrack_model.backends.backend import MEGABYTE, Backend, Parked, Slots, parked
from gatrack_model.catalog import new_tracker
from gatrack_model.decoding.video import VideoDecoder
from gatrack_model.tracking.frame_tracker import FrameTracker
from gatrack_model.tracking.values import Array, Nodes, Update
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.shares import Ledger, Shares

MAX_UNACKNOWLEDGED = 32


def not_found(session_id: str, settings: Settings) -> SessionNotFoundError:
    return SessionNotFoundError(
        f"session {session_id[:64]!r} is unknown: it never existed, was ended, or expired "
        f"after {settings.idle_timeout_s:g} s without a frame"
    )


def superseded() -> SessionSupersededError:
    return SessionSupersededError("a newer stream has taken over the session")


class Answer(NamedTuple):
    """What became of one frame."""

    frame_id: int
    timestamp: float | None
    sequence: int
    outcome: Result | GatrackError | None
    """Its results, why it was refused, or None if it was dropped."""


class Summary(NamedTuple):
    """What a caller is told of a session."""

    id: str
    size: FrameSize
    frames_applied: int
    last_answer: Answer
    sequence: int
    attached: bool

    @property
    def target_ids(self) -> tuple[str, ...]:
        outcome = self.last_answer.outcome
        return tuple(outcome.targets) if isinstance(outcome, Result) else ()


class Record(NamedTuple):
    """All of a session but its targets. Every change makes a new one."""

    size: FrameSize
    masks: bool
    last_answer: Answer
    frames_applied: int = 1
    sequence: int = 0
    unacknowledged: tuple[Answer, ...] = ()
    """Answers that a broken stream may not have delivered."""
    lifetimes: Lifetimes = Lifetimes()
    next_number: int = 1

    def answered(self, answer: Answer, acknowledged: int) -> "Record":
        if answer.sequence <= self.sequence:
            return self
        kept = [each for each in (*self.unacknowledged, answer) if each.sequence > acknowledged]
        return self._replace(
            sequence=answer.sequence, unacknowledged=tuple(kept[-MAX_UNACKNOWLEDGED:])
        )

    def summary(self, session_id: str, attached: bool) -> Summary:
        applied, last = self.frames_applied, self.last_answer
        return Summary(session_id, self.size, applied, last, self.sequence, attached)


class Snapshot(NamedTuple):
    """A whole session, as of one commit."""

    record: Record
    tracks: Array
    nodes: dict[str, Nodes]
    """By target, in the order of `tracks`."""


class Opening(NamedTuple):
    """How a stream asks for its session. The contract's OpenStream explains the fields."""

    session_id: str = ""
    live: bool = False
    claim: str = ""
    attempt: int = 0
    resume: bool = False


@dataclass(eq=False)
class Session:
    id: str
    owner: str
    record: Record
    tracker: FrameTracker
    slots: Slots
    parked: Parked | None
    """The targets' nodes while no stream is attached; with one, they are in `slots`."""
    last_active: float
    writer: "Writer | None" = None
    opening: Opening = field(default_factory=Opening)
    """That of its latest stream."""

    @property
    def live(self) -> bool:
        return self.writer is not None and self.opening.live

    def summary(self) -> Summary:
        return self.record.summary(self.id, attached=self.writer is not None)


@dataclass(eq=False)
class Writer:
    """One stream's right to change a session. `revoked` gets the reason when that ends."""

    session: Session
    decoder: VideoDecoder
    decoder_bytes: int = 0
    revoked: asyncio.Future[GatrackError] = field(default_factory=asyncio.Future)
    task: asyncio.Task[None] | None = None
    busy: int = 0

    def check(self) -> None:
        if self.revoked.done():
            raise self.revoked.result()


class Sessions:
    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        metrics: Metrics,
        clock: Callable[[], float],
        ledger: Ledger,
    ) -> None:
        self._settings = settings
        self._backend = backend
        self._metrics = metrics
        self.clock = clock
        self._sessions: dict[str, Session] = {}
        self._owned: Counter[str] = Counter()
        self.on_end: Callable[[Session, str], None] = lambda _session, _cause: None
        # A session that is starting counts too.
        self._places = Shares("sessions", settings.max_sessions, ledger.sessions)
        self._slots = Shares("slots", backend.pool.size, ledger.slots)
        # Attached targets count too, so that there is always room to park them.
        most = settings.session_memory_mb * MEGABYTE // backend.slot_bytes
        what = f"places for targets in {settings.session_memory_mb:,} MB of session memory"
        self._targets = Shares(what, most, ledger.targets)
        self.decoder_memory = Shares(
            "bytes of decoder memory", settings.decoder_bytes, ledger.decoders
        )
        metrics.decoder_memory.set_function(lambda: self.decoder_memory.used_here)
        metrics.sessions.set_function(lambda: len(self._sessions))
        metrics.targets.set_function(lambda: self._targets.used_here)
        metrics.free_slots.set_function(lambda: self._slots.free)

    def admit(self, owner: str) -> AbstractContextManager[None]:
        """Hold a place for a session while its first frame is worked on."""
        return self._places.holding(owner)

    def check_room(self, owner: str | None, new_targets: int) -> None:
        """Without an owner, for a token that has nothing yet."""
        self._slots.check(owner, new_targets)
        self._targets.check(owner, new_targets)

    def room(self, owner: str) -> int:
        """For how many more targets."""
        return min(self._slots.room(owner), self._targets.room(owner))

    def resize_decoder(self, writer: Writer, size: int) -> None:
        self.decoder_memory.take(writer.session.owner, size - writer.decoder_bytes)
        writer.decoder_bytes = size

    def check_adoption(self, owner: str | None, targets: int) -> None:
        self._places.check(owner, 1)
        self.check_room(owner, targets)

    def add(self, session_id: str, owner: str, snapshot: Snapshot, moved: bool = False) -> Session:
        """One that has `moved` from another worker of this server had its room already."""
        record, tracks, nodes = snapshot
        (self._targets.add if moved else self._targets.take)(owner, len(nodes))
        most = self._settings.max_targets_per_session
        tracker = new_tracker(
            self._backend.model, record.size, record.masks, most, record.lifetimes
        )
        tracker.ids, tracker.tracks, tracker.next_number = tuple(nodes), tracks, record.next_number
        slots = Slots(self._backend)
        session = Session(session_id, owner, record, tracker, slots, parked(nodes), self.clock())
        self._sessions[session_id] = session
        self._owned[owner] += 1
        self._places.add(owner, 1)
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

    def attach(self, session: Session, opening: Opening) -> Writer:
        if session.parked is not None:
            with self._slots.taking(session.owner, len(session.tracker.ids)):
                session.slots.load(session.tracker.ids, session.parked)
            session.parked = None
        self._revoke(session, superseded())
        session.writer, session.opening = (
            Writer(session, VideoDecoder(self._settings.max_frame_pixels)),
            opening,
        )
        session.last_active = self.clock()
        self._metrics.streams.inc()
        return session.writer

    def park(self, session: Session) -> Parked:
        """Its targets' nodes as of its last commit."""
        return session.parked or session.slots.read()

    def snapshot(self, session: Session) -> Awaitable[Snapshot]:
        """As of this call, however long its nodes take to arrive."""
        record, ids, tracks = session.record, session.tracker.ids, session.tracker.tracks
        arriving = self.park(session)

        async def whole() -> Snapshot:
            nodes = await asyncio.shield(asyncio.wrap_future(arriving))
            return Snapshot(record, tracks, {name: nodes[name] for name in ids})

        return whole()

    def detach(self, writer: Writer) -> None:
        session = writer.session
        if session.writer is writer:
            self._revoke(session, SessionSupersededError("the stream has ended"))
            session.parked = self.park(session)
            self._release_slots(session)

    @contextmanager
    def working(self, writer: Writer) -> Iterator[None]:
        """A session is not idle while one of its frames is queued or being tracked."""
        writer.check()
        writer.busy += 1
        try:
            yield
        finally:
            writer.busy -= 1
            writer.session.last_active = self.clock()

    def commit(self, writer: Writer, update: Update, answer: Answer, acknowledged: int) -> None:
        """Apply a frame to all of the session's targets, or raise and apply it to none."""
        writer.check()
        session = writer.session
        growth = len(update.results) - len(session.tracker.ids)
        with self._slots.taking(session.owner, growth), self._targets.taking(session.owner, growth):
            session.slots.commit(update)
        session.tracker.commit(update)
        record = session.record.answered(answer, acknowledged)
        session.record = record._replace(
            last_answer=answer,
            frames_applied=record.frames_applied + 1,
            next_number=update.next_number,
        )

    def end(self, session: Session) -> None:
        self._end(session, "closed", "was ended")

    def time_left_s(self, session: Session) -> float:
        busy = session.writer and session.writer.busy
        return self._settings.idle_timeout_s - (0 if busy else self.clock() - session.last_active)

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
            self._release_slots(session)
            session.parked = None
            self._owned[session.owner] -= 1
            self._places.add(session.owner, -1)
            self._targets.add(session.owner, -len(session.tracker.ids))

    def _release_slots(self, session: Session) -> None:
        count = len(session.slots.by_target)
        session.slots.release()
        self._slots.add(session.owner, -count)

    def _end(self, session: Session, cause: str, story: str) -> None:
        self.forget(session, SessionNotFoundError(f"session {session.id!r} {story}"))
        self._metrics.sessions_ended[cause].inc()
        self.on_end(session, cause)

    def _revoke(self, session: Session, reason: GatrackError) -> None:
        if session.writer is not None:
            session.writer.revoked.set_result(reason)
            if session.writer.task:
                # At once, so that none of its crops is batched after its slots are given away.
                session.writer.task.cancel()
            self.resize_decoder(session.writer, 0)
            session.writer = None
            self._metrics.streams.dec()
