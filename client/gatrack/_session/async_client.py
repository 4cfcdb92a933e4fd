"""The asyncio client. It mirrors `client`, whose docstrings apply here too."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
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
from gatrack._packets import Packet
from gatrack._results import Result, ServerInfo, SessionInfo
from gatrack._session import connection as _connection
from gatrack._session.connection import Connection, Tls
from gatrack._session.encoding import Encoder
from gatrack._session.feed import Feed, Request, Wait, or_error, unwrap
from gatrack._session.reordering import Ordered, Picture
from gatrack.errors import GatrackError, InternalError, ServerUnavailableError
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.results import to_result, to_server_info, to_session_info
from gatrack.v1.status import error_from_call
from gatrack.v1.tracker_pb2_grpc import TrackerStub

T = TypeVar("T")


class AsyncClient:
    """A connection to a server, for one event loop. It serves many tasks and many sessions."""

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
        self._credentials = self._connection.credentials
        self._sessions: set[AsyncSession] = set()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        # A channel binds to the loop that makes it, and there may be none yet in `__init__`.
        address, options = self._connection.address, self._connection.options
        if self._credentials:
            return grpc.aio.secure_channel(address, self._credentials, options)
        return grpc.aio.insecure_channel(address, options)

    @cached_property
    def _stub(self) -> Any:
        return TrackerStub(self._channel)

    async def info(self) -> ServerInfo:
        return await self._info(starting=False)

    async def start_session(
        self,
        frame: Frame | Image,
        targets: Targets = (),
        *,
        live: bool = False,
        masks: bool = False,
        forget_after_frames: int = DEFAULT_FORGET_AFTER_FRAMES,
        min_start_score: float = DEFAULT_MIN_START_SCORE,
    ) -> AsyncSession:
        """Mark targets in `frame`. A `live` session skips frames to stay current."""
        lifetimes = Lifetimes(forget_after_frames, min_start_score)
        encoder = self._connection.encoder(await self._info(starting=True))
        request = await asyncio.to_thread(encoder.start, frame, targets, masks, lifetimes)
        started = await self._call("StartSession", request)
        return await AsyncSession(self, started.session_id, encoder, live)._opened(is_new=True)

    async def attach(self, session_id: str, *, live: bool = False) -> AsyncSession:
        """Take a session over. Its `first_result` is that of the last frame that it applied."""
        encoder = self._connection.encoder(await self.info())
        return await AsyncSession(self, session_id, encoder, live)._opened(is_new=False)

    async def get_session(self, session_id: str) -> SessionInfo:
        reply = await self._call("GetSession", pb.GetSessionRequest(session_id=session_id))
        return to_session_info(reply.session)

    async def end_session(self, session_id: str) -> None:
        await self._call("EndSession", pb.EndSessionRequest(session_id=session_id), light=True)

    async def close(self) -> None:
        """End this client's open sessions and disconnect."""
        await asyncio.gather(*(session.close() for session in self._sessions.copy()))
        self._connection.closed = True
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _info(self, starting: bool) -> ServerInfo:
        request = pb.GetInfoRequest(starting=starting)
        return to_server_info(await self._call("GetInfo", request, light=True))

    async def _call(self, name: str, request: object, light: bool = False) -> Any:
        began, metadata = time.monotonic(), self._connection.metadata
        while True:
            try:
                with self._connection.call(light) as timeout_s:
                    return await getattr(self._stub, name)(
                        request, timeout=timeout_s, metadata=metadata
                    )
            except ServerUnavailableError as error:
                await asyncio.sleep(self._connection.pause_or_raise(error, began))


class AsyncSession:
    """One video's targets. It comes from `AsyncClient.start_session` or `AsyncClient.attach`."""

    first_result: Result

    def __init__(self, client: AsyncClient, session_id: str, encoder: Encoder, live: bool) -> None:
        self.id = session_id
        self._client = client
        self._encoder = encoder
        self._in_order = asyncio.Lock()
        self._feeders: dict[Feed, asyncio.Task[None]] = {}
        self._conversation = client._connection.conversation(session_id, live, encoder)
        self._connect()
        client._sessions.add(self)
        self._receiver = asyncio.create_task(self._receive())

    async def update(self, frame: Frame | Image) -> Result:
        """Track one frame. After an `InvalidInputError` the session is as it was."""
        answer = self._conversation.submit(await self._encode(frame))
        return unwrap(await _wait(answer, self._client._connection))

    def track(self, frames: Iterable[Frame | Image] | AsyncIterable[Frame | Image]) -> AsyncResults:
        """Track many frames. Another task reads `frames`, a few ahead of the results."""
        source = frames if isinstance(frames, AsyncIterable) else _off_loop(iter(frames))
        feed = Feed(self._conversation)
        ending = [feeder for earlier, feeder in self._feeders.items() if earlier.stopped]
        self._feeders[feed] = asyncio.create_task(self._feed(source, feed, ending))
        self._feeders[feed].add_done_callback(lambda _: self._feeders.pop(feed))
        return AsyncResults(feed, self._client._connection)

    async def detach(self) -> None:
        """Leave the session on the server, with all frames so far, for `attach`."""
        self._conversation.leave()
        try:
            if error := await _wait(self._conversation.ended, self._client._connection):
                unwrap(error)
        finally:
            await self.close()

    async def close(self) -> None:
        """End the session. If the server cannot be told, it expires there."""
        ending = self._conversation.close()
        self._call.cancel()
        self._receiver.cancel()
        self._client._sessions.discard(self)
        for feed, feeder in self._feeders.items():
            feed.interrupt()
            feeder.cancel()
        if ending:
            with suppress(GatrackError):
                await self._client._call("EndSession", ending, light=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _encode(self, frame: Ordered) -> Request | GatrackError:
        given = frame.given if isinstance(frame, Picture) else frame
        whole = given if isinstance(given, Frame) else Frame(given)
        is_bare = whole.edits == () and whole.detections is None and not self._encoder.shrinker
        async with self._in_order:
            # Passing bytes on is less work than waking a thread.
            if is_bare and isinstance(whole.image, bytes | Packet):
                return or_error(self._encoder.track, frame)
            return await asyncio.to_thread(or_error, self._encoder.track, frame)

    async def _opened(self, is_new: bool) -> Self:
        try:
            info = await _wait(self._conversation.opened, self._client._connection)
        except BaseException:
            if not is_new:
                self._conversation.leave()
            await self.close()
            raise
        self.first_result = self._encoder.restore(to_result(info.last_answer))
        self._encoder.follow(info)
        return self

    def _connect(self) -> None:
        requests: asyncio.Queue[pb.TrackRequest | None] = asyncio.Queue()
        self._conversation.connect(requests.put_nowait)
        metadata = self._client._connection.metadata
        self._call = self._client._stub.Track(_until_none(requests), metadata=metadata)

    async def _listen(self) -> GatrackError | None:
        try:
            async for response in self._call:
                self._conversation.receive(response)
        except grpc.RpcError as error:
            return error_from_call(error, self._client._connection.address)
        except asyncio.CancelledError:
            # grpc.aio raises this for a call that the other end has cancelled, too.
            if self._receiver.cancelling():
                raise
            return ServerUnavailableError("the stream to the server was cancelled")
        return None

    async def _receive(self) -> None:
        try:
            while (pause_s := self._conversation.interrupted(await self._listen())) is not None:
                await asyncio.sleep(pause_s)
                self._connect()
        finally:
            self._conversation.fail(InternalError("the SDK failed to read the server's answer"))
            for feed in self._feeders:
                feed.interrupt()

    async def _feed(
        self, frames: AsyncIterable[Frame | Image], feed: Feed, ending: list[asyncio.Task[None]]
    ) -> None:
        async def put(frames: list[Ordered]) -> None:
            for frame in frames:
                feed.put(frame, await self._encode(frame))

        try:
            await asyncio.gather(*ending)  # They may be in the middle of a read from this source.
            try:
                async for frame in frames:
                    await put(self._encoder.reorderer.push(frame))
                    while change := feed.wait_for_room():
                        await asyncio.wrap_future(change)
                    if not feed.wants_another(self._encoder.reorderer.has_hole):
                        break
                else:
                    return
            finally:
                await put(self._encoder.reorderer.flush())
            feed.interrupt()
        except Exception as error:
            feed.finish(error)
        finally:
            feed.finish()


class AsyncResults:
    """The results of `AsyncSession.track`, in order. After a bad frame's error, iterate on."""

    def __init__(self, feed: Feed, connection: Connection) -> None:
        self._feed = feed
        self._connection = connection
        weakref.finalize(self, feed.abandon)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        while isinstance(step := self._feed.poll(), Wait):
            if step.on_server:
                await _wait(step.future, self._connection)
            else:
                await asyncio.wrap_future(step.future)
        if step is None:
            raise StopAsyncIteration
        return step

    @property
    def frame(self) -> Frame | Image | None:
        """What the source gave for the latest result or error."""
        return self._feed.answered

    def stop(self) -> None:
        """Read no more frames. The results of those already read still follow."""
        self._feed.stop()


async def _wait(future: Future[T], connection: Connection) -> T:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), connection.timeout_s)
    except TimeoutError:
        raise connection.timed_out() from None


async def _until_none(queue: asyncio.Queue[T | None]) -> AsyncIterator[T]:
    while (item := await queue.get()) is not None:
        yield item


async def _off_loop(items: Iterator[T]) -> AsyncIterator[T]:
    """A plain iterator may block, as a camera's does, so it must not hold a shared thread."""
    end: Any = object()
    loop, reader = asyncio.get_running_loop(), ThreadPoolExecutor(1, "gatrack-frames")
    try:
        while (item := await loop.run_in_executor(reader, next, items, end)) is not end:
            yield item
    finally:
        reader.shutdown(wait=False)
