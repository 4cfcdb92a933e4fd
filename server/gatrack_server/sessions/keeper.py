"""Where sessions live between streams. Without a store, that is this server's own memory."""

import math
from collections import OrderedDict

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


class Keeper:
    """Another owner's session is treated as one that does not exist."""

    stores = False

    def __init__(self, sessions: Sessions, settings: Settings) -> None:
        self._sessions = sessions
        self._settings = settings
        # When each ended, so that a start which is repeated late does not bring it back.
        self._ended: OrderedDict[str, float] = OrderedDict()

    def check(self) -> None:
        """Raises if no session can be created at the moment."""

    async def create(self, session_id: str, owner: str, first: Snapshot) -> None:
        """Does nothing if the session exists."""
        ended_at = self._ended.get(session_id, -math.inf)
        if self._sessions.clock() - ended_at < self._settings.idle_timeout_s:
            raise not_found(session_id, self._settings)
        if not self._sessions.find(session_id, owner):
            if self._sessions.owned_by(owner) >= self._settings.max_sessions_per_token:
                raise self._too_many()
            self._sessions.add(session_id, owner, first)

    async def attach(self, opening: Opening, owner: str) -> Writer:
        session = self._held(opening.session_id, owner)
        same = opening.claim and opening.claim == session.opening.claim
        if (opening.resume and not same) or (same and opening.attempt < session.opening.attempt):
            raise superseded()
        return self._sessions.attach(session, opening)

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
        self._ended[session_id] = self._sessions.clock()
        if len(self._ended) > _MOST_ENDED_KEPT:
            self._ended.popitem(last=False)

    async def close(self) -> None:
        self._sessions.close()

    def _held(self, session_id: str, owner: str) -> Session:
        if not (session := self._sessions.find(session_id, owner)):
            raise not_found(session_id, self._settings)
        return session

    def _too_many(self) -> ServerFullError:
        limit = self._settings.max_sessions_per_token
        return ServerFullError(f"this caller has its limit of {limit:,} sessions; end some")
