"""A worker process: a front end whose backend is in the device process."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, ProcessCollector

from gatrack_server.engine.capacity import Peers
from gatrack_server.runtime.front_end import Blueprint, run_front_end
from gatrack_server.runtime.logs import configure_logging
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.workers.directory import WorkerKeeper
from gatrack_server.workers.link import Link
from gatrack_server.workers.memory import SharedMemory
from gatrack_server.workers.remote import RemoteBackend, Traits

_MOST_DECODING_THREADS = 4


class Ends(NamedTuple):
    """One process's ends of the links between a worker and the device process."""

    control: socket.socket
    device: socket.socket
    desk: socket.socket


class Status(NamedTuple):
    device_load: float = 0
    any_live: bool = False
    has_room: bool = True


class Worker:
    """The supervisor calls these."""

    def __init__(
        self, index: int, blueprint: Blueprint, traits: Traits, memory: SharedMemory, ends: Ends
    ) -> None:
        self._index, self._blueprint, self._memory, self._ends = index, blueprint, memory, ends
        (device := Link(ends.device)).serve(None)
        self._backend = RemoteBackend(traits, device, memory.crops[index])
        self._metrics = Metrics(CollectorRegistry(), with_store=bool(blueprint.settings.store))
        ProcessCollector(registry=self._metrics.registry)
        self._running = AsyncExitStack()

    async def start(self) -> None:
        decoders = min(self._blueprint.settings.threads, _MOST_DECODING_THREADS)
        queue = self._metrics.stage_seconds["queue"]
        front_end = run_front_end(
            self._blueprint,
            self._backend,
            self._metrics,
            threads=self._backend.lanes + decoders - 1,  # A lane's thread only waits.
            observe=lambda _batch, waited_s, _ran_s: queue.observe(waited_s),
            ledger=self._memory.ledger(self._index),
            new_keeper=partial(WorkerKeeper, Link(self._ends.desk)),
        )
        self._front = await self._running.enter_async_context(front_end)

    async def exchange(self, peers: Peers) -> Status:
        engine = self._front.engine
        engine.load.peers = peers
        return Status(engine.load.device.mean(), self._front.sessions.any_live(), engine.has_room())

    async def collect(self) -> list[Metric]:
        return list(self._metrics.registry.collect())

    async def stop(self) -> None:
        await self._running.aclose()


def main(
    index: int, blueprint: Blueprint, traits: Traits, memory: SharedMemory, ends: Ends
) -> None:
    async def serve() -> None:
        control = Link(ends.control)
        # Without the device process, nothing here can be finished or saved.
        control.closed.add_done_callback(lambda _: os._exit(0))
        control.serve(Worker(index, blueprint, traits, memory, ends))
        await asyncio.Future[None]()

    configure_logging(blueprint.settings, index + 1)
    asyncio.run(serve())
