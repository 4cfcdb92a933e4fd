"""Reading requests within a budget of memory.

gRPC takes in a small window of a call that is not being read, and the rest stays with its sender.
Once a read has begun, though, a whole message arrives, whatever its size. So a read first waits
for room for the size that is expected, and the message is then charged until it is let go.
"""

import asyncio
import ctypes
import sys
import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Self, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from gatrack.errors import InvalidInputError
from gatrack_model.backends.backend import MEGABYTE
from gatrack_server.runtime.settings import Settings

FIRST_MESSAGE_TIMEOUT_S = 60
_STALL_S = 1
_MOST_STARTS_KEPT = 1024
_LONGEST_CLAIM_S = 10
_LEAST_WINDOW, _MOST_WINDOW = 65_535, 16 * MEGABYTE
# A frame is in gRPC's buffers, in its message, and copied out of that.
_COPIES = 3
_TRIM_ABOVE_BYTES = 4 * MEGABYTE

Context = grpc.aio.ServicerContext[Any, Any]
Request = TypeVar("Request", bound=Message)


def window_bytes(settings: Settings) -> int:
    """What gRPC may take in of an unread call. Those of all sessions add up to the frame memory."""
    share = settings.frame_bytes // settings.max_sessions
    return min(max(share, _LEAST_WINDOW), _MOST_WINDOW)


@dataclass(eq=False, slots=True)
class Claim:
    lane: "Lane"
    size: int
    working: bool = False
    """Otherwise it may be waiting for its caller, to send or to read, and so it can lapse."""
    since: float = field(default_factory=time.monotonic)

    def release(self) -> None:
        self.lane.release(self)


class Lane:
    """Hands out bytes in order of arrival. A request larger than the lane runs alone.

    A read cannot be taken back, so quiet callers would keep the others out for good. When nothing
    moves, their claims lapse.
    """

    def __init__(self, size: int) -> None:
        self.used = 0
        self._size = size
        self._claims: set[Claim] = set()
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    async def reserve(self, size: int) -> Claim:
        async with self._queue:
            while self.used and self.used + size > self._size:
                self._released.clear()
                try:
                    async with asyncio.timeout(_STALL_S):
                        await self._released.wait()
                    self._lapse(_LONGEST_CLAIM_S)
                except TimeoutError:
                    self._lapse(0)
            return self.charge(size)

    def charge(self, size: int) -> Claim:
        """For bytes that are here already."""
        self._claims.add(claim := Claim(self, size))
        self.used += size
        return claim

    def holds(self, claim: Claim) -> bool:
        return claim in self._claims

    def release(self, claim: Claim) -> None:
        if self.holds(claim):
            self._claims.remove(claim)
            self.used -= claim.size
            self._released.set()

    def _lapse(self, age_s: float) -> None:
        latest = time.monotonic() - age_s
        for claim in [c for c in self._claims if c.since <= latest and not c.working]:
            self.release(claim)


class Intake:
    """Small frames have a lane of their own, so that they never queue behind large ones."""

    def __init__(self, settings: Settings) -> None:
        memory = settings.frame_bytes_each
        self._small, self._large = Lane(memory // 2), Lane(memory * 5 // 8)
        self._window = window_bytes(settings)
        self.most_bytes = settings.max_message_mb * MEGABYTE
        self.turns: dict[str | None, Lane] = defaultdict(lambda: Lane(memory))
        """By owner, for requests without a frame. Only reading one shows that it is small."""
        self.starts: OrderedDict[str, int] = OrderedDict()
        """The size of each new session's first request."""

    def lane_for(self, size: int) -> Lane:
        return self._small if size <= self._window else self._large


class Received(NamedTuple, Generic[Request]):
    message: Request
    claim: Claim


class Inbox:
    """One call's requests. What they still claim is released at the end of its `with` block."""

    def __init__(self, intake: Intake, context: Context, owner: str | None) -> None:
        self.context = context
        self._intake = intake
        self._owner = owner
        self._claims: list[Claim] = []
        self._last_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for claim in self._claims:
            claim.release()

    def remember(self, session_id: str) -> None:
        """For the call that will bring this session's next frames."""
        self._intake.starts[session_id] = self._last_bytes
        if len(self._intake.starts) > _MOST_STARTS_KEPT:
            self._intake.starts.popitem(last=False)

    def recall(self, session_id: str) -> None:
        self._last_bytes = self._intake.starts.pop(session_id, 0)

    async def small(self, kind: type[Request], timeout_s: float | None = None) -> Request | None:
        """A request without a frame, or None if the caller sends no more in time."""
        turn = await self._intake.turns[self._owner].reserve(self._intake.most_bytes)
        try:
            data = await self._read(timeout_s)
        finally:
            turn.release()
        return None if data is None else _parse(kind, data)

    async def frame(
        self, kind: type[Request], guess_bytes: int, timeout_s: float | None = None
    ) -> Received[Request] | None:
        """Each is expected to be as large as the one before, or else `guess_bytes`."""
        expected = min(self._last_bytes or guess_bytes, self._intake.most_bytes)
        claim = await self._claim(expected)
        if (data := await self._read(timeout_s)) is None:
            claim.release()
            return None
        self._last_bytes = size = len(data)
        was_foreseen = claim.lane.holds(claim) and size <= 2 * expected
        claim.release()
        if not was_foreseen and size > _TRIM_ABOVE_BYTES:
            _trim_heap()
        # One that came unforeseen waits as plain bytes, before any copy is made of it.
        claim = await self._claim(size, wait=not was_foreseen)
        return Received(_parse(kind, data), claim)

    async def _claim(self, size: int, wait: bool = True) -> Claim:
        lane = self._intake.lane_for(size)
        claim = await lane.reserve(_COPIES * size) if wait else lane.charge(_COPIES * size)
        self._claims = [*(each for each in self._claims if each.lane.holds(each)), claim]
        return claim

    async def _read(self, timeout_s: float | None) -> bytes | None:
        try:
            if timeout_s is None:
                data = await self.context.read()
            else:
                data = await asyncio.wait_for(self.context.read(), timeout_s)
        except TimeoutError:
            return None
        return data if isinstance(data, bytes) else None


def _trim_heap() -> None:
    """glibc would keep gRPC's freed buffers, so a rush of large frames would count twice."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _parse(kind: type[Request], data: bytes) -> Request:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidInputError(f"a message is not a {kind.__name__}") from None
