"""A frame's way: admit, decode, crop, batch, commit."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from gatrack.v1 import tracker_pb2 as pb
from gatrack.video import Pixels
from gatrack_model.crops import Window
from gatrack_model.motion import FrameSize, Motion
from gatrack_server.capacity import MemoryBudget
from gatrack_server.decoding import decode, size_of, stored_size
from gatrack_server.device import Device
from gatrack_server.edits import Plan, check_edit_count, plan_edits
from gatrack_server.metrics import Metrics
from gatrack_server.runner import StartJob, StepJob
from gatrack_server.sessions import Session, Sessions, Update, Writer
from gatrack_server.settings import MEGABYTE, Settings

T = TypeVar("T")


class Engine:
    def __init__(
        self,
        settings: Settings,
        sessions: Sessions,
        device: Device,
        decoders: ThreadPoolExecutor,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._device = device
        self._decoders = decoders
        self._metrics = metrics
        self._crop_size = device.runner.model.crop_size
        self._memory = MemoryBudget(settings.frame_memory_mb * MEGABYTE)
        metrics.frame_memory.set_function(lambda: self._memory.used)

    async def start(self, frame: pb.Frame) -> Session:
        settings = self._settings
        with self._counted(), self._sessions.admit():
            check_edit_count(frame, settings.max_targets_per_session)
            stored = await self._off_loop(lambda: stored_size(frame, settings.max_frame_pixels))
            async with self._reserve(stored, len(frame.edits)):
                # Only the decoded frame tells whether EXIF turns it, so edits are planned after.
                pixels = await self._off_loop(lambda: self._decode(frame, None))
                size = size_of(pixels)
                plan = self._plan({}, frame, size)
                return self._sessions.create(await self._track(frame, size, plan, {}, pixels))

    async def advance(self, writer: Writer, frame: pb.Frame) -> pb.FrameAnswer:
        session = writer.session
        with self._counted(), self._sessions.working(writer):
            plan = self._plan(session.motions, frame, session.size)
            async with self._reserve(session.size, len(plan.motions)):
                update = await self._track(frame, session.size, plan, session.slots, None)
                self._sessions.commit(writer, update)
                return update.answer

    def _plan(self, before: dict[str, Motion], frame: pb.Frame, size: FrameSize) -> Plan:
        plan = plan_edits(before, frame, size, self._settings.max_targets_per_session)
        self._sessions.check_room(len(plan.motions) - len(before))
        return plan

    async def _track(
        self,
        frame: pb.Frame,
        size: FrameSize,
        plan: Plan,
        slots: dict[str, int],
        pixels: Pixels | None,
    ) -> Update:
        templates = {name: plan.motions[name].window(self._crop_size) for name in plan.started}
        searches = {
            name: motion.search(size, self._crop_size)
            for name, motion in plan.motions.items()
            if name not in plan.started
        }
        windows = templates | {name: search.window for name, search in searches.items()}
        crops = await self._off_loop(
            lambda: self._cut(self._decode(frame, size) if pixels is None else pixels, windows)
        )
        started = await self._device.starts.submit(
            [StartJob(crops[n], w.to_crop(plan.motions[n].box)) for n, w in templates.items()]
        )
        detections = await self._device.steps.submit(
            [StepJob(crops[name], search.prior, slots[name]) for name, search in searches.items()]
        )
        motions, states = dict(plan.motions), dict(zip(templates, started, strict=True))
        for (name, search), found in zip(searches.items(), detections, strict=True):
            motions[name] = motions[name].after(search, found.box, found.score, size)
            if not motions[name].lost:
                states[name] = found.changes
        answer = answer_to(frame)
        answer.result.CopyFrom(_result(motions, size))
        return Update(size, motions, states, answer)

    def _decode(self, frame: pb.Frame, expected: FrameSize | None) -> Pixels:
        with self._metrics.stage_seconds["decode"].time():
            return decode(frame, self._settings.max_frame_pixels, expected)

    def _cut(self, pixels: Pixels, windows: dict[str, Window]) -> dict[str, Pixels]:
        with self._metrics.stage_seconds["crop"].time():
            return {name: window.cut(pixels) for name, window in windows.items()}

    @asynccontextmanager
    async def _reserve(self, size: FrameSize, targets: int) -> AsyncIterator[None]:
        per_target = 3 * self._crop_size**2 + self._device.runner.state_bytes
        began = time.perf_counter()
        async with self._memory.reserve(3 * size.width * size.height + targets * per_target):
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
    return pb.FrameAnswer(frame_id=frame.id, timestamp=timestamp)


def _result(motions: dict[str, Motion], size: FrameSize) -> pb.FrameResult:
    result = pb.FrameResult()
    for name, motion in motions.items():
        box = motion.visible_box(size)
        result.targets.add(
            target_id=name,
            state=pb.TARGET_STATE_TRACKING if box else pb.TARGET_STATE_LOST,
            box=pb.Box(**box._asdict()) if box else None,
            score=motion.score,
        )
    return result
