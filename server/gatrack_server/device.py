"""The threads that use the runner, one for each lane, and the batchers that feed them.

The cache is read and written in the order that this was asked for, and before any later batch. A
slot can therefore be given away as soon as its last read or write is queued: only a step whose
frame was given up can still be looking at it.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from prometheus_client import Histogram

from gatrack_model.networks.model import State
from gatrack_server.engine.batcher import Batcher, Lanes
from gatrack_server.runner import Detection, Runner, StartJob, StepJob
from gatrack_server.runtime.metrics import Metrics

T = TypeVar("T")
Parked = Future[dict[str, State]]
"""The states of a session's targets, on the host or on their way there."""


class Device:
    def __init__(self, runner: Runner, threads: ThreadPoolExecutor, metrics: Metrics) -> None:
        self.runner = runner
        self._threads = threads
        self._metrics = metrics
        self._failure: Future[None] = Future()
        self._chores: deque[Callable[[], None]] = deque()
        self._doing_chores = threading.Lock()
        lanes = Lanes(runner.model.lanes)
        self.starts: Batcher[StartJob, Detection] = Batcher(
            partial(self._call, runner.start),
            runner.max_batch,
            lanes,
            partial(self._observe, metrics.start_batch_size),
        )
        self.steps: Batcher[StepJob, Detection] = Batcher(
            partial(self._call, runner.step),
            runner.max_batch,
            lanes,
            partial(self._observe, metrics.batch_size),
        )
        metrics.queue_depth.set_function(lambda: self.starts.depth + self.steps.depth)

    async def run(self) -> None:
        """Serve until cancelled, or raise the device's first error."""
        async with asyncio.TaskGroup() as batchers:
            batchers.create_task(self.starts.run())
            batchers.create_task(self.steps.run())
            await asyncio.wrap_future(self._failure)

    def write(self, states: dict[int, State]) -> None:
        """It goes along with the next work, which saves waking a thread for it."""
        if states:
            self._chores.append(partial(self.runner.write, states))

    def park(self, slots: dict[str, int]) -> Parked:
        parked = Parked()
        read = self.runner.read
        self._queue(lambda: parked.set_result({name: read(slot) for name, slot in slots.items()}))
        return parked

    def unpark(self, parked: Parked, slots: dict[str, int]) -> None:
        def upload() -> None:
            states = parked.result(timeout=0)  # Its parking was queued before this.
            self.runner.write({slots[name]: state for name, state in states.items()})

        self._queue(upload)

    def _queue(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)
        self._threads.submit(self._do_chores).add_done_callback(self._check)

    def _do_chores(self) -> None:
        with self._doing_chores:
            while self._chores:
                self._chores.popleft()()

    def _check(self, future: Future[Any]) -> None:
        if not future.cancelled() and future.exception() and not self._failure.done():
            self._failure.set_exception(future.exception())

    async def _call(self, run_batch: Callable[[list[Any]], list[T]], jobs: list[Any]) -> list[T]:
        def work() -> list[T]:
            self._do_chores()
            return run_batch(jobs)

        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _observe(self, sizes: Histogram, size: int, waited_s: float, ran_s: float) -> None:
        sizes.observe(size)
        self._metrics.stage_seconds["queue"].observe(waited_s)
        self._metrics.stage_seconds["network"].observe(ran_s)
