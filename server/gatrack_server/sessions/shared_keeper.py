"""Sessions in a store that replicas share. A replica holds one only while it has its stream.

Adopting a session raises its epoch, and a write from an earlier epoch is refused.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from gatrack.errors import GatrackError, ServerFullError, ServerUnavailableError
from gatrack_model.backends.backend import MEGABYTE
from gatrack_server.engine.capacity import Loads
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.keeper import Keeper, too_many
from gatrack_server.sessions.sessions import (
    Opening,
    Record,
    Session,
    Sessions,
    Snapshot,
    Summary,
    Writer,
    not_found,
    superseded,
)
from gatrack_server.sessions.snapshots import Codec
from gatrack_server.sessions.store import Reply, Store
from gatrack_server.transport.messages import dump_summary, load_summary

logger = logging.getLogger(__name__)

# A large session's snapshots are spaced out to this rate.
_BYTES_PER_S = 8 * MEGABYTE
# A client keeps its frames until they are durable, so this many bring a snapshot forward.
_MAX_UNSAVED_FRAME_BYTES = 32 * MEGABYTE
# Even a quiet session asks this often whether it is still ours.
_CHECK_INTERVAL_S = 1.0
_ATTACHED_FOR_MS = 5000
_ENCODINGS_AT_ONCE = 4


@dataclass(eq=False)
class _Lease:
    session: Session
    epoch: int
    saved: Record
    saved_bytes: int
    saved_at: float = field(default_factory=time.monotonic)
    checked_at: float = field(default_factory=time.monotonic)
    unsaved_since: float | None = None
    unsaved_frame_bytes: int = 0
    urgent: asyncio.Event = field(default_factory=asyncio.Event)


class SharedKeeper(Keeper):
    stores = True

    def __init__(
        self,
        sessions: Sessions,
        settings: Settings,
        store: Store,
        codec: Codec,
        load: Loads,
        metrics: Metrics,
    ) -> None:
        super().__init__(sessions, settings)
        self._store = store
        self._codec = codec
        self._load = load
        self._metrics = metrics
        self._leases: dict[Session, _Lease] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # A session's claims and writes take turns, or a write would find its own epoch stale.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._encodings = asyncio.Semaphore(_ENCODINGS_AT_ONCE)
        metrics.unsaved_seconds.set_function(self._longest_unsaved_s)

    def check(self) -> None:
        self._store.check()

    async def create(self, session_id: str, owner: str, first: Snapshot) -> None:
        data = await asyncio.to_thread(self._codec.encode, first)
        fields = self._fields(first.record, Opening(), self._settings.idle_timeout_s, False)
        info = dump_summary(first.record.summary(session_id, False))
        reply = await self._store.ask("create", session_id, owner, info, data, **fields)
        self._values(reply, session_id)

    async def attach(self, opening: Opening, owner: str) -> Writer:
        session_id, sessions = opening.session_id, self._sessions
        await self._store.settle()
        async with self._turn(session_id):
            if held := sessions.find(session_id, owner):
                await self._write(self._leases[held], whole=False)
            origin, info, _, size = await self._peek(session_id, owner)
            # Whatever can be refused is, before the claim ends another stream.
            self._codec.check(origin)
            if not sessions.find(session_id, owner):
                sessions.check_adoption(owner, len(info.target_ids))
            fields = self._fields(None, opening, self._settings.idle_timeout_s, True)
            reply = await self._store.ask(
                "claim", session_id, owner, reply_bytes=size, resume=opening.resume, **fields
            )
            before, epoch, data = self._values(reply, session_id)
            if (held := sessions.find(session_id, owner)) and self._leases[held].epoch == before:
                self._leases[held].epoch = epoch
                return sessions.attach(held, opening)
            if held:
                sessions.forget(held, superseded())
            snapshot = await asyncio.to_thread(self._codec.decode, data)
            with sessions.admit(owner):
                session = sessions.add(session_id, owner, snapshot)
            self._leases[session] = lease = _Lease(session, epoch, session.record, size)
            self._tasks.add(task := asyncio.create_task(self._keep(lease)))
            task.add_done_callback(self._tasks.discard)
            try:
                return sessions.attach(session, opening)
            except ServerFullError:
                lease.urgent.set()  # It goes back to the store.
                raise

    def durable_sequence(self, writer: Writer, frame_bytes: int = 0) -> int:
        writer.check()
        lease = self._leases[writer.session]
        if lease.unsaved_since is None and writer.session.record is not lease.saved:
            lease.unsaved_since = time.monotonic()
        lease.unsaved_frame_bytes += frame_bytes
        if frame_bytes and lease.unsaved_frame_bytes > _MAX_UNSAVED_FRAME_BYTES:
            lease.urgent.set()
        return lease.saved.sequence

    def release(self, writer: Writer) -> None:
        super().release(writer)
        if lease := self._leases.get(writer.session):
            lease.urgent.set()

    async def hand_over(self, writer: Writer) -> None:
        super().release(writer)
        if lease := self._leases.get(writer.session):
            async with self._turn(writer.session.id):
                await self._write(lease)

    async def describe(self, session_id: str, owner: str) -> Summary:
        if session := self._sessions.find(session_id, owner):
            return session.summary()
        await self._store.settle()
        _, info, attached, _ = await self._peek(session_id, owner)
        return info._replace(attached=bool(attached))

    async def end(self, session_id: str, owner: str, claim: str) -> None:
        await self._store.settle()
        async with self._turn(session_id):
            reply = await self._store.ask("end", session_id, owner, claim=claim.encode().hex())
            session = self._sessions.find(session_id, owner)
            if session and reply.outcome == "ended":
                self._sessions.forget(session, not_found(session_id, self._settings))
            # The store may have lost a session that is still held here.
            if session and reply.outcome in ("ok", "missing"):
                self._sessions.end(session)
            else:
                self._values(reply, session_id)
                self._metrics.sessions_ended["closed"].inc()

    async def close(self) -> None:
        """Sessions whose streams were cut off, or that the store missed, get a last chance."""
        for lease in self._leases.values():
            if writer := lease.session.writer:
                self.release(writer)
            lease.urgent.set()
        if self._tasks and self._store.up:
            await asyncio.wait(self._tasks, timeout=self._settings.stop_grace_s / 2)
        if unsaved := sum(lease.unsaved_since is not None for lease in self._leases.values()):
            logger.error("%d sessions were not saved", unsaved, extra={"event": "unsaved"})
        for task in self._tasks:
            task.cancel()
        await super().close()

    async def _keep(self, lease: _Lease) -> None:
        session, interval_s = lease.session, self._settings.snapshot_interval_s
        try:
            while self._sessions.holds(session):
                with suppress(TimeoutError):
                    await asyncio.wait_for(lease.urgent.wait(), min(interval_s, _CHECK_INTERVAL_S))
                now, changed = time.monotonic(), session.record is not lease.saved
                # On a saturated server each stream gets fewer frames in, so has fewer to replay.
                spacing_s = interval_s * max(self._load.mean(), 1)
                due = now - lease.saved_at >= max(spacing_s, lease.saved_bytes / _BYTES_PER_S)
                whole = lease.urgent.is_set() or session.writer is None or (changed and due)
                lease.urgent.clear()
                if whole or now - lease.checked_at >= _CHECK_INTERVAL_S:
                    await self._try_write(lease, whole)
        finally:
            del self._leases[session]

    async def _try_write(self, lease: _Lease, whole: bool) -> None:
        try:
            async with self._turn(lease.session.id):
                await self._write(lease, whole)
        except Exception as error:
            self._metrics.snapshots["failed"].inc()
            if not isinstance(error, GatrackError):
                logger.exception("a snapshot failed", extra={"event": "snapshot_failed"})
            await asyncio.sleep(_CHECK_INTERVAL_S / 4)

    async def _write(self, lease: _Lease, whole: bool = True) -> None:
        """Save the session, or only renew its lease. The caller has its turn."""
        session, began = lease.session, time.monotonic()
        if not self._sessions.holds(session):
            return
        self._store.check()
        attached, record = session.writer is not None, lease.saved
        outcome = "missing"
        if session.record is record or (attached and not whole):
            outcome = await self._send(lease, record, b"", attached)
        if outcome == "missing":
            async with self._encodings:
                if not self._sessions.holds(session):
                    return
                record = session.record
                captured_at, frame_bytes = time.monotonic(), lease.unsaved_frame_bytes
                snapshot = await self._sessions.snapshot(session)
                data = await asyncio.to_thread(self._codec.encode, snapshot)
                outcome = await self._send(lease, record, data, attached)
            if outcome == "ok":
                lease.saved, lease.saved_bytes, lease.saved_at = record, len(data), began
                lease.unsaved_frame_bytes -= frame_bytes
                lease.unsaved_since = None if session.record is record else captured_at
                self._metrics.snapshots["saved"].inc()
                self._metrics.snapshot_bytes.inc(len(data))
                self._metrics.stage_seconds["snapshot"].observe(time.monotonic() - began)
        lease.checked_at = began
        if outcome != "ok":
            self._metrics.snapshots["stale"].inc(outcome == "superseded")
            self._sessions.forget(session, self._refusal(outcome, session.id))
        elif not attached:
            self._sessions.forget(session, ServerUnavailableError("the session is in the store"))

    async def _send(self, lease: _Lease, record: Record, data: bytes, attached: bool) -> str:
        session = lease.session
        fields = self._fields(
            record, session.opening, self._sessions.time_left_s(session), attached
        )
        info = dump_summary(record.summary(session.id, False)) if data else b""
        reply = await self._store.ask(
            "write", session.id, session.owner, info, data, epoch=lease.epoch, **fields
        )
        return reply.outcome

    async def _peek(self, session_id: str, owner: str) -> tuple[bytes, Summary, int, int]:
        """Its origin, its info, whether it is attached, and its snapshot's size."""
        reply = await self._store.ask("peek", session_id, owner)
        origin, info, attached, size = self._values(reply, session_id)
        return origin, load_summary(info), attached, size

    def _fields(
        self, record: Record | None, opening: Opening, expires_s: float, attached: bool
    ) -> dict[str, Any]:
        return {
            "origin": self._codec.origin,
            "progress": record.frames_applied + record.sequence if record else 0,
            "claim": opening.claim.encode().hex(),
            "attempt": opening.attempt,
            "expires_ms": max(round(1000 * expires_s), 1),
            "attached_ms": _ATTACHED_FOR_MS * attached,
        }

    def _values(self, reply: Reply, session_id: str) -> list[Any]:
        if reply.outcome != "ok":
            raise self._refusal(reply.outcome, session_id)
        return reply.values

    def _refusal(self, outcome: str, session_id: str) -> GatrackError:
        if outcome == "superseded":
            return superseded()
        if outcome == "over its share":
            return ServerFullError(
                "this token has its share of the session store's memory; end some sessions"
            )
        return (
            too_many(self._settings)
            if outcome == "too many"
            else not_found(session_id, self._settings)
        )

    def _turn(self, session_id: str) -> asyncio.Lock:
        return self._turns.setdefault(session_id, asyncio.Lock())

    def _longest_unsaved_s(self) -> float:
        now = time.monotonic()
        leases = tuple(self._leases.values())
        return now - min((lease.unsaved_since or now for lease in leases), default=now)
