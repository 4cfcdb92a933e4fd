"""A frame's way: admit, decode, crop, batch, commit."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import TypeVar

from gatrack.errors import InvalidInputError, ServerFullError
from gatrack.masks import RunLengths
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.marks import Mark
from gatrack_model.tracking.motion import FrameSize, Motion, Steering
from gatrack_server.decoding import Picture, decode, stored_size
from gatrack_server.device import Device
from gatrack_server.edits import Plan, check_request, plan_edits
from gatrack_server.engine.capacity import Load, MemoryBudget
from gatrack_server.looks import Crops, Looks
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import MEGABYTE, Settings
from gatrack_server.sessions.sessions import Sessions, Update, Writer
from gatrack_server.sessions.snapshots import Record, Snapshot

T = TypeVar("T")
# The store's scripts count in floating point.
MAX_SEQUENCE = 2**52
_LONGEST_ADMISSION_S = 10


class Engine:
    def __init__(
        self,
        settings: Settings,
        info: pb.GetInfoResponse,
        sessions: Sessions,
        device: Device,
        decoders: ThreadPoolExecutor,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._info = info
        self._sessions = sessions
        self._device = device
        self._decoders = decoders
        self._metrics = metrics
        self._rules = device.runner.model.rules
        self._memory = MemoryBudget(settings.frame_memory_mb * MEGABYTE)
        metrics.frame_memory.set_function(lambda: self._memory.used)
        self.load = Load(device.runner.model.lanes * device.runner.max_batch)
        self._newcomers = Load(self.load.full)
        metrics.load.set_function(self.load.mean)

    def check_load(self) -> None:
        """More sessions only slow a lossless stream, but they would make a live one stale."""
        if (load := self.load.mean()) > self._settings.max_load and self._sessions.any_live():
            raise ServerFullError(
                f"the server is full: its load is {load:.1f}, over the {self._settings.max_load:g} "
                "that keeps its live streams fresh"
            )

    def has_room(self) -> bool:
        """Whether a new session of one target would be let in."""
        try:
            self.check_load()
            self._sessions.check_adoption(1)
        except ServerFullError:
            return False
        return True

    async def admit_live(self, targets: int) -> None:
        """Wait until the load shows the streams before this one, or a crowd would all get in."""
        deadline = time.monotonic() + _LONGEST_ADMISSION_S
        while (
            self.load.mean() + self._newcomers.mean() > self._settings.max_load
            and self._sessions.any_live()
        ):
            self.check_load()
            if time.monotonic() > deadline:
                raise ServerFullError("the server is full: too many live streams began at once")
            await asyncio.sleep(0.05)
        self._newcomers.assume(targets)

    async def start(self, frame: pb.Frame, masks: bool) -> Snapshot:
        settings = self._settings
        with self._counted():
            check_request(frame, masks, self._info)
            stored = await self._off_loop(lambda: stored_size(frame, settings.max_frame_pixels))
            async with self._reserve(stored, len(frame.edits)):
                # Only the decoded frame tells whether EXIF turns it, so edits are planned after.
                picture = await self._off_loop(lambda: self._decode(frame, None))
                plan = self._plan({}, frame, picture.size)
                update = await self._track(frame, picture.size, plan, {}, masks, picture)
                record = Record(picture.size, masks, update.motions, update.answer)
                return Snapshot(record, update.states)

    async def advance(self, writer: Writer, frame: pb.Frame) -> pb.FrameAnswer:
        session, record = writer.session, writer.session.record
        with self._counted(), self._sessions.working(writer):
            if frame.sequence and not record.sequence < frame.sequence <= MAX_SEQUENCE:
                raise InvalidInputError(
                    f"sequence {frame.sequence} is not from {record.sequence + 1} to 2^52"
                )
            check_request(frame, record.masks, self._info)
            plan = self._plan(record.motions, frame, record.size)
            with self.load.working(len(plan)):
                async with self._reserve(record.size, len(plan)):
                    update = await self._track(
                        frame, record.size, plan, session.slots, record.masks
                    )
                    self._sessions.commit(writer, update, frame.acknowledged)
                    return update.answer

    def _plan(self, before: dict[str, Motion], frame: pb.Frame, size: FrameSize) -> Plan:
        plan = plan_edits(before, frame, size, self._settings.max_targets_per_session)
        self._sessions.check_room(len(plan) - len(before))
        return plan

    async def _track(
        self,
        frame: pb.Frame,
        size: FrameSize,
        plan: Plan,
        slots: dict[str, int],
        with_masks: bool,
        decoded: Picture | None = None,
    ) -> Update:
        marks = {name: mark for name, mark in plan.items() if isinstance(mark, Mark)}
        before = {name: motion for name, motion in plan.items() if isinstance(motion, Motion)}
        pursuits = {name: self._rules.pursuit(motion, size) for name, motion in before.items()}
        searches = {name: next(pursuit) for name, pursuit in pursuits.items()}
        looks = Looks(size, self._rules, slots, pursuits, marks, searches)

        # No look at a target is closer than its usual window. Marks get the whole resolution.
        usual = [self._rules.window(motion, size) for motion in before.values()]
        windows = [] if marks else usual + [search.window for search in searches.values()]

        picture = decoded

        def cut(wanted: Looks) -> Crops:
            nonlocal picture
            picture = picture or self._decode(frame, size, windows)
            with self._metrics.stage_seconds["crop"].time():
                crops = wanted.cut(picture)
            # A queue of decoded frames would outweigh all state, and most need no further look.
            if wanted is looks and not marks and not any(m.lost for m in before.values()):
                picture = None
            return crops

        def paste_masks() -> dict[str, RunLengths | None]:
            given = {name: mark.mask for name, mark in marks.items()}
            return {name: given.get(name) or outcomes[name].mask(size) for name in plan}

        outcomes = await looks.take(
            lambda wanted: self._off_loop(partial(cut, wanted)), self._device
        )
        motions = {name: outcomes[name].motion for name in plan}
        states = {name: outcomes[name].found.changes for name in plan if not motions[name].lost}
        masks = await self._off_loop(paste_masks) if with_masks else {}
        answer = answer_to(frame)
        answer.result.CopyFrom(_result(motions, masks, size, self._rules))
        return Update(motions, states, answer)

    def _decode(
        self, frame: pb.Frame, expected: FrameSize | None, windows: Sequence[Window] = ()
    ) -> Picture:
        with self._metrics.stage_seconds["decode"].time():
            return decode(frame, self._settings.max_frame_pixels, expected, windows)

    @asynccontextmanager
    async def _reserve(self, size: FrameSize, targets: int) -> AsyncIterator[None]:
        per_target = 3 * self._rules.crop_size**2 + self._device.runner.state_bytes
        # Masks are unpacked and pasted one at a time, through arrays as large as the frame.
        per_pixel = 9 if self._info.model.masks else 3
        began = time.perf_counter()
        async with self._memory.reserve(
            per_pixel * size.width * size.height + targets * per_target
        ):
            self._metrics.stage_seconds["admit"].observe(time.perf_counter() - began)
            yield

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._decoders, work)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except Exception:
            self._metrics.frames["refused"].inc()
            raise
        self._metrics.frames["tracked"].inc()
        self._metrics.stage_seconds["total"].observe(time.perf_counter() - began)


def answer_to(frame: pb.Frame) -> pb.FrameAnswer:
    """An answer that echoes the frame, and has no outcome yet."""
    timestamp = frame.timestamp if frame.HasField("timestamp") else None
    sequence = frame.sequence if frame.sequence <= MAX_SEQUENCE else 0
    return pb.FrameAnswer(frame_id=frame.id, timestamp=timestamp, sequence=sequence)


def _result(
    motions: dict[str, Motion],
    masks: dict[str, RunLengths | None],
    size: FrameSize,
    rules: Steering,
) -> pb.FrameResult:
    result = pb.FrameResult()
    for name, motion in motions.items():
        box, mask = rules.reported(motion, size), masks.get(name)
        result.targets.add(
            target_id=name,
            state=pb.TARGET_STATE_TRACKING if box else pb.TARGET_STATE_LOST,
            box=pb.Box(**box._asdict()) if box else None,
            score=motion.score,
            mask=pb.Mask(width=mask.width, height=mask.height, counts=mask.counts)
            if mask
            else None,
        )
    return result
