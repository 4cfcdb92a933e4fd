"""The RPCs of gatrack.v1.Tracker. Errors become gRPC statuses here and nowhere else."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from gatrack import ServerInfo
from gatrack.errors import GatrackError, InternalError, InvalidInputError, ServerUnavailableError
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.status import ERROR_NAMES, SESSION_KEY, code_of, status_of
from gatrack_model.backends.backend import MEGABYTE
from gatrack_server.engine.engine import Engine
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.keeper import Keeper
from gatrack_server.sessions.sessions import Opening, Sessions, Snapshot
from gatrack_server.sessions.shares import Shares, Tally
from gatrack_server.transport import messages
from gatrack_server.transport.access import Access
from gatrack_server.transport.intake import FIRST_MESSAGE_TIMEOUT_S, Context, Inbox, Intake, Request
from gatrack_server.transport.standard import serialized
from gatrack_server.transport.streams import Stream

logger = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Tracker"].full_name
MAX_ID_LENGTH = 128
MIN_KEY_LENGTH = 16
# Nothing tells a first frame's size before it is read. This holds 4K in raw pixels.
_START_BYTES = 32 * MEGABYTE

Method = Callable[[Inbox, str], Awaitable[Message | None]]
"""It is given the call and its owner."""


class TrackerServicer:
    def __init__(
        self,
        info: ServerInfo,
        settings: Settings,
        engine: Engine,
        sessions: Sessions,
        keeper: Keeper,
        access: Access,
        intake: Intake,
        metrics: Metrics,
    ) -> None:
        self._info = messages.from_info(info)
        self._settings = settings
        self._engine = engine
        self._sessions = sessions
        self._keeper = keeper
        self._access = access
        self._metrics = metrics
        self._intake = intake
        self._calls = Shares("calls at once", settings.max_calls, Tally.private(access.owners))
        self._stopping: asyncio.Future[None] = asyncio.Future()

    def handler(self) -> grpc.GenericRpcHandler:
        """Every method reads its own requests, so that a call can be refused before its upload."""
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods: dict[str, tuple[Any, Method]] = {
            "StartSession": (unary, self._start_session),
            "Track": (stream, self._track),
            "GetSession": (unary, self._get_session),
            "EndSession": (unary, self._end_session),
            "GetInfo": (unary, self._get_info),
        }
        handlers = {
            name: kind(partial(self._serve, method), None, serialized)
            for name, (kind, method) in methods.items()
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    def drain(self) -> None:
        """Hand every stream over once its frame in progress is answered."""
        self._stopping.set_result(None)

    async def _serve(self, method: Method, _requests: object, context: Context) -> Message | None:
        try:
            owner = self._access.owner(context.invocation_metadata())
            with self._calls.holding(owner), Inbox(self._intake, context, owner) as inbox:
                return await method(inbox, owner)
        except GatrackError as error:
            self._fail(context, error)
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None  # The client is gone: there is nobody to tell.
        except Exception as error:
            # gRPC would send the exception's own text to the client.
            logger.exception("a call failed", extra={"event": "call_failed"})
            error.with_traceback(None)  # It may be in a cycle with the frames of a failed batch.
            self._fail(context, InternalError("the server failed; its log has the details"))
        return None

    def _fail(self, context: Context, error: GatrackError) -> None:
        # `abort`, or a traceback left in place, makes a cycle that keeps the request in memory.
        code, details, trailers = status_of(error.with_traceback(None))
        self._metrics.calls_failed[ERROR_NAMES[code_of(error)]].inc()
        context.set_code(code)
        context.set_details(details)
        context.set_trailing_metadata(trailers)

    async def _start_session(self, inbox: Inbox, owner: str) -> pb.StartSessionResponse:
        self._keeper.check()
        self._engine.check_load()
        with self._sessions.admit(owner):
            received = await inbox.frame(
                pb.StartSessionRequest, _START_BYTES, FIRST_MESSAGE_TIMEOUT_S
            )
            if received is None:
                raise _no_request(pb.StartSessionRequest)
            request, claim = received
            claim.working = True
            if request.request_key:
                _check_length("request_key", request.request_key, MIN_KEY_LENGTH)
            began, first = time.perf_counter(), None
            try:
                first = await self._first_snapshot(request, owner)
            finally:
                self._metrics.count_frame(first is not None, began)
            session_id = await asyncio.to_thread(_session_id, request, owner)
            await self._keeper.create(session_id, owner, first)
        inbox.remember(session_id)
        _log("started", session_id)
        answer = messages.from_answer(first.record.last_answer)
        return pb.StartSessionResponse(session_id=session_id, answer=answer)

    async def _first_snapshot(self, request: pb.StartSessionRequest, owner: str) -> Snapshot:
        lifetimes, decoded = messages.to_lifetimes(request), None
        async with AsyncExitStack() as stack:
            if request.frame.HasField("packets"):
                units = messages.to_units(request.frame.packets)
                decoded = await stack.enter_async_context(self._engine.first_picture(units, owner))
            frame = messages.to_first_frame(request, self._settings, decoded)
            return await self._engine.start(frame, request.masks, lifetimes, owner)

    async def _track(self, inbox: Inbox, owner: str) -> None:
        if plain := _plain_opening(inbox.context):
            opening = plain
        else:
            opening = _opening(await _read_first(inbox, pb.TrackRequest))
        if opening.live and not opening.resume:
            found = await self._keeper.describe(opening.session_id, owner)
            if found.frames_applied == 1 and not found.attached:
                await self._engine.admit_live(len(found.target_ids))
        writer = await self._keeper.attach(opening, owner)
        self._metrics.streams_opened["resumed" if opening.resume else "new"].inc()
        _log("resumed" if opening.resume else "opened", opening.session_id)
        inbox.recall(opening.session_id)
        stream = Stream(writer, inbox, self._engine, self._keeper, self._settings, self._metrics)
        try:
            # gRPC could never send the status if the work were cancelled while sending the headers.
            await inbox.context.send_initial_metadata(())
            writer.check()
            writer.task = work = asyncio.create_task(stream.run(greet=not plain))
            # Waiting beside the work lets a stream end even if its client has stopped reading.
            endings: list[asyncio.Future[Any]] = [work, writer.revoked, self._stopping]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            writer.check()
            if work.done():
                work.result()
                return await self._keeper.hand_over(writer)
            async with stream.answering:
                await self._keeper.hand_over(writer)
                raise ServerUnavailableError("the server is stopping")
        finally:
            if writer.task:
                writer.task.cancel()
            self._keeper.release(writer)

    async def _get_session(self, inbox: Inbox, owner: str) -> pb.GetSessionResponse:
        session_id = (await _read_first(inbox, pb.GetSessionRequest)).session_id
        _check_length("session_id", session_id)
        summary = await self._keeper.describe(session_id, owner)
        return pb.GetSessionResponse(session=messages.from_summary(summary))

    async def _end_session(self, inbox: Inbox, owner: str) -> pb.EndSessionResponse:
        request = await _read_first(inbox, pb.EndSessionRequest)
        _check_length("session_id", request.session_id)
        _check_length("claim", request.claim)
        await self._keeper.end(request.session_id, owner, request.claim)
        _log("ended", request.session_id)
        return pb.EndSessionResponse()

    async def _get_info(self, inbox: Inbox, _owner: str) -> pb.GetInfoResponse:
        if (await _read_first(inbox, pb.GetInfoRequest)).starting:
            self._engine.check_load()
        return self._info


def _session_id(request: pb.StartSessionRequest, owner: str) -> str:
    """With a key, every replica gives the same request the same id."""
    if not request.request_key:
        return secrets.token_hex(16)
    seed = owner.encode() + request.SerializeToString(deterministic=True)
    return hashlib.sha256(seed).hexdigest()[:32]


def _log(event: str, session_id: str) -> None:
    # The whole id would give control of the session.
    short = session_id[:8]
    logger.debug("session %s %s", short, event, extra={"event": event, "session": short})


def _check_length(name: str, text: str, least: int = 0) -> None:
    if not least <= len(text) <= MAX_ID_LENGTH:
        raise InvalidInputError(
            f"{name} has {len(text):,} characters; it takes {least} to {MAX_ID_LENGTH}"
        )


async def _read_first(inbox: Inbox, kind: type[Request]) -> Request:
    if (request := await inbox.small(kind, FIRST_MESSAGE_TIMEOUT_S)) is None:
        raise _no_request(kind)
    return request


def _no_request(kind: type[Message]) -> InvalidInputError:
    needed = "`open`" if kind is pb.TrackRequest else f"a {kind.__name__}"
    return InvalidInputError(
        f"the call must begin with {needed}, within {FIRST_MESSAGE_TIMEOUT_S} s"
    )


def _plain_opening(context: Context) -> Opening | None:
    """A call whose metadata names its session sends only frames, and reads only answers."""
    named = [str(value) for key, value in context.invocation_metadata() or () if key == SESSION_KEY]
    if len(named) > 1:
        raise InvalidInputError(f"the metadata key {SESSION_KEY} is given {len(named)} times")
    for session_id in named:
        _check_length(SESSION_KEY, session_id)
    return Opening(named[0]) if named else None


def _opening(request: pb.TrackRequest) -> Opening:
    if not request.HasField("open"):
        raise InvalidInputError(
            f"a stream must begin with `open`, or name its session in the metadata {SESSION_KEY}"
        )
    given = request.open
    if given.mode not in pb.StreamMode.values():
        raise InvalidInputError(f"stream mode {given.mode} is neither lossless nor live")
    _check_length("session_id", given.session_id)
    _check_length("claim", given.claim, least=given.resume)
    live = given.mode == pb.STREAM_MODE_LIVE
    return Opening(given.session_id, live, given.claim, given.attempt, given.resume)
