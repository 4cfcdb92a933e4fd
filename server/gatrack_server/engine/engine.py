"""A frame's way through the server: admit it, decode it, track it, and commit it."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from gatrack._frames import Detection, Edit, Lifetimes, RawImage
from gatrack._packets import Units
from gatrack.errors import InvalidInputError, ServerFullError, ServerUnavailableError
from gatrack.geometry import FrameSize
from gatrack.video import Pixels
from gatrack_model.backends.backend import Backend, DeviceLostError
from gatrack_model.catalog import new_tracker
from gatrack_model.decoding.images import Picture, decode, stored_size
from gatrack_model.decoding.planes import Planes
from gatrack_model.decoding.video import VideoDecoder
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.frame_tracker import FrameTracker
from gatrack_model.tracking.values import Job, Plan, Update
from gatrack_server.engine.batcher import Batcher
from gatrack_server.engine.capacity import Loads, MemoryBudget
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.sessions import Answer, Record, Sessions, Snapshot, Writer

# The store's scripts count in floating point.
MAX_SEQUENCE = 2**52
_LONGEST_ADMISSION_S = 10


class Frame(NamedTuple):
    id: int
    timestamp: float | None
    image: bytes | RawImage | Planes
    edits: Sequence[Edit] = ()
    sequence: int = 0
    acknowledged: int = 0
    detections: Sequence[Detection] | None = None


class Engine:
    def __init__(
        self,
        settings: Settings,
        sessions: Sessions,
        backend: Backend,
        batcher: Batcher,
        load: Loads,
        metrics: Metrics,
    ) -> None:
        self.device_lost: asyncio.Future[DeviceLostError] = asyncio.Future()
        self.load = load
        self._settings = settings
        self._sessions = sessions
        self._backend = backend
        self._batcher = batcher
        self._stages = metrics.stage_seconds
        self._memory = MemoryBudget(settings.frame_bytes_each)
        metrics.frame_memory.set_function(lambda: self._memory.used)
        metrics.queue_depth.set_function(lambda: batcher.depth)
        metrics.load.set_function(self.load.mean)

    async def decode_packets(self, writer: Writer, units: Units) -> Planes:
        """Later pictures need these packets, so this comes before a frame is dropped or refused."""
        with self._sessions.working(writer), self.load.working(1):
            try:
                self._sessions.resize_decoder(writer, room := writer.decoder.check(units))
            except ServerFullError as error:
                writer.decoder.skip(str(error))
                raise
            return await self._unpack(writer.decoder, units, writer.session.record.size, room)

    @asynccontextmanager
    async def first_picture(self, units: Units, owner: str) -> AsyncIterator[Planes]:
        decoder = VideoDecoder(self._settings.max_frame_pixels)
        with self._sessions.decoder_memory.holding(owner, room := decoder.check(units)):
            yield await self._unpack(decoder, replace(units, last=True), None, room)

    async def advance(self, writer: Writer, frame: Frame) -> Answer:
        """Apply a frame to its session, or raise and leave the session as it was."""
        session, began = writer.session, time.perf_counter()
        tracker, slots, last = session.tracker, session.slots.by_target, session.record.sequence
        if frame.sequence and not last < frame.sequence <= MAX_SEQUENCE:
            raise InvalidInputError(f"sequence {frame.sequence} is not from {last + 1} to 2^52")

        def job(plan: Plan) -> Job[Update]:
            self._stages["admit"].observe(time.perf_counter() - began)
            reduction = tracker.reduction(plan) if isinstance(frame.image, bytes) else 1
            picture = self._decode(frame, tracker.size, reduction)
            return (yield from self._track(tracker, plan, picture, slots))

        with self._sessions.working(writer):
            plan = self._plan(tracker, frame, session.owner)
            with self.load.working(len(plan.ids)):
                async with self._memory.reserve(self._bytes(tracker.size, len(plan.ids), frame)):
                    update = await self._run(job(plan))
            if update.started:
                update = update.within(len(tracker.ids) + self._sessions.room(session.owner))
            answer = Answer(frame.id, frame.timestamp, frame.sequence, update.result(*frame[:2]))
            self._sessions.commit(writer, update, answer, frame.acknowledged)
        return answer

    async def start(self, frame: Frame, masks: bool, lifetimes: Lifetimes, owner: str) -> Snapshot:
        """A new session. It holds no slots until a stream is attached."""
        settings = self._settings
        if isinstance(frame.image, Planes):
            stored = frame.image.size
        else:
            stored = await asyncio.to_thread(stored_size, frame.image, settings.max_frame_pixels)
        async with self._memory.reserve(self._bytes(stored, len(frame.edits), frame)):
            # Only the decoded frame tells whether EXIF turns it, so edits are planned after.
            picture = await asyncio.to_thread(self._decode, frame)
            most = settings.max_targets_per_session
            tracker = new_tracker(self._backend.model, picture.size, masks, most, lifetimes)
            plan = self._plan(tracker, frame, owner)
            update = await self._run(self._track(tracker, plan, picture, {}))
        answer = Answer(frame.id, frame.timestamp, 0, update.result(*frame[:2]))
        record = Record(
            picture.size, masks, answer, lifetimes=lifetimes, next_number=update.next_number
        )
        return Snapshot(record, update.tracks, update.marked)

    def _plan(self, tracker: FrameTracker, frame: Frame, owner: str) -> Plan:
        plan = tracker.edit(frame.edits, frame.detections)
        self._sessions.check_room(owner, growth := len(plan.ids) - len(tracker.ids))
        return plan.with_room(self._sessions.room(owner) - growth) if plan.room else plan

    async def _unpack(
        self, decoder: VideoDecoder, units: Units, size: FrameSize | None, room: int
    ) -> Planes:
        def work() -> Planes:
            with self._stages["decode"].time():
                return decoder.picture(units, size, room)

        return await asyncio.to_thread(work)

    def _decode(
        self, frame: Frame, size: FrameSize | None = None, reduction: int = 1
    ) -> Picture | Planes:
        if isinstance(frame.image, Planes):
            return frame.image
        began = time.perf_counter()
        picture = decode(frame.image, self._settings.max_frame_pixels, size, reduction)
        self._stages["decode"].observe(time.perf_counter() - began)
        return picture

    def _track(
        self, tracker: FrameTracker, plan: Plan, picture: Picture | Planes, slots: dict[str, int]
    ) -> Job[Update]:
        def cut(windows: list[Window]) -> list[Pixels]:
            began = time.perf_counter()
            crops = picture.cut(windows)
            self._stages["crop"].observe(time.perf_counter() - began)
            return crops

        return tracker.track(plan, cut, slots)

    async def _run(self, job: Job[Update]) -> Update:
        try:
            return await self._batcher.submit(job)
        except DeviceLostError as error:
            if not self.device_lost.done():
                self.device_lost.set_result(error)
            raise ServerUnavailableError("the server is stopping: its device is lost") from None

    def _bytes(self, size: FrameSize, targets: int, frame: Frame) -> int:
        """What a frame takes while it is tracked."""
        model, targets = self._backend.model, targets + len(frame.detections or ())
        per_target = 3 * model.crop_size**2 + self._backend.slot_bytes
        # Masks are unpacked and pasted one at a time, through arrays as large as the frame.
        return (9 if model.masks else 3) * size.width * size.height + targets * per_target

    def check_load(self) -> None:
        """More sessions only slow a lossless stream, but they would make a live one stale."""
        if (load := self.load.mean()) > self._settings.max_load and self._any_live():
            raise ServerFullError(
                f"the server is full: its load is {load:.1f}, over the {self._settings.max_load:g} "
                "that keeps its live streams fresh"
            )

    def has_room(self) -> bool:
        """Whether a new session of one target would be let in."""
        try:
            self.check_load()
            self._sessions.check_adoption(None, 1)
        except ServerFullError:
            return False
        return True

    async def admit_live(self, targets: int) -> None:
        """Wait until the load shows the streams before this one, or a crowd would all get in."""
        deadline = time.monotonic() + _LONGEST_ADMISSION_S
        while self.load.expected() > self._settings.max_load and self._any_live():
            # Once frames queue, the room that is left is too little to wait for.
            if self.load.mean() > self._settings.max_load / 2 or time.monotonic() > deadline:
                self.check_load()
                raise ServerFullError("the server is full: too many live streams began at once")
            await asyncio.sleep(0.05)
        self.load.assume(targets)

    def _any_live(self) -> bool:
        return self.load.peers.any_live or self._sessions.any_live()
