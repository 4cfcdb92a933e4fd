"""The server's scarce things beside slots: time, and memory for frames."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple


class Load:
    """What has been in progress over about the last second, as a share of what is `full`."""

    def __init__(self, full: int) -> None:
        self.full = full
        self._last = time.monotonic(), 0, 0.0

    def mean(self) -> float:
        return round(self._at(time.monotonic()) / self.full, 3)

    @contextmanager
    def working(self, targets: int) -> Iterator[None]:
        self._change(weight := self._weight(targets))
        try:
            yield
        finally:
            self._change(-weight)

    def assume(self, targets: int) -> None:
        """Count them as if they had been in progress until now, so that they fade away."""
        self._change(0, self._weight(targets))

    def _weight(self, targets: int) -> int:
        # Frames take turns, so a large one delays the others no more than a full round does.
        return min(max(targets, 1), self.full)

    def _change(self, current: int, mean: int = 0) -> None:
        now = time.monotonic()
        self._last = now, self._last[1] + current, self._at(now) + mean

    def _at(self, now: float) -> float:
        then, current, mean = self._last
        return current + (mean - current) * math.exp(then - now)


class Peers(NamedTuple):
    """What a server's other workers are doing, as of a moment ago."""

    device_load: float = 0
    any_live: bool = False


class Loads:
    """A frame passes this process and the device, and the busier of the two is the limit."""

    def __init__(self, frames: int, targets: int, workers: int) -> None:
        """So many `frames` fill this process, and so many `targets` the device."""
        self.peers = Peers()
        self.device, self._host = Load(targets), Load(frames)
        # Every worker may be letting some in at this moment, so each has a part of the room.
        self._new_frames, self._new_targets = Load(frames), Load(max(targets // workers, 1))

    def mean(self) -> float:
        return max(self._host.mean(), self.device.mean() + self.peers.device_load)

    def expected(self) -> float:
        """With the streams that were just let in."""
        return self.mean() + max(self._new_frames.mean(), self._new_targets.mean())

    @contextmanager
    def working(self, targets: int) -> Iterator[None]:
        with self._host.working(1), self.device.working(targets):
            yield

    def assume(self, targets: int) -> None:
        self._new_frames.assume(1)
        self._new_targets.assume(targets)


class MemoryBudget:
    """Hands out bytes in order of arrival. A request larger than the budget runs alone."""

    def __init__(self, size: int) -> None:
        self.used = 0
        self._size = size
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        async with self._queue:
            while self.used and self.used + size > self._size:
                self._released.clear()
                await self._released.wait()
            self.used += size
        try:
            yield
        finally:
            self.used -= size
            self._released.set()
