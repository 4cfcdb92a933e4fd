"""The device process's side of the backend: it batches the crops of all workers."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

from gatrack_model.backends.backend import Backend, DeviceLostError, Parked, joined, parked, part
from gatrack_model.tracking.values import Array, Found, Nodes, Start, Step
from gatrack_server.engine.batcher import Observer

_LONGEST_WAIT_FOR_SLOTS_S = 1


class _Request(NamedTuple):
    rows: Start | Step
    done: Future[Found]
    since: float


class Device:
    """There is no timer: a free lane takes the oldest request, and all like it that fit."""

    def __init__(
        self, backend: Backend, observe: Observer, on_lost: Callable[[DeviceLostError], object]
    ) -> None:
        self.backend = backend
        self._observe = observe
        self._on_lost = on_lost
        lock = threading.Lock()
        self._arrived, self._freed = threading.Condition(lock), threading.Condition(lock)
        self._waiting: deque[_Request] = deque()
        self._running: dict[int, list[_Request]] = {}
        self._leaving: set[int] = set()
        self._closed = False
        self._lanes = [threading.Thread(target=self._work, args=[n]) for n in range(backend.lanes)]

    def __enter__(self) -> Self:
        for lane in self._lanes:
            lane.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._arrived:
            self._closed = True
            self._arrived.notify_all()
        for lane in self._lanes:
            lane.join()

    @property
    def depth(self) -> int:
        with self._arrived:
            return self._crops_waiting()

    def submit(self, rows: Start | Step) -> Future[Found]:
        request = _Request(rows, Future(), time.perf_counter())
        with self._arrived:
            self._waiting.append(request)
            self._arrived.notify()
        return request.done

    def allocate(self, count: int) -> list[int]:
        """The ledger has granted them, so any that are missing are on their way back."""
        pool = self.backend.pool
        with self._freed:
            self._freed.wait_for(lambda: pool.free >= count, _LONGEST_WAIT_FOR_SLOTS_S)
            return pool.allocate(count)

    def release(self, slots: set[int]) -> None:
        with self._freed:
            self._leaving |= slots
            self._free_unused()

    def _free_unused(self) -> None:
        # A step of a frame that was given up would overwrite what the slot's next owner staged.
        requests = [*self._waiting, *(each for batch in self._running.values() for each in batch)]
        used = {
            slot for each in requests if isinstance(each.rows, Step) for slot in each.rows.slots
        }
        self.backend.pool.release(self._leaving - used)
        self._leaving &= used
        self._freed.notify_all()

    def _work(self, lane: int) -> None:
        while True:
            with self._arrived:
                self._running.pop(lane, None)
                if self._leaving:
                    self._free_unused()
                self._arrived.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                self._running[lane] = batch = self._take()
                if self._waiting:
                    self._arrived.notify()
            self._run(batch)

    def _take(self) -> list[_Request]:
        free_lanes = self.backend.lanes - len(self._running)
        room = self.backend.batch_size(self._crops_waiting(), free_lanes)
        batch, later = [self._waiting.popleft()], deque[_Request]()
        kind, room = type(batch[0].rows), room - len(batch[0].rows.crops)
        for request in self._waiting:
            if type(request.rows) is kind and len(request.rows.crops) <= room:
                batch.append(request)
                room -= len(request.rows.crops)
            else:
                later.append(request)
        self._waiting = later
        return batch

    def _run(self, batch: list[_Request]) -> None:
        began = time.perf_counter()
        try:
            found = self.backend.run(rows := joined([request.rows for request in batch]))
        except Exception as error:
            if isinstance(error, DeviceLostError):
                self._on_lost(error)
            for request in batch:
                request.done.set_exception(error)
            return
        self._observe(rows, began - batch[0].since, time.perf_counter() - began)
        end = 0
        for request in batch:
            request.done.set_result(part(found, slice(end, end := end + len(request.rows.crops))))

    def _crops_waiting(self) -> int:
        return sum([len(request.rows.crops) for request in self._waiting])


class Seat:
    """One worker's use of the device. Its `RemoteBackend` calls these, and they run in order."""

    def __init__(self, device: Device, crops: Array) -> None:
        self._device, self._backend = device, device.backend
        self._crops = [list(lane) for lane in crops]
        self._slots: set[int] = set()

    def start(self, lane: int, prompts: list[Any]) -> Future[Found]:
        return self._device.submit(Start(self._crops[lane][: len(prompts)], prompts))

    def step(self, lane: int, priors: Array, slots: list[int], commits: list[int]) -> Future[Found]:
        self._backend.commit(commits)
        if not self._slots.issuperset(slots):  # A stream was cut off while these were on their way.
            slots = [slot if slot in self._slots else self._backend.scratch for slot in slots]
        return self._device.submit(Step(self._crops[lane][: len(slots)], priors, slots))

    def commit(self, slots: list[int]) -> None:
        self._backend.commit(slots)

    def read(self, slots: dict[str, int]) -> Parked:
        return self._backend.read(slots)

    def write(self, slots: dict[str, int], nodes: dict[str, Nodes]) -> None:
        self._backend.write(slots, parked(nodes))

    def allocate(self, count: int) -> list[int]:
        self._slots.update(slots := self._device.allocate(count))
        return slots

    def release(self, slots: list[int]) -> None:
        self._slots.difference_update(slots)
        self._device.release(set(slots))

    def leave(self) -> None:
        self.release(list(self._slots))
