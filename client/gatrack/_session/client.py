"""The blocking client."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import grpc

from gatrack._frames import (
    DEFAULT_FORGET_AFTER_FRAMES,
    DEFAULT_MIN_START_SCORE,
    Frame,
    Image,
    Lifetimes,
    Targets,
)
from gatrack._results import Result, ServerInfo, SessionInfo
from gatrack._session import connection as _connection
from gatrack._session.connection import Connection, Tls
from gatrack._session.encoding import Encoder
from gatrack._session.feed import Request, or_error, unwrap
from gatrack._session.reading import ReadingSession
from gatrack._session.reordering import Ordered
from gatrack.errors import GatrackError, InternalError, ServerUnavailableError
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.results import to_result, to_server_info, to_session_info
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
        token: str | None = None,
        tls: Tls | bool | None = None,
        resume_s: float = _connection.DEFAULT_RESUME_S,
        replay_mb: float = _connection.DEFAULT_REPLAY_MB,
        max_side: int | None = None,
    ) -> None:
        """Arrays and PIL images are sent as JPEG of `jpeg_quality`, or as raw pixels if None."""
        self._connection = Connection(
            address,
            timeout_s,
            connect_timeout_s,
            jpeg_quality,
            token,
            tls,
            resume_s,
            replay_mb,
            max_side,
        )
        credentials, options = self._connection.credentials, self._connection.options
        self._channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        self._stub = TrackerStub(self._channel)
        self._sessions: set[Session] = set()

    def info(self) -> ServerInfo:
        return self._info(starting=False)

    def start_session(
        self,
        frame: Frame | Image,
        targets: Targets = (),
        *,
        live: bool = False,
        masks: bool = False,
        forget_after_frames: int = DEFAULT_FORGET_AFTER_FRAMES,
        min_start_score: float = DEFAULT_MIN_START_SCORE,
    ) -> Session:
        """Mark targets in `frame`. A `live` session skips frames to stay current."""
        lifetimes = Lifetimes(forget_after_frames, min_start_score)
        encoder = self._connection.encoder(self._info(starting=True))
        started = self._call(
            self._stub.StartSession, encoder.start(frame, targets, masks, lifetimes)
        )
        return Session(self, started.session_id, encoder, live)._opened(is_new=True)

    def attach(self, session_id: str, *, live: bool = False) -> Session:
        """Take a session over. Its `first_result` is that of the last frame that it applied."""
        encoder = self._connection.encoder(self.info())
        return Session(self, session_id, encoder, live)._opened(is_new=False)

    def get_session(self, session_id: str) -> SessionInfo:
        request = pb.GetSessionRequest(session_id=session_id)
        return to_session_info(self._call(self._stub.GetSession, request).session)

    def end_session(self, session_id: str) -> None:
        self._call(self._stub.EndSession, pb.EndSessionRequest(session_id=session_id), light=True)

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

    def _info(self, starting: bool) -> ServerInfo:
        request = pb.GetInfoRequest(starting=starting)
        return to_server_info(self._call(self._stub.GetInfo, request, light=True))

    def _call(self, method: Any, request: object, light: bool = False) -> Any:
        began = time.monotonic()
        while True:
            try:
                with self._connection.call(light) as timeout_s:
                    return method(request, timeout=timeout_s, metadata=self._connection.metadata)
            except ServerUnavailableError as error:
                time.sleep(self._connection.pause_or_raise(error, began))


class Session(ReadingSession):
    """One video's targets. It comes from `Client.start_session` or `Client.attach`."""

    def __init__(self, client: Client, session_id: str, encoder: Encoder, live: bool) -> None:
        self._client = client
        self._encoder = encoder
        self._conversation = client._connection.conversation(session_id, live, encoder)
        super().__init__(
            session_id, self._conversation, encoder.reorderer, partial(_wait, client._connection)
        )
        self._connect()
        client._sessions.add(self)
        threading.Thread(target=self._receive, name="gatrack-answers", daemon=True).start()

    def update(self, frame: Frame | Image) -> Result:
        """Track one frame. After an `InvalidInputError` the session is as it was."""
        return unwrap(self._waiter(self._conversation.submit(or_error(self._request, frame))))

    def detach(self) -> None:
        """Leave the session on the server, with all frames so far, for `Client.attach`."""
        self._conversation.leave()
        try:
            if error := self._waiter(self._conversation.ended):
                unwrap(error)
        finally:
            self.close()

    def _request(self, frame: Ordered) -> Request:
        return self._encoder.track(frame)

    def _end(self) -> None:
        if ending := self._conversation.close():
            with suppress(GatrackError):
                self._client._call(self._client._stub.EndSession, ending, light=True)
        self._call.cancel()
        self._client._sessions.discard(self)

    def _opened(self, is_new: bool) -> Self:
        try:
            info = self._waiter(self._conversation.opened)
        except BaseException:
            if not is_new:
                self._conversation.leave()
            self.close()
            raise
        self.first_result = self._encoder.restore(to_result(info.last_answer))
        self._encoder.follow(info)
        return self

    def _connect(self) -> None:
        requests: SimpleQueue[pb.TrackRequest | None] = SimpleQueue()
        self._conversation.connect(requests.put)
        metadata = self._client._connection.metadata
        self._call = self._client._stub.Track(iter(requests.get, None), metadata=metadata)

    def _listen(self) -> GatrackError | None:
        """Until the stream ends. Gives its error."""
        try:
            for response in self._call:
                self._conversation.receive(response)
        except grpc.RpcError as error:
            return error_from_call(error, self._client._connection.address)
        return None

    def _receive(self) -> None:
        try:
            while (pause_s := self._conversation.interrupted(self._listen())) is not None:
                time.sleep(pause_s)
                with suppress(ValueError):  # The client was closed meanwhile.
                    self._connect()
        finally:
            self._conversation.fail(InternalError("the SDK failed to read the server's answer"))
            for reference in self._feeders.keyrefs():
                if feed := reference():
                    feed.interrupt()


def _wait(connection: Connection, future: Future[T]) -> T:
    try:
        return future.result(connection.timeout_s)
    except TimeoutError:
        raise connection.timed_out() from None
