"""Tracking on the caller's own thread, behind `gatrack.LocalClient`."""

import math
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from gatrack._frames import Detection, Edit, Lifetimes, RawImage
from gatrack._packets import Units
from gatrack._settings import TrackingSettings
from gatrack.errors import ServerFullError
from gatrack_model.backends.backend import Backend, Slots, finite, joined, part
from gatrack_model.backends.devices import check_device
from gatrack_model.catalog import describe, find_model, new_tracker
from gatrack_model.decoding.images import Picture, decode
from gatrack_model.decoding.planes import Planes
from gatrack_model.decoding.video import VideoDecoder
from gatrack_model.tracking.frame_tracker import FrameTracker
from gatrack_model.tracking.values import Found, Plan, Start, Step, Update


@dataclass(eq=False)
class Tracked:
    """One session. Its frames must take turns."""

    tracker: FrameTracker
    slots: Slots
    decoder: VideoDecoder


class InProcess:
    """One backend and its sessions, which any threads may use."""

    def __init__(self, settings: TrackingSettings, backend: Backend | None = None) -> None:
        check_device(settings.device)
        self.backend = backend or find_model(settings.model, settings.preset).open(settings)
        self.info = describe(self.backend, settings, sys.maxsize, math.inf)
        self._sessions: set[Tracked] = set()
        self._turn = threading.Lock()

    def start(
        self,
        image: bytes | RawImage | Units,
        edits: Sequence[Edit],
        detections: Sequence[Detection] | None = None,
        masks: bool = False,
        lifetimes: Lifetimes | None = None,
    ) -> tuple[Tracked, Update]:
        limits = self.info.limits
        decoder = VideoDecoder(limits.max_frame_pixels)
        picture: Picture | Planes
        if isinstance(image, Units):
            picture = decoder.picture(image, None, decoder.check(image))
        else:
            picture = decode(image, limits.max_frame_pixels)
        most = limits.max_targets_per_session
        tracker = new_tracker(self.backend.model, picture.size, masks, most, lifetimes)
        session, plan = (
            Tracked(tracker, Slots(self.backend), decoder),
            tracker.edit(edits, detections),
        )
        with self._turn:
            if len(self._sessions) >= limits.max_sessions:
                raise ServerFullError(
                    f"the client has its limit of {limits.max_sessions:,} sessions"
                )
            self._sessions.add(session)
        try:
            return session, self._track(session, plan, picture)
        except BaseException:
            self.end(session)
            raise

    def advance(
        self,
        session: Tracked,
        image: bytes | RawImage | Units,
        edits: Sequence[Edit] = (),
        detections: Sequence[Detection] | None = None,
    ) -> Update:
        """Apply a frame to the session, or raise and leave it as it was."""
        tracker, decoder = session.tracker, session.decoder
        if isinstance(image, Units):  # Later pictures need these packets, even if an edit is bad.
            planes = decoder.picture(image, tracker.size, decoder.check(image))
            return self._track(session, tracker.edit(edits, detections), planes)
        plan = tracker.edit(edits, detections)
        reduction = tracker.reduction(plan) if isinstance(image, bytes) else 1
        picture = decode(image, self.info.limits.max_frame_pixels, tracker.size, reduction)
        return self._track(session, plan, picture)

    def end(self, session: Tracked) -> None:
        with self._turn:
            self._sessions.discard(session)
            session.slots.release()

    def close(self) -> None:
        self.backend.close()

    def _track(self, session: Tracked, plan: Plan, picture: Picture | Planes) -> Update:
        self.backend.pool.check(growth := len(plan.ids) - len(session.tracker.ids))
        plan = plan.with_room(self.backend.pool.free - growth)
        job = session.tracker.track(plan, picture.cut, session.slots.by_target)
        try:
            request = next(job)
            while True:
                request = job.send(finite(self._run(request)))
        except StopIteration as end:
            update: Update = end.value
        with self._turn:
            update = update.within(len(session.tracker.ids) + self.backend.pool.free)
            session.slots.commit(update)
            session.tracker.commit(update)
        return update

    def _run(self, request: Start | Step) -> Found:
        """Several crops are spread over the lanes, of which this thread is one."""
        backend, count = self.backend, len(request.crops)
        if (size := backend.batch_size(count, backend.lanes)) == count:
            return backend.run(request)
        batches = range(0, count, size)
        firsts = iter(batches)  # The lanes share it.
        found: dict[int, Found] = {}
        failures: list[Exception] = []

        def work() -> None:
            try:
                for first in firsts:
                    found[first] = backend.run(part(request, slice(first, first + size)))
            except Exception as error:
                failures.append(error)

        # A pool would save little, and survives neither a fork nor the main thread's return.
        lanes = [threading.Thread(target=work) for _ in range(min(backend.lanes, len(batches)) - 1)]
        try:
            for lane in lanes:
                lane.start()
            work()
        finally:
            # After Ctrl-C, none may still run when the next frame steps these slots.
            for lane in filter(threading.Thread.is_alive, lanes):
                lane.join()
        if failures:
            raise failures.pop()
        return joined([found[first] for first in batches])
