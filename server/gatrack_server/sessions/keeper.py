"""Where sessions live between streams. Without a store, that is this server's own memory."""

import math
from collections import OrderedDict
from collections.abc import Callable

from gatrack.errors import ServerFullError
from gatrack_server.runtime.settings import Settings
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

_MOST_ENDED_KEPT = 10_000


class Ended:
    """Sessions that were ended lately, so that a start which is repeated late brings none back."""

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._clock = clock
        self._times: OrderedDict[str, float] = OrderedDict()

    def add(self, session_id: str) -> None:
        self._times[session_id] = self._clock()
        if len(self._times) > _MOST_ENDED_KEPT:
            self._times.popitem(last=False)

    def check(self, session_id: str) -> None:
        if self._clock() - self._times.get(session_id, -math.inf) < self._settings.idle_timeout_s:
            raise not_found(session_id, self._settings)


class Keeper:
    """Another owner's session is treated as one that does not exist."""

    stores = False

    def __init__(self, sessions: Sessions, settings: Settings) -> None:
        self._sessions = sessions
        self._settings = settings
        self._ended = Ended(settings, sessions.clock)

    def check(self) -> None:
        """Raises if no session can be created at the moment."""

    async def create(self, session_id: str, owner: str, first: Snapshot) -> None:
        """Does nothing if the session exists."""
        self._ended.check(session_id)
        if not self._sessions.find(session_id, owner):
            if self._sessions.owned_by(owner) >= self._settings.max_sessions_per_token:
                raise too_many(self._settings)
            self._sessions.add(session_id, owner, first)

    async def attach(self, opening: Opening, owner: str) -> Writer:
        return self._sessions.attach(self._claimed(opening, owner), opening)

    def durable_sequence(self, writer: Writer, frame_bytes: int = 0) -> int:
        """The last number that would survive a break, once a frame this large has been answered."""
        return writer.session.record.sequence

    def release(self, writer: Writer) -> None:
        self._sessions.detach(writer)

    async def hand_over(self, writer: Writer) -> None:
        """Release it, and return once the next stream would find all that this one did."""
        self.release(writer)

    async def describe(self, session_id: str, owner: str) -> Summary:
        return self._held(session_id, owner).summary()

    async def end(self, session_id: str, owner: str, claim: str) -> None:
        session = self._held(session_id, owner)
        if claim not in ("", session.opening.claim):
            raise superseded()
        self._sessions.end(session)
        self._ended.add(session_id)

    async def close(self) -> None:
        self._sessions.close()

    def _held(self, session_id: str, owner: str) -> Session:
        if not (session := self._sessions.find(session_id, owner)):
            raise not_found(session_id, self._settings)
        return session

    def _claimed(self, opening: Opening, owner: str) -> Session:
        session = self._held(opening.session_id, owner)
        same = opening.claim and opening.claim == session.opening.claim
        if (opening.resume and not same) or (same and opening.attempt < session.opening.attempt):
            raise superseded()
        return session


def too_many(settings: Settings) -> ServerFullError:
    limit = settings.max_sessions_per_token
    return ServerFullError(f"this caller has its limit of {limit:,} sessions; end some")
