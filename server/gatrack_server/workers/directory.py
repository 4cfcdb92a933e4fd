"""Sessions across workers, without a store.

A session lives in one worker, and the device process knows which. A call that reaches another
worker is passed on to that one, except that a new stream takes the session with it.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gatrack.errors import GatrackError, ServerUnavailableError, SessionNotFoundError
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.keeper import Ended, Keeper, too_many
from gatrack_server.sessions.sessions import (
    Opening,
    Session,
    Sessions,
    Snapshot,
    Summary,
    Writer,
    not_found,
    superseded,
)
from gatrack_server.workers.link import Link

T = TypeVar("T")


@dataclass(eq=False)
class _Entry:
    owner: str
    holder: Link
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """No call is passed on while the session is between two workers."""


class Directory:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._entries: dict[str, _Entry] = {}
        self._owned: Counter[str] = Counter()
        self._ended = Ended(settings, clock)

    def add(self, holder: Link, session_id: str, owner: str) -> bool:
        """False if the session exists."""
        self._ended.check(session_id)
        if session_id in self._entries:
            return False
        if self._owned[owner] >= self._settings.max_sessions_per_token:
            raise too_many(self._settings)
        self._entries[session_id] = _Entry(owner, holder)
        self._owned[owner] += 1
        return True

    def remove(self, holder: Link, session_id: str, was_ended: bool = False) -> None:
        if (entry := self._entries.get(session_id)) and entry.holder is holder:
            del self._entries[session_id]
            self._owned[entry.owner] -= 1
            if was_ended:
                self._ended.add(session_id)

    def remove_all(self, holder: Link) -> None:
        for session_id in list(self._entries):
            self.remove(holder, session_id)

    @asynccontextmanager
    async def turn_at(self, session_id: str, owner: str) -> AsyncIterator[_Entry]:
        if not (entry := self._entries.get(session_id)) or entry.owner != owner:
            raise not_found(session_id, self._settings)
        async with entry.turn:
            holder = entry.holder
            try:
                yield entry
            except ServerUnavailableError:
                if not holder.closed.done():
                    raise
                raise SessionNotFoundError(
                    f"session {session_id!r} was lost with the worker that held it"
                ) from None


class Desk:
    """What one worker's `WorkerKeeper` may ask of the directory."""

    def __init__(self, directory: Directory, worker: Link) -> None:
        self._directory, self._worker = directory, worker

    async def add(self, session_id: str, owner: str) -> bool:
        return self._directory.add(self._worker, session_id, owner)

    async def remove(self, session_id: str, was_ended: bool) -> None:
        self._directory.remove(self._worker, session_id, was_ended)

    async def pass_on(
        self, method: Callable[..., Coroutine[Any, Any, T]], session_id: str, owner: str, *rest: str
    ) -> T:
        async with self._directory.turn_at(session_id, owner) as entry:
            return await entry.holder.call(method, session_id, owner, *rest)

    async def fetch(self, opening: Opening, owner: str) -> None:
        async with self._directory.turn_at(opening.session_id, owner) as entry:
            if (holder := entry.holder) is self._worker:
                return
            snapshot, latest = await holder.call(WorkerKeeper.give, opening, owner)
            entry.holder = self._worker
            try:
                await self._worker.call(WorkerKeeper.take, opening, owner, snapshot, latest)
            except GatrackError:
                self._directory.remove(self._worker, opening.session_id)
                raise


class WorkerKeeper(Keeper):
    def __init__(self, desk: Link, sessions: Sessions, settings: Settings) -> None:
        super().__init__(sessions, settings)
        self._desk = desk
        sessions.on_end = lambda session, cause: desk.tell(
            Desk.remove, session.id, cause == "closed"
        )
        desk.serve(self)

    async def create(self, session_id: str, owner: str, first: Snapshot) -> None:
        if not self._sessions.find(session_id, owner):
            # A caller that goes away must not leave a session that the directory does not know.
            await asyncio.shield(self._list(self._sessions.add(session_id, owner, first)))

    async def attach(self, opening: Opening, owner: str) -> Writer:
        if not self._sessions.find(opening.session_id, owner):
            await self._desk.call(Desk.fetch, opening, owner)
            if not self._sessions.find(opening.session_id, owner):
                raise superseded()
        return await super().attach(opening, owner)

    async def describe(self, session_id: str, owner: str) -> Summary:
        if session := self._sessions.find(session_id, owner):
            return session.summary()
        summary: Summary = await self._desk.call(Desk.pass_on, Keeper.describe, session_id, owner)
        return summary

    async def end(self, session_id: str, owner: str, claim: str) -> None:
        await self._desk.call(Desk.pass_on, Keeper.end, session_id, owner, claim)

    async def give(self, opening: Opening, owner: str) -> tuple[Snapshot, Opening]:
        """The session as of its last commit, and the opening of its latest stream."""
        session = self._claimed(opening, owner)
        snapshot = self._sessions.snapshot(session)
        self._sessions.forget(session, superseded())
        return await snapshot, session.opening

    async def take(self, opening: Opening, owner: str, snapshot: Snapshot, latest: Opening) -> None:
        if twin := self._sessions.find(opening.session_id, owner):
            self._sessions.forget(twin, _repeated())
        self._sessions.add(opening.session_id, owner, snapshot, moved=True).opening = latest

    async def _list(self, session: Session) -> None:
        is_new = False
        try:
            is_new = await self._desk.call(Desk.add, session.id, session.owner)
        finally:
            if not is_new:
                self._sessions.forget(session, _repeated())


def _repeated() -> ServerUnavailableError:
    return ServerUnavailableError("the session's start was repeated just now; try again")
