"""Batching across sessions, with no timer: a free lane of the device takes whatever is ready."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

Job = TypeVar("Job")
Output = TypeVar("Output")


@dataclass(eq=False)
class _Request(Generic[Job, Output]):
    """One frame's jobs, which may be spread over several batches."""

    jobs: deque[tuple[int, Job]]
    done: asyncio.Future[list[Output]]
    size: int
    outputs: dict[int, Output] = field(default_factory=dict)
    arrived: float = field(default_factory=time.perf_counter)


class Lanes:
    """How many batches the device can run at once. Batchers that share them take turns."""

    def __init__(self, count: int) -> None:
        self.free = count
        self._turns = asyncio.Semaphore(count)

    async def take(self) -> None:
        await self._turns.acquire()
        self.free -= 1

    def release(self) -> None:
        self.free += 1
        self._turns.release()


class Batcher(Generic[Job, Output]):
    """Takes one job from each waiting request in turn, so a large one starves no small one."""

    def __init__(
        self,
        run_batch: Callable[[list[Job]], Awaitable[list[Output]]],
        max_batch: int,
        lanes: Lanes,
        observe: Callable[[int, float, float], None],
    ) -> None:
        """`observe` gets each batch's size, its longest wait and its running time."""
        self._run_batch = run_batch
        self._max_batch = max_batch
        self._lanes = lanes
        self._observe = observe
        self._waiting: deque[_Request[Job, Output]] = deque()
        self._ready = asyncio.Event()

    @property
    def depth(self) -> int:
        return sum(len(request.jobs) for request in tuple(self._waiting))

    async def submit(self, jobs: list[Job]) -> list[Output]:
        """The jobs' outputs, in order. If cancelled, the jobs that have not begun never do."""
        if not jobs:
            return []
        request = _Request[Job, Output](deque(enumerate(jobs)), asyncio.Future(), len(jobs))
        self._waiting.append(request)
        self._ready.set()
        try:
            return await request.done
        finally:
            request.jobs.clear()

    async def run(self) -> None:
        """Serve until cancelled. A failure of the device is fatal, and comes out here."""
        async with asyncio.TaskGroup() as running:
            while True:
                await self._ready.wait()
                await self._lanes.take()
                if batch := self._take(self._share()):
                    running.create_task(self._run(batch))
                else:
                    self._lanes.release()

    async def _run(self, batch: list[tuple[_Request[Job, Output], int, Job]]) -> None:
        began = time.perf_counter()
        outputs = await self._run_batch([job for _, _, job in batch])
        self._lanes.release()
        waited = began - min(owner.arrived for owner, _, _ in batch)
        self._observe(len(batch), waited, time.perf_counter() - began)
        for (owner, index, _), output in zip(batch, outputs, strict=True):
            owner.outputs[index] = output
            if len(owner.outputs) == owner.size and not owner.done.done():
                owner.done.set_result([owner.outputs[n] for n in range(owner.size)])

    def _share(self) -> int:
        """The size of the next batch, which leaves as much for each other free lane."""
        lanes = self._lanes.free + 1
        ready = sum(len(request.jobs) for request in islice(self._waiting, lanes * self._max_batch))
        return min(max(-(-ready // lanes), 1), self._max_batch)

    def _take(self, size: int) -> list[tuple[_Request[Job, Output], int, Job]]:
        batch: list[tuple[_Request[Job, Output], int, Job]] = []
        while self._waiting and len(batch) < size:
            request = self._waiting.popleft()
            if request.jobs and not request.done.cancelled():
                batch.append((request, *request.jobs.popleft()))
                if request.jobs:
                    self._waiting.append(request)
        if not self._waiting:
            self._ready.clear()
        return batch
