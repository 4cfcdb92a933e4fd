"""`track` for blocking sessions: a thread reads the source, a few frames ahead of the results."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

from gatrack._frames import Frame, Image
from gatrack._results import Result
from gatrack._session.feed import Answering, Feed, Request, Wait, or_error
from gatrack._session.reordering import Ordered, Reorderer

Waiter = Callable[[Future[Any]], Any]
"""Waits for a frame's answer."""


class ReadingSession(ABC):
    first_result: Result

    def __init__(
        self, session_id: str, answering: Answering, reorderer: Reorderer, waiter: Waiter
    ) -> None:
        self.id = session_id
        self._answering = answering
        self._reorderer = reorderer
        self._waiter = waiter
        self._feeders: weakref.WeakKeyDictionary[Feed, threading.Thread]
        self._feeders = weakref.WeakKeyDictionary()

    @abstractmethod
    def update(self, frame: Frame | Image) -> Result: ...

    def track(self, frames: Iterable[Frame | Image]) -> "Results":
        """Track many frames. Another thread reads `frames`, a few ahead of the results."""
        feed = Feed(self._answering)
        ending = [feeder for earlier, feeder in self._feeders.items() if earlier.stopped]
        self._feeders[feed] = threading.Thread(
            target=self._feed, args=(iter(frames), feed, ending), name="gatrack-frames", daemon=True
        )
        self._feeders[feed].start()
        return Results(feed, self._waiter)

    def close(self) -> None:
        """End the session. If its server cannot be told, it expires there."""
        self._end()
        for feed, feeder in list(self._feeders.items()):
            feed.interrupt()
            # The caller may release its source next, so let a read in progress end.
            if feeder is not threading.current_thread():
                feeder.join(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _request(self, frame: Ordered) -> Request: ...

    @abstractmethod
    def _end(self) -> None: ...

    def _feed(
        self, frames: Iterator[Frame | Image], feed: Feed, ending: list[threading.Thread]
    ) -> None:
        def put(frames: list[Ordered]) -> None:
            for frame in frames:
                feed.put(frame, or_error(self._request, frame))

        try:
            for feeder in ending:
                feeder.join()  # It may be in the middle of a read from the same source.
            try:
                for frame in frames:
                    put(self._reorderer.push(frame))
                    while change := feed.wait_for_room():
                        change.result()
                    if not feed.wants_another(self._reorderer.has_hole):
                        break
                else:
                    return
            finally:
                put(self._reorderer.flush())
            feed.interrupt()
        except BaseException as error:
            feed.finish(error)
        finally:
            feed.finish()


class Results:
    """The results of `Session.track`, in order. After a bad frame's error, iterate on."""

    def __init__(self, feed: Feed, waiter: Waiter) -> None:
        self._feed = feed
        self._waiter = waiter
        weakref.finalize(self, feed.abandon)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        while isinstance(step := self._feed.poll(), Wait):
            if step.on_server:
                self._waiter(step.future)
            else:
                step.future.result()
        if step is None:
            raise StopIteration
        return step

    @property
    def frame(self) -> Frame | Image | None:
        """What the source gave for the latest result or error."""
        return self._feed.answered

    def stop(self) -> None:
        """Read no more frames. The results of those already read still follow."""
        self._feed.stop()
