"""A session's bookkeeping over one Track stream after another, without any I/O.

Both clients share it. Frames are numbered, and kept until the server calls them durable.
"""

import copy
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from gatrack._results import Result
from gatrack._session.encoding import fill_packets
from gatrack._session.feed import Outcome, Request, pending
from gatrack._session.reordering import Sent
from gatrack.errors import (
    DeadlineExceededError,
    FrameDroppedError,
    GatrackError,
    ServerUnavailableError,
    SessionClosedError,
    SessionLostError,
    SessionNotFoundError,
    SessionSupersededError,
)
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.results import to_result
from gatrack.v1.status import error_from_frame

# Only timeouts and cancellations leave this many frames unanswered. The server keeps as many.
MAX_UNANSWERED = 32
_LONGEST_PAUSE_S = 0.5

Send = Callable[[pb.TrackRequest | None], None]
"""Queues a request without blocking; None ends the requests."""


def pause_s(waited_s: float) -> float:
    """Before another try. Chance keeps the clients of a dead replica from all coming at once."""
    return min(0.05 + waited_s / 4, _LONGEST_PAUSE_S) * random.uniform(0.5, 1)


class _Replay:
    """Frames that were applied, but would be undone if the server died now."""

    def __init__(self, max_bytes: float) -> None:
        self.forgotten = 0
        """A server that has not got this far cannot be brought up to date."""
        self._max_bytes = max_bytes
        self._bytes = 0
        self._frames: deque[tuple[Request, int]] = deque()

    def add(self, request: Request, durable: int) -> None:
        size = 0
        if _sequence(request) > durable:
            size = request.payload.ByteSize() + (
                len(p.packet.data) if (p := request.picture) else 0
            )
        self._frames.append((request, size))
        self._bytes += size

    def trim(self, durable: int) -> None:
        frames = self._frames
        while frames and (_sequence(frames[0][0]) <= durable or self._bytes > self._max_bytes):
            request, size = frames.popleft()
            self.forgotten, self._bytes = _sequence(request), self._bytes - size

    def after(self, sequence: int) -> list[Request]:
        return [request for request, _ in self._frames if _sequence(request) > sequence]


@dataclass
class _Unanswered:
    request: Request
    answer: Future[Outcome]


class Conversation:
    """Gives each frame exactly one answer. Safe to use from several threads."""

    def __init__(
        self,
        session_id: str,
        live: bool,
        resume_s: float,
        replay_bytes: float,
        restore: Callable[[Result], Result],
    ) -> None:
        """`restore` puts a result into the caller's pixels."""
        self.live, self._is_exact = live, not live
        self._restore = restore
        self.opened: Future[pb.SessionInfo] = pending()
        self.ended: Future[GatrackError | None] = pending()
        """With None, if the session was handed over."""
        self.failure: GatrackError | None = None
        mode = pb.STREAM_MODE_LIVE if live else pb.STREAM_MODE_LOSSLESS
        self._opening = pb.OpenStream(session_id=session_id, mode=mode, claim=secrets.token_hex(16))
        self._resume_s = resume_s
        # A finalizer may submit frames from inside any allocation on this thread.
        self._lock = threading.RLock()
        self._send: Send = lambda _: None
        self._sent = Sent()
        self._is_open = self._stored = self._leaving = self._closed = False
        self._unanswered: deque[_Unanswered] = deque()
        self._replay = _Replay(replay_bytes)
        self._hidden_answers = 0
        self._numbered = self._answered = self._durable = 0
        self._broken: tuple[float, GatrackError] | None = None

    def connect(self, send: Send) -> None:
        """Begin a stream. Frames follow once the server has said where it stands."""
        with self._lock:
            self._send, self._sent = send, Sent()
            self._opening.attempt += 1
            send(None if self.failure else pb.TrackRequest(open=self._opening))

    def submit(self, given: Request | GatrackError) -> Future[Outcome]:
        """A frame that could not be encoded gets its error as its answer."""
        answer: Future[Outcome] = pending()
        with self._lock:
            if self.failure is not None or self._leaving:
                answer.set_result(copy.copy(self.failure) or _detached())
            elif isinstance(given, GatrackError):
                answer.set_result(given)
            elif len(self._unanswered) >= MAX_UNANSWERED:
                message = f"the server has yet to answer {MAX_UNANSWERED} earlier frames"
                answer.set_result(DeadlineExceededError(message))
            else:
                request: pb.TrackRequest = given.payload
                self._numbered += 1
                request.frame.sequence, request.frame.acknowledged = self._numbered, self._answered
                self._unanswered.append(_Unanswered(given, answer))
                if self._is_open:
                    self._send_frame(given)
        return answer

    def receive(self, response: pb.TrackResponse) -> None:
        with self._lock:
            if self.failure is not None:
                return
            if response.durable_sequence > self._durable:
                self._durable, self._broken = response.durable_sequence, None
            if response.HasField("opened"):
                self._durable = response.durable_sequence
                self._catch_up(response)
            elif response.HasField("answer") and self._hidden_answers:
                self._hidden_answers -= 1
                if response.answer.HasField("error"):
                    self._lose(f"on its replay, {_outcome(response.answer)}")
            elif response.HasField("answer"):
                self._deliver(response.answer)
            self._replay.trim(self._durable)

    def interrupted(self, error: GatrackError | None) -> float | None:
        """The stream has ended. Gives the pause before the next, or None if there is to be none."""
        with self._lock:
            was_open, self._is_open = self._is_open, False
            self._send(None)
            if error is None and was_open and self._leaving and not self._unanswered:
                self.fail(None)
            error = error or ServerUnavailableError("the server ended the stream")
            if not self._may_resume(error):
                self.fail(error)
            if self.failure is not None:
                return None
            # There is always one more try, since a stream that breaks may not tell the real cause.
            if self._broken is None:
                self._broken = time.monotonic(), error
                return 0
            since, cause = self._broken
            if (waited_s := time.monotonic() - since) < self._resume_s:
                return pause_s(waited_s)
            self.fail(type(error)(f"{cause}; it was not resumed in {self._resume_s:g} s: {error}"))
            return None

    def leave(self) -> None:
        """Take no more frames, and let the server finish those that it has."""
        with self._lock:
            self._leaving = self._closed = True
            if self._is_open:
                self._send(None)

    def fail(self, error: GatrackError | None) -> None:
        """End the conversation. The first reason given is the one that callers see."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure = failure = error or _detached()
            self._send(None)
            self._replay.trim(self._numbered)
            if not self.opened.done():
                self.opened.set_exception(failure)
            while self._unanswered:
                self._unanswered.popleft().answer.set_result(copy.copy(failure))
            self.ended.set_result(error)

    def close(self) -> pb.EndSessionRequest | None:
        """Gives the request to send, if the server still has a session that is ours to end."""
        self.fail(SessionClosedError("the session is closed"))
        was_closed, self._closed = self._closed, True
        out_of_reach = SessionNotFoundError, SessionSupersededError, ServerUnavailableError
        if was_closed or isinstance(self.failure, out_of_reach):
            return None
        # Another caller may have taken it over without our having heard yet.
        claim = self._opening.claim if self._opening.resume else ""
        return pb.EndSessionRequest(session_id=self._opening.session_id, claim=claim)

    def _may_resume(self, error: GatrackError) -> bool:
        if not self._opening.resume:
            # A new session that finds no room is the caller's to retry.
            return isinstance(error, ServerUnavailableError)
        # Without a store, a server that says it is stopping takes the session with it.
        return error.retryable and (self._stored or not error.from_server)

    def _catch_up(self, response: pb.TrackResponse) -> None:
        reached, self._stored = response.opened.sequence, response.stored
        if not self._opening.resume:
            self._opening.resume = True
            self._numbered = self._answered = reached
            self._is_exact |= bool(response.opened.last_answer.result.started)
            self.opened.set_result(response.opened)
        if reached < self._replay.forgotten:
            behind = self._replay.forgotten - reached
            return self._lose(f"its last snapshot is {behind} frames older than the frames kept")
        missed = {answer.sequence: answer for answer in response.unacknowledged}
        while self._unanswered and (number := _sequence(self._unanswered[0].request)) <= reached:
            if number not in missed:
                return self._lose("the server no longer has the answer to a frame that it applied")
            self._deliver(missed[number])
        replayed = self._replay.after(reached)
        self._hidden_answers = len(replayed)
        for request in replayed + [each.request for each in self._unanswered]:
            self._send_frame(request)
        self._is_open = True
        if self._leaving:
            self._send(None)
        elif not (replayed or self._unanswered):
            self._broken = None

    def _send_frame(self, request: Request) -> None:
        message: pb.TrackRequest = request.payload
        if request.picture:
            message = pb.TrackRequest(frame=message.frame)  # A later stream needs other packets.
            fill_packets(message.frame.packets, self._sent.units_for(request.picture))
        self._send(message)

    def _deliver(self, answer: pb.FrameAnswer) -> None:
        frame = self._unanswered.popleft()
        self._answered, self._broken = _sequence(frame.request), None
        # A live session would rather skip ahead than catch up, but its changes must hold. With
        # detections every frame counts, or a replay could give an id to another object.
        message = frame.request.payload.frame
        self._is_exact |= message.HasField("detections")
        if answer.HasField("result") and (self._is_exact or message.edits):
            message.keep = self.live
            self._replay.add(frame.request, self._durable)
        outcome = _outcome(answer)
        frame.answer.set_result(self._restore(outcome) if isinstance(outcome, Result) else outcome)

    def _lose(self, cause: str) -> None:
        self.fail(SessionLostError(f"the session cannot be resumed without a gap: {cause}"))


def _sequence(request: Request) -> int:
    return int(request.payload.frame.sequence)


def _detached() -> SessionClosedError:
    return SessionClosedError("the session is detached")


def _outcome(answer: pb.FrameAnswer) -> Outcome:
    if answer.HasField("error"):
        error = error_from_frame(answer.error)
        return type(error)(f"frame {answer.frame_id}: {error}")
    if answer.HasField("dropped"):
        return FrameDroppedError(f"frame {answer.frame_id} was overtaken by a newer one")
    return to_result(answer)
