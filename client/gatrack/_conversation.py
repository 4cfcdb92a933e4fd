"""A Track stream's bookkeeping, without any I/O, so that both clients share it."""

import copy
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gatrack._results import Result, to_result
from gatrack.errors import (
    DeadlineExceededError,
    FrameDroppedError,
    GatrackError,
    SessionClosedError,
    SessionNotFoundError,
    SessionSupersededError,
)
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.status import error_from_frame

# Only timeouts and cancellations leave this many frames unanswered.
MAX_UNANSWERED = 32

Outcome = Result | GatrackError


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


class Conversation:
    """Pairs each frame with its answer. Safe to use from several threads."""

    def __init__(
        self, session_id: str, live: bool, send: Callable[[pb.TrackRequest | None], None]
    ) -> None:
        """`send` queues a request without blocking; None ends the requests."""
        self.live = live
        self.opened: Future[None] = pending()
        self.failure: GatrackError | None = None
        self._send = send
        # A finalizer may submit frames from inside any allocation on this thread.
        self._lock = threading.RLock()
        self._unanswered: deque[Future[Outcome]] = deque()
        self._closed = False
        mode = pb.STREAM_MODE_LIVE if live else pb.STREAM_MODE_LOSSLESS
        send(pb.TrackRequest(open=pb.OpenStream(session_id=session_id, mode=mode)))

    def submit(self, request: pb.TrackRequest | GatrackError) -> Future[Outcome]:
        """A frame that could not be encoded gets its error as its answer."""
        answer: Future[Outcome] = pending()
        with self._lock:
            if self.failure is not None:
                answer.set_result(copy.copy(self.failure))
            elif isinstance(request, GatrackError):
                answer.set_result(request)
            elif len(self._unanswered) >= MAX_UNANSWERED:
                message = f"the server has yet to answer {MAX_UNANSWERED} earlier frames"
                answer.set_result(DeadlineExceededError(message))
            else:
                self._unanswered.append(answer)
                self._send(request)
        return answer

    def receive(self, response: pb.TrackResponse) -> None:
        with self._lock:
            if self.failure is not None:
                return
            if response.HasField("opened"):
                self.opened.set_result(None)
            elif response.HasField("answer"):
                self._unanswered.popleft().set_result(_outcome(response.answer))

    def fail(self, error: GatrackError) -> None:
        """End the conversation. The first reason given is the one that callers see."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure = error
            self._send(None)
            if not self.opened.done():
                self.opened.set_exception(error)
            while self._unanswered:
                self._unanswered.popleft().set_result(copy.copy(error))

    def close(self) -> bool:
        """Returns whether the server still has a session that is ours to end."""
        self.fail(SessionClosedError("the session is closed"))
        was_closed, self._closed = self._closed, True
        gone = isinstance(self.failure, SessionNotFoundError | SessionSupersededError)
        return not was_closed and not gone


def _outcome(answer: pb.FrameAnswer) -> Outcome:
    if answer.HasField("error"):
        error = error_from_frame(answer.error)
        return type(error)(f"frame {answer.frame_id}: {error}")
    if answer.HasField("dropped"):
        return FrameDroppedError(f"frame {answer.frame_id} was overtaken by a newer one")
    return to_result(answer)
