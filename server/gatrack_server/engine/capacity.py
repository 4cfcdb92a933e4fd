"""The server's scarce things beside slots: time, and memory for frames."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class Load:
    """Targets in progress over about the last second, as a share of what full batches hold."""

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
