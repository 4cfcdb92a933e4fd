"""The threads that work on frames, and batch their crops across sessions.

A frame's work is a generator that yields crops and is sent the network's answers. Any thread may
take it a step further, or run a batch, so a lone frame never waits for another thread to wake.
There is no timer: a free lane of the backend takes what is ready.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from gatrack_model.backends.backend import Backend, finite, joined, part
from gatrack_model.tracking.values import Found, Job, Start, Step

T = TypeVar("T")
Observer = Callable[[Start | Step, float, float], None]
"""It gets each batch, the longest wait of its crops and its running time."""


@dataclass(eq=False, slots=True)
class _Ticket:
    """A frame in the batcher: new, then waiting and resumable by turns, until it is done."""

    job: Job[Any]
    done: asyncio.Future[Any]
    """Once it is cancelled, the frame's crops that have not begun never do."""
    since: float
    failed: bool = False
    request: Any = None
    """Its crops, which may be spread over several batches."""
    taken: int = 0
    found: dict[int, Found] = field(default_factory=dict)
    rows_found: int = 0

    @property
    def given_up(self) -> bool:
        return self.failed or self.done.cancelled()


class _Share(NamedTuple):
    """The rows of a frame's request that one batch has."""

    frame: _Ticket
    request: Any
    rows: slice


class Batcher:
    def __init__(self, backend: Backend, threads: int, observe: Observer) -> None:
        self._backend = backend
        self._observe = observe
        self._changed = threading.Condition(threading.Lock())
        self._new: deque[_Ticket] = deque()
        self._waiting: dict[type, deque[_Ticket]] = {Start: deque(), Step: deque()}
        self._running: list[list[_Share]] = []
        self._resumable: deque[_Ticket] = deque()
        self._closed = False
        # With one to spare, the network goes on while a frame is slow to decode.
        count = max(threads, backend.lanes) + 1
        self._threads = [threading.Thread(target=self._work, name="gatrack") for _ in range(count)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    @property
    def depth(self) -> int:
        """How many crops wait for the network."""
        with self._changed:
            return sum(map(_crops_left, self._waiting.values()))

    def submit(self, job: Job[T]) -> asyncio.Future[T]:
        """Gives what the job returns or raises, or the error of a batch that held its crops."""
        frame = _Ticket(job, asyncio.get_running_loop().create_future(), time.perf_counter())
        with self._changed:
            self._new.append(frame)
            self._changed.notify()
        return frame.done

    def _work(self) -> None:
        while True:
            with self._changed:
                while not self._closed and not (work := self._next()):
                    self._changed.wait()
                if self._closed or not work:
                    return
                can_batch = any(self._waiting.values()) and self._has_free_lane()
                if self._resumable or self._new or can_batch:
                    self._changed.notify()
            work()
            del work  # It would keep its frames in memory through the wait.

    def _next(self) -> Callable[[], None] | None:
        """Frames that can resume come first, then full batches, then the oldest work."""
        if self._resumable:
            return partial(self._resume, self._resumable.popleft())
        backend = self._backend
        # Frames are decoded only a little ahead, since their pixels outweigh all other state.
        # One that has had a turn no longer counts, or large frames would keep small ones out.
        untouched = sum([not f.taken for waiting in self._waiting.values() for f in waiting])
        has_room = untouched < (backend.lanes + 1) * backend.max_batch
        new = self._new[0] if self._new and has_room else None
        for kind, waiting in self._waiting.items() if self._has_free_lane() else ():
            if waiting and (
                not new or waiting[0].since < new.since or _crops_left(waiting) >= backend.max_batch
            ):
                if not (batch := self._take(waiting)):
                    return self._next()
                self._waiting[kind] = self._waiting.pop(kind)  # Starts and steps take turns.
                self._running.append(batch)
                return partial(self._run_batch, batch)
        return partial(self._resume, self._new.popleft()) if new else None

    def _has_free_lane(self) -> bool:
        # The slots of a frame that was given up may have a new owner, whose step must come later.
        return len(self._running) < self._backend.lanes and not any(
            share.frame.given_up for batch in self._running for share in batch
        )

    def _take(self, waiting: deque[_Ticket]) -> list[_Share]:
        """One crop from each frame in turn, so a large frame starves no small one."""
        free_lanes = self._backend.lanes - len(self._running)
        room = self._backend.batch_size(_crops_left(waiting), free_lanes)
        firsts: dict[_Ticket, int] = {}
        while waiting and room:
            if not (frame := waiting.popleft()).given_up:
                firsts.setdefault(frame, frame.taken)
                frame.taken, room = frame.taken + 1, room - 1
                if frame.taken < len(frame.request.crops):
                    waiting.append(frame)
        return [_Share(f, f.request, slice(first, f.taken)) for f, first in firsts.items()]

    def _resume(self, frame: _Ticket) -> None:
        """Up to its next crops, or its end."""
        if frame.given_up:
            return
        try:
            if frame.request is None:
                request = next(frame.job)
            else:
                found = joined([frame.found[n] for n in sorted(frame.found)])
                request = frame.job.send(finite(found))
        except StopIteration as end:
            _settle(frame.done, frame.done.set_result, end.value)
        except Exception as error:
            _settle(frame.done, frame.done.set_exception, error)
        else:
            frame.request, frame.since = request, time.perf_counter()
            frame.found, frame.taken, frame.rows_found = {}, 0, 0
            with self._changed:
                self._waiting[type(request)].append(frame)

    def _run_batch(self, batch: list[_Share]) -> None:
        began = time.perf_counter()
        try:
            request = joined([part(share.request, share.rows) for share in batch])
            found = self._backend.run(request)
            waited_s = began - min([share.frame.since for share in batch])
            self._observe(request, waited_s, time.perf_counter() - began)
        except Exception as error:
            with self._changed:
                self._running.remove(batch)
                for frame, _, _ in batch:
                    frame.failed = True
                    _settle(frame.done, frame.done.set_exception, error)
            return
        with self._changed:
            self._running.remove(batch)
            first = 0
            for frame, _, rows in batch:
                count = rows.stop - rows.start
                frame.found[rows.start] = part(found, slice(first, first := first + count))
                frame.rows_found += count
                if frame.rows_found == len(frame.request.crops):
                    self._resumable.append(frame)


def _crops_left(frames: deque[_Ticket]) -> int:
    return sum([len(frame.request.crops) - frame.taken for frame in frames])


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], value: object) -> None:
    future.get_loop().call_soon_threadsafe(lambda: None if future.done() else setter(value))
