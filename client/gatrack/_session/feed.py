"""The buffer between `track`'s source and its caller, without any I/O.

Each side is handed a future whenever it has to wait, and waits in its own client's way.
"""

import copy
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from gatrack._frames import Frame, Image
from gatrack._packets import MAX_REORDER_DEPTH
from gatrack._results import Result
from gatrack._session.reordering import Ordered, Picture
from gatrack.errors import FrameDroppedError, GatrackError, InvalidInputError

READ_AHEAD = 4

Outcome = Result | GatrackError


class Request(NamedTuple):
    """A frame that is ready for whatever answers it."""

    frame_id: int
    is_droppable: bool
    payload: Any
    picture: Picture | None = None


class Answering(Protocol):
    """Gives each frame one answer: a conversation with a server, or tracking in this process."""

    live: bool
    failure: GatrackError | None

    def submit(self, request: Request | GatrackError, /) -> Future[Outcome]: ...


class Wait(NamedTuple):
    future: Future[Any]
    on_server: bool
    """Only waits on the server time out: a slow source is the caller's own business."""


@dataclass
class _Entry:
    frame: Frame | Image
    request: Request | GatrackError
    answer: Future[Outcome] | None = None
    overtaken: list[int] = field(default_factory=list)


def pending() -> Future[Any]:
    """A future that a waiter's cancellation or timeout leaves alone."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def unwrap(outcome: Outcome) -> Result:
    if isinstance(outcome, GatrackError):
        # Raising the one that a future holds would make a cycle that keeps the frame in memory.
        raise copy.copy(outcome) from outcome.__cause__
    return outcome


def or_error(prepare: Callable[[Ordered], Request], frame: Ordered) -> Request | GatrackError:
    try:
        return prepare(frame)
    except InvalidInputError as error:
        return error


class Feed:
    """Lossless frames are sent as they come. A live one waits here until the caller asks for a
    result, and a newer frame replaces it meanwhile, so results are fresh however slow the caller.
    """

    def __init__(self, answering: Answering) -> None:
        self.answered: Frame | Image | None = None
        self.stopped = False
        self._answering = answering
        self._lock = threading.RLock()
        self._entries: deque[_Entry] = deque()
        self._changed: Future[None] = pending()
        self._abandoned = False
        self._finished = False
        self._source_error: BaseException | None = None
        self._dropped: list[int] = []
        self._reads_since_stop = 0

    def wants_another(self, has_hole: bool) -> bool:
        """After a stop, only the packets that fill a hole in display order are still read."""
        self._reads_since_stop += self.stopped
        fills = has_hole and self._reads_since_stop <= MAX_REORDER_DEPTH
        return self._is_open and (fills or not self.stopped)

    def wait_for_room(self) -> Future[None] | None:
        with self._lock:
            is_full = len(self._entries) >= READ_AHEAD
            return self._changed if is_full and self._is_open and not self.stopped else None

    def put(self, frame: Ordered, request: Request | GatrackError) -> None:
        with self._lock:
            if self._finished:
                return
            entry = _Entry(frame.given if isinstance(frame, Picture) else frame, request)
            if not self._answering.live or self._abandoned:
                entry.answer = self._answering.submit(request)
            elif self._entries and isinstance(request, Request):
                last = self._entries[-1]
                waiting = last.request if last.answer is None else None
                if isinstance(waiting, Request) and waiting.is_droppable:
                    entry.overtaken = self._entries.pop().overtaken
                    entry.overtaken.append(waiting.frame_id)
            self._entries.append(entry)
            self._announce()

    def stop(self) -> None:
        """A read that is in progress has taken its frame, so that still counts."""
        with self._lock:
            self.stopped = True
            self._announce()

    def abandon(self) -> None:
        """Nobody will ask for results again, so live frames must not wait for that."""
        with self._lock:
            self._abandoned = True
            for entry in self._entries:
                entry.answer = entry.answer or self._answering.submit(entry.request)
            self.stop()

    def finish(self, source_error: BaseException | None = None) -> None:
        """No more frames will come. The error is raised after the last result."""
        with self._lock:
            if not self._finished:
                self._finished, self._source_error = True, source_error
                self._announce()

    def interrupt(self) -> None:
        """The rest of the source will not be read. If the session failed, that is why."""
        self.finish(self._answering.failure)

    def poll(self) -> Result | Wait | None:
        """The next result, something to wait for before asking again, or None at the end."""
        with self._lock:
            while self._entries:
                entry = self._entries[0]
                entry.answer = entry.answer or self._answering.submit(entry.request)
                if not entry.answer.done():
                    return Wait(entry.answer, on_server=True)
                self._entries.popleft()
                self._announce()
                self._dropped += entry.overtaken
                self.answered, outcome = entry.frame, entry.answer.result()
                if isinstance(outcome, FrameDroppedError):
                    assert isinstance(entry.request, Request)
                    self._dropped.append(entry.request.frame_id)
                    continue
                result = replace(unwrap(outcome), dropped=tuple(self._dropped))
                self._dropped.clear()
                return result
            if not self._finished:
                return Wait(self._changed, on_server=False)
            error, self._source_error = self._source_error, None
            if error is not None:
                raise error
            return None

    @property
    def _is_open(self) -> bool:
        return not self._finished and self._answering.failure is None

    def _announce(self) -> None:
        changed, self._changed = self._changed, pending()
        changed.set_result(None)
