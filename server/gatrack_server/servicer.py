"""The RPCs of gatrack.v1.Tracker. Errors become gRPC statuses here and nowhere else."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from gatrack.errors import GatrackError, InternalError, InvalidInputError, ServerUnavailableError
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.status import status_of
from gatrack_server.engine import Engine
from gatrack_server.metrics import Metrics
from gatrack_server.sessions import Sessions
from gatrack_server.streams import Stream

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
_OPEN_TIMEOUT_S = 30


class TrackerServicer:
    def __init__(
        self, info: pb.GetInfoResponse, engine: Engine, sessions: Sessions, metrics: Metrics
    ) -> None:
        self._info = info
        self._engine = engine
        self._sessions = sessions
        self._metrics = metrics
        self._stopping: asyncio.Future[None] = asyncio.Future()

    def drain(self) -> None:
        """End every stream once its frame in progress is answered."""
        self._stopping.set_result(None)

    async def StartSession(
        self, request: pb.StartSessionRequest, context: Context
    ) -> pb.StartSessionResponse:
        with _reporting(context):
            session = await self._engine.start(request.frame, request.masks)
            return pb.StartSessionResponse(session_id=session.id, answer=session.last_answer)

    async def Track(self, _requests: object, context: Context) -> None:
        with _reporting(context):
            opening = await _read_opening(context)
            writer = self._sessions.attach(opening.session_id)
            stream = Stream(
                writer, partial(_read, context), context.write, self._engine, self._metrics
            )
            work = asyncio.create_task(stream.run(live=opening.mode == pb.STREAM_MODE_LIVE))
            try:
                # Waiting beside the work lets a stream end even if its client has stopped reading.
                endings: list[asyncio.Future[Any]] = [work, writer.revoked, self._stopping]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    return work.result()
                writer.check()
                async with stream.answering:
                    raise ServerUnavailableError("the server is stopping")
            finally:
                work.cancel()
                self._sessions.detach(writer)

    async def GetSession(
        self, request: pb.GetSessionRequest, context: Context
    ) -> pb.GetSessionResponse:
        with _reporting(context):
            return pb.GetSessionResponse(session=self._sessions.get(request.session_id).describe())

    async def EndSession(
        self, request: pb.EndSessionRequest, context: Context
    ) -> pb.EndSessionResponse:
        with _reporting(context):
            self._sessions.end(request.session_id)
            return pb.EndSessionResponse()

    async def GetInfo(self, _request: pb.GetInfoRequest, _context: Context) -> pb.GetInfoResponse:
        return self._info


@contextmanager
def _reporting(context: Context) -> Iterator[None]:
    """Ends the call with the status of whatever its block raises."""
    try:
        yield
    except GatrackError as error:
        _fail(context, error)
    except grpc.aio.BaseError:
        raise asyncio.CancelledError from None  # The client is gone, so there is nobody to tell.
    except Exception:
        # gRPC would send the exception's own text to the client.
        logger.exception("a call failed")
        _fail(context, InternalError("the server failed; its log has the details"))


def _fail(context: Context, error: GatrackError) -> None:
    # `abort`, or a traceback left in place, makes a cycle that keeps the request in memory.
    code, details, trailers = status_of(error.with_traceback(None))
    context.set_code(code)
    context.set_details(details)
    context.set_trailing_metadata(trailers)


async def _read(context: Context) -> pb.TrackRequest | None:
    try:
        request = await context.read()
    except DecodeError as error:
        raise InvalidInputError("a message of the stream is not a TrackRequest") from error
    return request if isinstance(request, pb.TrackRequest) else None


async def _read_opening(context: Context) -> pb.OpenStream:
    try:
        request = await asyncio.wait_for(_read(context), _OPEN_TIMEOUT_S)
    except TimeoutError:
        request = None
    if request is None or not request.HasField("open"):
        raise InvalidInputError(f"a stream must begin with `open`, within {_OPEN_TIMEOUT_S} s")
    if request.open.mode not in pb.StreamMode.values():
        raise InvalidInputError(f"stream mode {request.open.mode} is neither lossless nor live")
    return request.open
