"""One Track stream: every frame that is read gets exactly one answer, in order."""

import asyncio
import logging
import time
from collections import deque

from gatrack.errors import (
    GatrackError,
    InternalError,
    InvalidInputError,
    ServerUnavailableError,
    SessionError,
)
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.decoding.planes import Planes
from gatrack_server.engine.engine import Engine
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.keeper import Keeper
from gatrack_server.sessions.sessions import Answer, Writer
from gatrack_server.transport import messages
from gatrack_server.transport.intake import Inbox, Received

logger = logging.getLogger(__name__)

# Past either of these a live stream is no longer read, and flow control holds its sender back.
MAX_WAITING_FRAMES = 3
MAX_WAITING_ANSWERS = 4096


class LiveBacklog:
    """Frames read but not yet answered. A new frame turns the plain pictures into drops."""

    def __init__(self) -> None:
        self._entries: deque[Received[pb.Frame] | Answer] = deque()
        self._frames = 0
        self._closed = False
        self._changed = asyncio.Condition()

    async def put(self, frame: Received[pb.Frame]) -> None:
        async with self._changed:
            # Each put drops the frame before it, so only the last can be droppable.
            last = self._entries[-1] if self._entries else None
            if isinstance(last, Received) and _is_needless(last.message):
                self._entries[-1] = messages.unapplied(last.message, None)
                last.claim.release()
                self._frames -= 1
            del last  # A dropped frame must not stay in memory through the wait.
            self._entries.append(frame)
            self._frames += 1
            self._changed.notify_all()
            await self._changed.wait_for(self._has_room)

    async def close(self) -> None:
        async with self._changed:
            self._closed = True
            self._changed.notify_all()

    async def get(self) -> Received[pb.Frame] | Answer | None:
        """The oldest entry, or None once all are taken and no more will come."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._entries or self._closed)
            entry = self._entries.popleft() if self._entries else None
            self._frames -= isinstance(entry, Received)
            self._changed.notify_all()
            return entry

    @property
    def has_newer(self) -> bool:
        return self._frames > 0

    def _has_room(self) -> bool:
        return self._frames < MAX_WAITING_FRAMES and len(self._entries) < MAX_WAITING_ANSWERS


def _is_needless(frame: pb.Frame) -> bool:
    """Once it is overtaken. Packets must still be decoded, for the pictures that build on them."""
    return messages.is_droppable(frame) and not frame.HasField("packets")


class Stream:
    def __init__(
        self,
        writer: Writer,
        inbox: Inbox,
        engine: Engine,
        keeper: Keeper,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        """`writer` is the call's right to change its session."""
        self.answering = asyncio.Lock()
        """Held from the start of a frame's tracking until its answer is written."""
        self._writer = writer
        self._inbox = inbox
        self._backlog = LiveBacklog()
        self._reading: asyncio.Task[Received[pb.Frame] | None] | None = None
        self._decoding: asyncio.Task[Planes] | None = None
        self._write = inbox.context.write
        self._engine = engine
        self._keeper = keeper
        self._settings = settings
        self._metrics = metrics

    async def run(self, greet: bool) -> None:
        """With `greet`, it begins by saying where the session stands."""
        session = self._writer.session
        if greet:
            await self._write(
                pb.TrackResponse(
                    opened=messages.from_summary(session.summary()),
                    durable_sequence=self._keeper.durable_sequence(self._writer),
                    unacknowledged=map(messages.from_answer, session.record.unacknowledged),
                    stored=self._keeper.stores,
                )
            )
        if not session.live:
            return await self._run_lossless()
        backlog = self._backlog
        reader = asyncio.create_task(self._read_into(backlog))
        try:
            while await self._answer(await backlog.get()):
                pass
            await reader
        finally:
            reader.cancel()

    async def _run_lossless(self) -> None:
        """It is read at most one frame ahead of the answers, so flow control slows its sender."""
        try:
            while await self._answer(await self._next_lossless()):
                pass
        finally:
            for task in filter(None, (self._reading, self._decoding)):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Nobody is left to be told.

    async def _next_lossless(self) -> Received[pb.Frame] | None:
        reading, self._reading = self._reading, None
        return await (reading or self._next_frame())

    async def _read_ahead(self) -> Received[pb.Frame] | None:
        """The next packets are decoded while this picture is tracked, which takes as long."""
        frame = await self._next_frame()
        if frame and frame.message.HasField("packets"):
            self._decoding = asyncio.create_task(self._decode(frame.message))
        return frame

    async def _decode(self, message: pb.Frame) -> Planes:
        return await self._engine.decode_packets(self._writer, messages.to_units(message.packets))

    async def _read_into(self, backlog: LiveBacklog) -> None:
        try:
            while (frame := await self._next_frame()) is not None:
                await backlog.put(frame)
                del frame
        finally:
            await backlog.close()

    async def _next_frame(self) -> Received[pb.Frame] | None:
        size = self._writer.session.record.size
        received = await self._inbox.frame(pb.TrackRequest, 3 * size.width * size.height)
        if received and not received.message.HasField("frame"):
            raise InvalidInputError("every message of a stream but its opening must be a frame")
        return received and Received(received.message.frame, received.claim)

    async def _answer(self, entry: Received[pb.Frame] | Answer | None) -> bool:
        """Whether there was anything to answer."""
        if entry is None:
            return False
        async with self.answering:
            acknowledged = size = 0
            if isinstance(entry, Received):
                frame, claim = entry
                claim.working = True
                answer, acknowledged = await self._track(frame), frame.acknowledged
                size = frame.ByteSize() if frame.sequence and self._keeper.stores else 0
                del frame, entry  # The write may wait for as long as the caller does not read.
                claim.release()
            else:
                answer = entry
                self._metrics.frames["dropped"].inc()
            self._writer.check()
            # A commit has recorded a result. Drops and errors must be told again as well.
            session = self._writer.session
            session.record = session.record.answered(answer, acknowledged)
            response = pb.TrackResponse()
            response.durable_sequence = self._keeper.durable_sequence(self._writer, size)
            messages.fill_answer(response.answer, answer)
            await self._write(response)
        return True

    async def _track(self, message: pb.Frame) -> Answer:
        began = time.perf_counter()
        try:
            decoded = None
            if message.HasField("packets"):
                decoding, self._decoding = self._decoding, None
                decoded = await (decoding or self._decode(message))
                del decoding
                if not self._writer.session.live:
                    self._reading = asyncio.create_task(self._read_ahead())
                if self._backlog.has_newer and messages.is_droppable(message):
                    self._metrics.frames["dropped"].inc()
                    return messages.unapplied(message, None)
            frame = messages.to_frame(message, self._settings, decoded)
            answer = await self._engine.advance(self._writer, frame)
        except (SessionError, ServerUnavailableError):
            raise
        except GatrackError as error:
            answer = messages.unapplied(message, error.with_traceback(None))
        except Exception as error:
            logger.exception("a frame failed", extra={"event": "frame_failed"})
            error.with_traceback(None)  # It may be in a cycle with the frames of a failed batch.
            failure = InternalError("the server failed on this frame; its log has the details")
            answer = messages.unapplied(message, failure)
        self._metrics.count_frame(not isinstance(answer.outcome, GatrackError), began)
        return answer
