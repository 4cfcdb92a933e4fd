"""A worker's side of the backend. Crops cross in shared memory, and all else over a link."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from gatrack_model.backends.backend import Backend, Parked, SlotPool, parked
from gatrack_model.tracking.values import Array, Found, Model, Start, Step
from gatrack_server.workers.device import Seat
from gatrack_server.workers.link import Link


class Traits(NamedTuple):
    """What a worker must know of the real backend."""

    model: Model
    device: str
    side_by_side: bool
    shapes: dict[str, list[int]]
    slot_bytes: int
    slots: int

    @classmethod
    def of(cls, real: Backend) -> "Traits":
        sizes = real.shapes, real.slot_bytes, real.pool.size
        return cls(real.model, real.device, real.side_by_side and real.lanes > 1, *sizes)


class RemoteBackend(Backend):
    def __init__(self, traits: Traits, link: Link, crops: Array) -> None:
        """`crops` is this worker's part of the shared memory, by lane and row."""
        self.model, self.device, self.side_by_side, self.shapes, self.slot_bytes, slots = traits
        self.lanes, self.max_batch = crops.shape[:2]
        self.pool = _RemotePool(slots, self)
        self._link, self._crops = link, crops
        self._free_lanes: SimpleQueue[int] = SimpleQueue()
        for lane in range(self.lanes):
            self._free_lanes.put(lane)
        self._committed: list[int] = []
        self._order = threading.Lock()

    def start(self, batch: Start) -> Found:
        return self._in_lane(batch, lambda lane: self.ask(Seat.start, lane, batch.prompts))

    def step(self, batch: Step) -> Found:
        def send(lane: int) -> Future[Found]:
            with self._order:
                commits, self._committed = self._committed, []
                return self._link.ask(Seat.step, lane, batch.priors, batch.slots, commits)

        return self._in_lane(batch, send)

    def commit(self, slots: list[int]) -> None:
        """It goes along with the next message."""
        with self._order:
            self._committed += slots

    def read(self, slots: dict[str, int]) -> Parked:
        return self.ask(Seat.read, slots) if slots else parked({})

    def write(self, slots: dict[str, int], nodes: Parked) -> None:
        # Only a session that is attached again the moment it was parked has to wait here.
        if slots:
            self.ask(Seat.write, slots, nodes.result())

    def close(self) -> None:
        self._link.close()

    def ask(self, method: Callable[..., Any], *arguments: object) -> Future[Any]:
        """After the commits so far."""
        with self._order:
            if self._committed:
                self._link.tell(Seat.commit, self._committed)
                self._committed = []
            return self._link.ask(method, *arguments)

    def _in_lane(self, batch: Start | Step, send: Callable[[int], Future[Found]]) -> Found:
        lane = self._free_lanes.get()
        try:
            rows = self._crops[lane, : len(batch.crops)]
            np.concatenate(batch.crops, out=rows.reshape(-1, *rows.shape[2:]))
            return send(lane).result()
        finally:
            self._free_lanes.put(lane)


class _RemotePool(SlotPool):
    """Only the device process knows which slots are free. The ledger tells how many."""

    def __init__(self, size: int, backend: RemoteBackend) -> None:
        self.size, self._backend = size, backend

    def allocate(self, count: int) -> list[int]:
        slots: list[int] = self._backend.ask(Seat.allocate, count).result()
        return slots

    def release(self, slots: Collection[int]) -> None:
        self._backend.ask(Seat.release, list(slots))
