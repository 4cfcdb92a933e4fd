"""Keeps the workers running, from the device process, and speaks for them as one server."""

import asyncio
import logging
import socket
import struct
import threading
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing.process import BaseProcess
from typing import Self

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from gatrack.errors import GatrackError, ServerUnavailableError
from gatrack_model.backends.backend import Backend, DeviceLostError
from gatrack_server.engine.capacity import Peers
from gatrack_server.runtime.front_end import Blueprint
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.ports import listeners
from gatrack_server.runtime.processes import start_process
from gatrack_server.workers import totals, worker
from gatrack_server.workers.device import Device, Seat
from gatrack_server.workers.directory import Desk, Directory
from gatrack_server.workers.link import Link
from gatrack_server.workers.memory import Layout, SharedMemory
from gatrack_server.workers.remote import Traits
from gatrack_server.workers.worker import Ends, Status, Worker

logger = logging.getLogger(__name__)

_BEAT_S = 0.25
_FROZEN_AFTER_S = 10
_LONGEST_START_S = 60
_RETRY_S = 1
_COLLECTING_S = 2
_PORT_CHECK_S = 3
_SEND_TIMEOUT = struct.pack("ll", 5, 0)  # Seconds and microseconds.


@dataclass(eq=False)
class Child:
    index: int
    process: BaseProcess
    control: Link
    device: Link
    desk: Link
    seat: Seat
    status: Status | None = None
    """None unless it is taking calls."""
    metrics: list[Metric] = field(default_factory=list)


class Supervisor(Collector):
    def __init__(self, blueprint: Blueprint, backend: Backend, metrics: Metrics) -> None:
        self.device_lost: asyncio.Future[DeviceLostError] = asyncio.Future()
        self.children: dict[int, Child] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._blueprint, self._settings, self._metrics = blueprint, blueprint.settings, metrics
        self._count = self._settings.workers or 1
        observe = partial(metrics.count_batch, queue="device_queue")
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self._device = Device(backend, observe, lambda error: soon(self._lose, error))
        self._directory = Directory(self._settings, blueprint.clock)
        self._past_metrics: list[Metric] = []
        self._collecting = threading.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._cleanup = ExitStack()
        metrics.queue_depth.set_function(lambda: self._device.depth)

    async def __aenter__(self) -> Self:
        layout = Layout.of(self._device.backend, self._count, self._blueprint.access.owners)
        self._memory = SharedMemory.create(layout)
        self._cleanup.callback(self._memory.close)
        self._cleanup.enter_context(self._device)
        try:
            await asyncio.gather(*[self._start(self._spawn(n)) for n in range(self._count)])
        except BaseException:
            await self._end_all()
            raise
        watches = [*map(self._keep, self.children.values()), self._watch_port()]
        self._tasks = list(map(asyncio.create_task, watches))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        if not self.device_lost.done():
            stops = [child.control.call(Worker.stop) for child in self._serving()]
            longest_s = self._settings.drain_s + 2 * self._settings.stop_grace_s + 1
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*stops, return_exceptions=True), longest_s)
        await self._end_all()

    def is_serving(self) -> bool:
        return bool(self._serving())

    def has_room(self) -> bool:
        return any(child.status and child.status.has_room for child in self._serving())

    def collect(self) -> list[Metric]:
        """A worker that is slow to answer counts with its last figures."""
        replies = {child: child.control.ask(Worker.collect) for child in self._serving()}
        wait(replies.values(), _COLLECTING_S)
        with self._collecting:
            for child, reply in replies.items():
                if reply.done() and not reply.exception():
                    child.metrics = reply.result()
            theirs = [family for child in list(self.children.values()) for family in child.metrics]
            return totals.merged([*self._metrics.registry.collect(), *self._past_metrics, *theirs])

    def _serving(self) -> list[Child]:
        return [child for child in list(self.children.values()) if child.status]

    def _spawn(self, index: int) -> Child:
        ours, theirs = zip(*(socket.socketpair() for _ in Ends._fields), strict=True)
        traits = Traits.of(self._device.backend)
        process = start_process(
            worker.main, index, self._blueprint, traits, self._memory, Ends(*theirs)
        )
        for end, other in zip(ours, theirs, strict=True):
            other.close()
            # A frozen worker must not hold up the threads that write to it for good.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        control, device, desk = map(Link, ours)
        seat = Seat(self._device, self._memory.crops[index])
        control.serve(None)
        device.serve(seat)
        desk.serve(Desk(self._directory, desk))
        self.children[index] = child = Child(index, process, control, device, desk, seat)
        return child

    async def _start(self, child: Child) -> None:
        try:
            await asyncio.wait_for(child.control.call(Worker.start), _LONGEST_START_S)
        except TimeoutError:
            raise ServerUnavailableError(
                f"a worker did not start in {_LONGEST_START_S} s"
            ) from None
        child.status = Status()
        facts = {"event": "worker_started", "worker": child.index + 1, "pid": child.process.pid}
        logger.info("worker %(worker)d is process %(pid)d", facts, extra=facts)

    async def _keep(self, child: Child) -> None:
        """Replace it whenever it ends or freezes."""
        while True:
            await self._follow(child)
            await self._end(child)
            facts = {"event": "worker_ended", "worker": child.index + 1}
            status = child.process.exitcode
            logger.error("worker %d ended with %s", child.index + 1, status, extra=facts)
            self._metrics.worker_restarts.inc()
            while True:
                try:
                    await self._start(child := self._spawn(child.index))
                    break
                except (GatrackError, OSError) as error:
                    logger.error("it could not be replaced: %s", error, extra=facts)
                    await self._end(child)
                    await asyncio.sleep(_RETRY_S)

    async def _follow(self, child: Child) -> None:
        """Tell it what the others are doing, for as long as it answers."""
        while not (child.device.closed.done() or child.desk.closed.done()):
            others = [each.status for each in self._serving() if each is not child and each.status]
            peers = Peers(sum(s.device_load for s in others), any(s.any_live for s in others))
            reply = child.control.ask(Worker.exchange, peers)
            # Beats are counted, not seconds, since this process may have stood still as well.
            for beats in count(1):
                await asyncio.sleep(_BEAT_S)
                if reply.done() or beats * _BEAT_S >= _FROZEN_AFTER_S:
                    break
            if not reply.done() or reply.exception():
                return
            child.status = reply.result()

    async def _end(self, child: Child) -> None:
        """Give back all that it held. Ending it again does no harm."""
        child.status = None
        child.process.kill()
        for link in child.control, child.device, child.desk:
            await asyncio.wrap_future(link.closed)
        await asyncio.to_thread(child.process.join)
        child.seat.leave()
        self._memory.clear(child.index)
        self._directory.remove_all(child.desk)
        with self._collecting:
            if self.children.pop(child.index, None):
                self._past_metrics = totals.merged(
                    [*self._past_metrics, *totals.lasting(child.metrics)]
                )

    async def _end_all(self) -> None:
        await asyncio.gather(*map(self._end, list(self.children.values())))
        self._cleanup.close()

    async def _watch_port(self) -> None:
        """Linux lets any program of the same user join a shared port. Another gatrack does not."""
        is_alone, port = True, self._settings.port
        while True:
            await asyncio.sleep(_PORT_CHECK_S)
            was_alone, is_alone = is_alone, await asyncio.to_thread(listeners, port) <= self._count
            if was_alone and not is_alone:
                logger.error(
                    "another program listens on port %d too, and takes some of its calls; stop it",
                    port,
                    extra={"event": "port_shared"},
                )

    def _lose(self, error: DeviceLostError) -> None:
        if not self.device_lost.done():
            self.device_lost.set_result(error)
