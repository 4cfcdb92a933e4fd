"""One Track stream: every frame that is read gets exactly one answer, in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from gatrack.errors import (
    GatrackError,
    InternalError,
    InvalidInputError,
    ServerUnavailableError,
    SessionError,
)
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.status import code_of
from gatrack_server.engine.engine import Engine, answer_to
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.sessions.keeper import Keeper
from gatrack_server.sessions.sessions import Writer

logger = logging.getLogger(__name__)

# Past either of these a live stream is no longer read, and flow control holds its sender back.
MAX_WAITING_FRAMES = 3
MAX_WAITING_ANSWERS = 4096

Read = Callable[[], Awaitable[pb.TrackRequest | None]]
Write = Callable[[pb.TrackResponse], Awaitable[None]]


class LiveBacklog:
    """Frames read but not yet answered. A new frame turns those without edits into drops."""

    def __init__(self) -> None:
        self._entries: deque[pb.Frame | pb.FrameAnswer] = deque()
        self._frames = 0
        self._closed = False
        self._changed = asyncio.Condition()

    async def put(self, frame: pb.Frame) -> None:
        async with self._changed:
            # Each put drops the frame before it, so only the last can be droppable.
            last = self._entries[-1] if self._entries else None
            if isinstance(last, pb.Frame) and not last.edits:
                self._entries[-1] = drop = answer_to(last)
                drop.dropped.SetInParent()
                self._frames -= 1
            self._entries.append(frame)
            self._frames += 1
            self._changed.notify_all()
            await self._changed.wait_for(self._has_room)

    async def close(self) -> None:
        async with self._changed:
            self._closed = True
            self._changed.notify_all()

    async def get(self) -> pb.Frame | pb.FrameAnswer | None:
        """The oldest entry, or None once all are taken and no more will come."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._entries or self._closed)
            entry = self._entries.popleft() if self._entries else None
            self._frames -= isinstance(entry, pb.Frame)
            self._changed.notify_all()
            return entry

    def _has_room(self) -> bool:
        return self._frames < MAX_WAITING_FRAMES and len(self._entries) < MAX_WAITING_ANSWERS


class Stream:
    def __init__(
        self,
        writer: Writer,
        read: Read,
        write: Write,
        engine: Engine,
        keeper: Keeper,
        metrics: Metrics,
    ) -> None:
        self.answering = asyncio.Lock()
        """Held from the start of a frame's tracking until its answer is written."""
        self._writer = writer
        self._read = read
        self._write = write
        self._engine = engine
        self._keeper = keeper
        self._metrics = metrics

    async def run(self) -> None:
        session = self._writer.session
        await self._write(
            pb.TrackResponse(
                opened=session.describe(),
                durable_sequence=self._keeper.durable_sequence(self._writer),
                unacknowledged=session.record.unacknowledged,
                stored=self._keeper.stores,
            )
        )
        if not session.live:
            while await self._answer(await self._next_frame()):
                pass
            return
        backlog = LiveBacklog()
        reader = asyncio.create_task(self._read_into(backlog))
        try:
            while await self._answer(await backlog.get()):
                pass
            await reader
        finally:
            reader.cancel()

    async def _read_into(self, backlog: LiveBacklog) -> None:
        try:
            while (frame := await self._next_frame()) is not None:
                await backlog.put(frame)
        finally:
            await backlog.close()

    async def _next_frame(self) -> pb.Frame | None:
        request = await self._read()
        if request is not None and not request.HasField("frame"):
            raise InvalidInputError("every message of a stream after the first must be a frame")
        return None if request is None else request.frame

    async def _answer(self, entry: pb.Frame | pb.FrameAnswer | None) -> bool:
        """Whether there was anything to answer."""
        if entry is None:
            return False
        async with self.answering:
            if isinstance(entry, pb.Frame):
                frame, answer = entry, await self._track(entry)
            else:
                frame, answer = None, entry
                self._metrics.frames["dropped"].inc()
            self._writer.check()
            # A commit has recorded a result. Drops and errors must be told again as well.
            session = self._writer.session
            session.record = session.record.answered(answer, frame.acknowledged if frame else 0)
            durable = self._keeper.durable_sequence(self._writer, frame)
            await self._write(pb.TrackResponse(answer=answer, durable_sequence=durable))
        return True

    async def _track(self, frame: pb.Frame) -> pb.FrameAnswer:
        try:
            return await self._engine.advance(self._writer, frame)
        except (SessionError, ServerUnavailableError):
            raise
        except GatrackError as error:
            # No variable may outlive this block: with the traceback it would pin the frame.
            return _refusal(frame, error)
        except Exception:
            logger.exception("a frame failed", extra={"event": "frame_failed"})
            failure = "the server failed on this frame; its log has the details"
            return _refusal(frame, InternalError(failure))


def _refusal(frame: pb.Frame, error: GatrackError) -> pb.FrameAnswer:
    answer = answer_to(frame)
    answer.error.code, answer.error.message = code_of(error), str(error)
    return answer
