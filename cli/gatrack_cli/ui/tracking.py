"""Tracking from each mark through the frames that it rules.

Each mark has its own session, which a stop leaves open. So correcting one target, on any frame,
disturbs no other's memory. The sessions step together, which lets a server batch them.
A run outlasts its server: it waits, and then starts new sessions from the results that it has.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace

import gatrack
from gatrack import Box, Points, State, Target
from gatrack.errors import (
    DeadlineExceededError,
    InvalidBoxError,
    ServerUnavailableError,
    SessionError,
)
from gatrack.geometry import visible_part
from gatrack_cli.commands.connect import AnyClient
from gatrack_cli.ui.causes import cause
from gatrack_cli.ui.frames import Frames
from gatrack_cli.ui.project import Project, Span

_STEPS_AT_ONCE = 16
_QUIET_S = 1
_RETRY_S = 0.5
_MOST_LOSSES = 3
"""Of sessions on a server that answers, with no frame tracked in between."""


@dataclass(slots=True)
class _Follower:
    session: gatrack.Session | gatrack.LocalSession
    next_frame: int


class Tracker:
    def __init__(self, client: AnyClient, frames: Frames, project: Project) -> None:
        self._client, self._frames, self._project = client, frames, project
        self._followers: dict[int, _Follower] = {}
        self._lock = threading.Lock()
        self._run: threading.Thread | None = None
        self._stopping = threading.Event()
        self._losses = 0
        self.target: int | None = None
        """The only one that the current or last run is for."""
        self.frame: int | None = None
        """The frame that this run tracked last."""
        self.frame_s: float | None = None
        """How long its frames have lately taken."""
        self.outage: str | None = None
        """Why it waits for the server."""
        self.problem: str | None = None
        """Why it failed."""

    @property
    def has_run(self) -> bool:
        return self._run is not None

    @property
    def is_running(self) -> bool:
        return self._run is not None and self._run.is_alive()

    def preview(self, frame: int, shape: Box | Points, masks: bool) -> Target:
        """What a new mark gives on its own frame. A drawn box stays as it was drawn."""
        jpeg = self._frames.jpeg(frame)
        if isinstance(shape, Points):
            if not (seen := self._first_result(jpeg, shape, masks)).box:
                raise InvalidBoxError("the model finds no object there; drag a box around it")
            return seen
        box = visible_part(shape, self._frames.width, self._frames.height)
        seen = Target("0", box, 1, State.TRACKING)
        if masks:
            with suppress(ServerUnavailableError):  # The box is worth keeping without its mask.
                return replace(seen, run_lengths=self._first_result(jpeg, box, True).run_lengths)
        return seen

    def start(self, target: int | None) -> None:
        """Track all that is left of one target, or of all."""
        with self._lock:
            if not self.is_running:
                self._stopping.clear()
                self.target, self._losses = target, 0
                self.frame = self.frame_s = self.outage = self.problem = None
                run = threading.Thread(target=self._track, name="gatrack-ui")
                run.start()
                self._run = run

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            while self._run and self.is_running:
                if self.outage:  # Only closing a session ends its wait for a silent server.
                    self._release(keep=set())
                self._run.join(0.1)

    def close(self) -> None:
        self.stop()
        self._release(keep=set())

    def _first_result(self, jpeg: bytes, shape: Box | Points, masks: bool) -> Target:
        with self._client.start_session(jpeg, shape, masks=masks) as session:
            return session.first_result.targets["0"]

    def _track(self) -> None:
        try:
            with ThreadPoolExecutor(_STEPS_AT_ONCE) as pool:
                while not self._attempt(pool):
                    self._stopping.wait(_RETRY_S)
        except Exception as error:
            if not self._stopping.is_set():
                self.problem = cause(error)
            self._release(keep=set())
            if not isinstance(error, gatrack.GatrackError):
                raise

    def _attempt(self, pool: ThreadPoolExecutor) -> bool:
        """Whether the run is over. It is not if the server went away."""
        try:
            masks = self._client.info().masks
            while not self._stopping.is_set() and self._advance(pool, masks):
                pass
            return True
        except ServerUnavailableError as error:
            self._note_outage(error)
        except DeadlineExceededError:
            if not self.outage:
                raise
        except SessionError:  # It expired during a pause, or its server was restarted.
            self._losses += 1
            if self._losses > _MOST_LOSSES:
                raise
        return self._stopping.is_set()

    def _advance(self, pool: ThreadPoolExecutor, masks: bool) -> bool:
        """One frame. The marks are read afresh each time, so they may be edited during a run."""
        is_reading, count = self._frames.is_reading, self._frames.count
        spans = [span for span in self._project.spans() if span.frames_left(count + is_reading)]
        self._release(keep={span.id for span in spans})
        spans = [span for span in spans if self.target in (None, span.target)]
        if not spans:
            return False
        frame = min(map(self._next_frame, spans))
        if frame >= count:
            self._stopping.wait(0.05)
            return True
        due = [span for span in spans if self._next_frame(span) == frame]
        jpeg, began = self._frames.jpeg(frame), time.monotonic()
        if any(self._results([pool.submit(self._step, span, frame, jpeg, masks) for span in due])):
            if not self.outage:
                took_s = time.monotonic() - began
                self.frame_s = 0.9 * (self.frame_s or took_s) + 0.1 * took_s
            self.frame, self._losses = frame, 0
        self.outage = None
        return True

    def _results(self, steps: list[Future[bool]]) -> list[bool]:
        """A slow model and a dead server are equally quiet, but only the first answers `info`."""
        while wait(steps, _QUIET_S).not_done:
            try:
                self._client.info()
                self.outage = None
            except ServerUnavailableError as error:
                self._note_outage(error)
        return [step.result() for step in steps]

    def _note_outage(self, error: ServerUnavailableError) -> None:
        """Without gRPC's details, which differ from one try to the next."""
        self.outage = self.outage or str(error).partition(": ")[0]

    def _next_frame(self, span: Span) -> int:
        follower = self._followers.get(span.id)
        return follower.next_frame if follower else span.reached

    def _step(self, span: Span, frame: int, jpeg: bytes, masks: bool) -> bool:
        """Whether `frame` has been tracked; it has not if the session had to be started."""
        if not (follower := self._followers.get(span.id)):
            self._followers[span.id] = self._follow(span, masks)
            return False
        try:
            seen = follower.session.update(jpeg).targets["0"]
        except gatrack.GatrackError:
            self._followers.pop(span.id, follower).session.close()
            raise
        self._project.record(span.id, frame, seen)
        follower.next_frame = frame + 1
        return True

    def _follow(self, span: Span, masks: bool) -> _Follower:
        """From the mark, or from the latest result that is fit to learn the target from."""
        frame = self._project.last_sure_frame(span)
        seen = self._project.results(frame, frame).get(frame, {}).get(str(span.target))
        start: Box | Points | gatrack.RunLengths | None = span.shape
        # Clicks are slow to work out again, and the model may since have become one without them.
        if seen and (frame > span.start or isinstance(start, Points)):
            start = (masks and seen.run_lengths) or seen.box
        assert start is not None
        session = self._client.start_session(self._frames.jpeg(frame), start, masks=masks)
        return _Follower(session, frame + 1)

    def _release(self, keep: set[int]) -> None:
        for mark in self._followers.copy().keys() - keep:
            if follower := self._followers.pop(mark, None):
                follower.session.close()
