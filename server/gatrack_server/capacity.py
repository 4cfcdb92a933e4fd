"""The server's two scarce things: slots in the node cache, and memory for frames."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gatrack.errors import ServerFullError


class SlotPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def check(self, count: int) -> None:
        if count > self.free:
            raise ServerFullError(
                f"the server is full: {count:,} more targets were asked for, "
                f"and {self.free:,} of its {self.size:,} slots are free"
            )

    def allocate(self, count: int) -> list[int]:
        """All of the slots, or none."""
        self.check(count)
        return [self._free.pop() for _ in range(count)]

    def release(self, slots: list[int]) -> None:
        self._free += slots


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
