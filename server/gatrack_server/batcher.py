"""Batching across sessions, with no timer: a free device takes whatever is ready."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Job = TypeVar("Job")
Output = TypeVar("Output")


@dataclass(eq=False)
class _Request(Generic[Job, Output]):
    """One frame's jobs, which may be spread over several batches."""

    jobs: deque[Job]
    done: asyncio.Future[list[Output]]
    unfinished: int
    outputs: list[Output] = field(default_factory=list)
    arrived: float = field(default_factory=time.perf_counter)


class Batcher(Generic[Job, Output]):
    """Takes one job from each waiting request in turn, so a large one starves no small one.

    Batchers that share a `device` lock take turns on it.
    """

    def __init__(
        self,
        run_batch: Callable[[list[Job]], Awaitable[list[Output]]],
        max_batch: int,
        device: asyncio.Lock,
        observe: Callable[[int, float, float], None],
    ) -> None:
        """`observe` gets each batch's size, its longest wait and its running time."""
        self._run_batch = run_batch
        self._max_batch = max_batch
        self._device = device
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
        request: _Request[Job, Output] = _Request(deque(jobs), asyncio.Future(), len(jobs))
        self._waiting.append(request)
        self._ready.set()
        try:
            return await request.done
        finally:
            request.jobs.clear()

    async def run(self) -> None:
        """Serve until cancelled. A failure of the device is fatal, and comes out here."""
        while True:
            await self._ready.wait()
            async with self._device:
                await self._run_next()

    async def _run_next(self) -> None:
        owners, jobs = self._take()
        if not jobs:
            return
        began = time.perf_counter()
        outputs = await self._run_batch(jobs)
        waited = began - min(owner.arrived for owner in owners)
        self._observe(len(jobs), waited, time.perf_counter() - began)
        for owner, output in zip(owners, outputs, strict=True):
            owner.outputs.append(output)
            owner.unfinished -= 1
            if not owner.unfinished and not owner.done.done():
                owner.done.set_result(owner.outputs)

    def _take(self) -> tuple[list[_Request[Job, Output]], list[Job]]:
        owners: list[_Request[Job, Output]] = []
        jobs: list[Job] = []
        while self._waiting and len(jobs) < self._max_batch:
            request = self._waiting.popleft()
            if request.jobs and not request.done.cancelled():
                owners.append(request)
                jobs.append(request.jobs.popleft())
                if request.jobs:
                    self._waiting.append(request)
        if not self._waiting:
            self._ready.clear()
        return owners, jobs
