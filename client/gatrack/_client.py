"""The blocking client."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Self, TypeVar

import grpc

from gatrack import _connection
from gatrack._connection import Connection
from gatrack._conversation import Conversation, unwrap
from gatrack._encoding import Encoder
from gatrack._feed import Feed, Wait, encode_or_error
from gatrack._frames import Frame, Image, Targets
from gatrack._results import (
    Result,
    ServerInfo,
    SessionInfo,
    to_result,
    to_server_info,
    to_session_info,
)
from gatrack.errors import GatrackError, ServerUnavailableError
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.status import error_from_call
from gatrack.v1.tracker_pb2_grpc import TrackerStub

T = TypeVar("T")


class Client:
    """A connection to a server. One client serves many threads and many sessions."""

    def __init__(
        self,
        address: str = _connection.DEFAULT_ADDRESS,
        *,
        timeout_s: float = _connection.DEFAULT_TIMEOUT_S,
        connect_timeout_s: float = _connection.DEFAULT_CONNECT_TIMEOUT_S,
        jpeg_quality: int | None = _connection.DEFAULT_JPEG_QUALITY,
    ) -> None:
        """Arrays and PIL images are sent as JPEG of `jpeg_quality`, or as raw pixels if None."""
        self._connection = Connection(address, timeout_s, connect_timeout_s, jpeg_quality)
        self._channel = grpc.insecure_channel(address, self._connection.options)
        self._stub = TrackerStub(self._channel)
        self._sessions: set[Session] = set()

    def info(self) -> ServerInfo:
        with self._connection.first_contact():
            timeout_s = self._connection.connect_timeout_s
            return to_server_info(self._stub.GetInfo(pb.GetInfoRequest(), timeout=timeout_s))

    def start_session(
        self,
        frame: Frame | Image,
        targets: Targets = (),
        *,
        live: bool = False,
        masks: bool = False,
    ) -> Session:
        """Mark targets in `frame`. A `live` session skips frames to stay current."""
        encoder = Encoder(self.info().limits, self._connection.jpeg_quality)
        request = encoder.start(frame, targets, masks)
        with self._connection.call():
            started = self._stub.StartSession(request, timeout=self._connection.timeout_s)
            session = Session(self, started, encoder, live)
        try:
            _wait(session._conversation.opened, self._connection)
        except BaseException:
            session.close()
            raise
        return session

    def get_session(self, session_id: str) -> SessionInfo:
        with self._connection.call():
            request = pb.GetSessionRequest(session_id=session_id)
            reply = self._stub.GetSession(request, timeout=self._connection.timeout_s)
        return to_session_info(reply.session)

    def end_session(self, session_id: str) -> None:
        with self._connection.first_contact():
            request = pb.EndSessionRequest(session_id=session_id)
            self._stub.EndSession(request, timeout=self._connection.connect_timeout_s)

    def close(self) -> None:
        """End this client's open sessions and disconnect."""
        for session in self._sessions.copy():
            session.close()
        self._connection.closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Session:
    """One video's targets. It comes from `Client.start_session`."""

    def __init__(
        self, client: Client, started: pb.StartSessionResponse, encoder: Encoder, live: bool
    ) -> None:
        self.id = started.session_id
        self.first_result = to_result(started.answer)
        self._client = client
        self._encoder = encoder
        self._feeders: weakref.WeakKeyDictionary[Feed, threading.Thread]
        self._feeders = weakref.WeakKeyDictionary()
        requests: SimpleQueue[pb.TrackRequest | None] = SimpleQueue()
        self._conversation = Conversation(self.id, live, requests.put)
        self._call = client._stub.Track(iter(requests.get, None))
        client._sessions.add(self)
        threading.Thread(target=self._receive, name="gatrack-answers", daemon=True).start()

    def update(self, frame: Frame | Image) -> Result:
        """Track one frame. After an `InvalidInputError` the session is as it was."""
        answer = self._conversation.submit(encode_or_error(self._encoder, frame))
        return unwrap(_wait(answer, self._client._connection))

    def track(self, frames: Iterable[Frame | Image]) -> Results:
        """Track many frames. Another thread reads `frames`, a few ahead of the results."""
        feed = Feed(self._conversation)
        ending = [feeder for earlier, feeder in self._feeders.items() if earlier.stopped]
        self._feeders[feed] = threading.Thread(
            target=self._feed, args=(iter(frames), feed, ending), name="gatrack-frames", daemon=True
        )
        self._feeders[feed].start()
        return Results(feed, self._client._connection)

    def close(self) -> None:
        """End the session. If the server cannot be told, it expires there."""
        if self._conversation.close():
            with suppress(GatrackError):
                self._client.end_session(self.id)
        self._call.cancel()
        self._client._sessions.discard(self)
        for feed, feeder in list(self._feeders.items()):
            feed.interrupt()
            # The caller may release its source next, so let a read in progress end.
            if feeder is not threading.current_thread():
                feeder.join(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> None:
        reason: GatrackError = ServerUnavailableError("the server ended the stream")
        try:
            for response in self._call:
                self._conversation.receive(response)
        except grpc.RpcError as error:
            reason = error_from_call(error, self._client._connection.address)
        finally:
            self._conversation.fail(reason)
            for reference in self._feeders.keyrefs():
                if feed := reference():
                    feed.interrupt()

    def _feed(
        self, frames: Iterator[Frame | Image], feed: Feed, ending: list[threading.Thread]
    ) -> None:
        try:
            for feeder in ending:
                feeder.join()  # It may be in the middle of a read from the same source.
            for frame in frames:
                feed.put(frame, encode_or_error(self._encoder, frame))
                while change := feed.wait_for_room():
                    change.result()
                if not feed.wanted:
                    return feed.interrupt()
        except BaseException as error:
            feed.finish(error)
        feed.finish()


class Results:
    """The results of `Session.track`, in order. After a bad frame's error, iterate on."""

    def __init__(self, feed: Feed, connection: Connection) -> None:
        self._feed = feed
        self._connection = connection
        weakref.finalize(self, feed.abandon)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        while isinstance(step := self._feed.poll(), Wait):
            if step.on_server:
                _wait(step.future, self._connection)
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


def _wait(future: Future[T], connection: Connection) -> T:
    try:
        return future.result(connection.timeout_s)
    except TimeoutError:
        raise connection.timed_out() from None
