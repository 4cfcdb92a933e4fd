"""Tracking in this process. Only this module of the SDK imports the model package."""

from __future__ import annotations

import atexit
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from importlib.util import find_spec
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, cast

from gatrack._frames import (
    DEFAULT_FORGET_AFTER_FRAMES,
    DEFAULT_MIN_START_SCORE,
    Frame,
    Image,
    Lifetimes,
    RawImage,
    Targets,
)
from gatrack._packets import Units
from gatrack._results import Result, ServerInfo
from gatrack._session.feed import Outcome, Request, pending, unwrap
from gatrack._session.marks import first_edits
from gatrack._session.preparing import Prepared, Preparer
from gatrack._session.reading import ReadingSession, Results
from gatrack._session.reordering import Ordered, Picture, Sent
from gatrack._session.shrinking import check_max_side
from gatrack._settings import SERVER_ONLY, checked, from_environment
from gatrack.errors import (
    ConfigurationError,
    GatrackError,
    InternalError,
    ModelFileError,
    SessionClosedError,
)

if TYPE_CHECKING:
    from gatrack_model.in_process import InProcess


class LocalClient:
    """Tracks in this process, with no server. One client serves many threads and many sessions."""

    def __init__(
        self,
        model: str | os.PathLike[str] = "fast",
        device: str = "auto",
        *,
        max_side: int | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are `preset`, `threads`, the precision and the limits, as for a server."""
        check_max_side(max_side)
        chosen = checked({"model": model, "device": device, **settings})
        if find_spec("cv2") is None:
            raise ConfigurationError(
                "tracking in this process needs OpenCV 4.11 or later, and none is installed; "
                'install any build of it, or "gatrack[opencv]"'
            )
        from gatrack_model.in_process import InProcess

        try:
            self._core = InProcess(chosen)
        except ModelFileError as error:
            raise ConfigurationError(str(error)) from error
        self._max_side = max_side
        self._sessions: set[LocalSession] = set()
        self._closed = False
        _clients.add(self)

    def info(self) -> ServerInfo:
        if self._closed:
            raise SessionClosedError("the client is closed")
        return self._core.info

    def start_session(
        self,
        frame: Frame | Image,
        targets: Targets = (),
        *,
        live: bool = False,
        masks: bool = False,
        forget_after_frames: int = DEFAULT_FORGET_AFTER_FRAMES,
        min_start_score: float = DEFAULT_MIN_START_SCORE,
    ) -> LocalSession:
        """Mark targets in `frame`. A `live` session skips frames to stay current."""
        lifetimes = Lifetimes(forget_after_frames, min_start_score)
        preparer = Preparer(self.info(), self._max_side)
        first = preparer.prepare(preparer.reorderer.first(frame), first_edits(targets))
        try:
            with _as_gatrack_error():
                frames = _Frames(self._core, preparer, first, live, bool(masks), lifetimes)
                return LocalSession(self, preparer, frames)
        finally:
            if self._closed:  # Another thread has closed the client meanwhile.
                self.close()
                raise SessionClosedError("the client is closed")

    def close(self) -> None:
        """End this client's open sessions, and free the model's memory."""
        self._closed = True
        for session in self._sessions.copy():
            session.close()
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_clients: weakref.WeakSet[LocalClient] = weakref.WeakSet()
if sys.platform != "win32":
    # A child must not wait at its exit for a frame that a thread of its parent was tracking.
    os.register_at_fork(after_in_child=_clients.clear)


@atexit.register
def _close_all() -> None:
    """Python may crash if it exits while a daemon thread is inside the network."""
    for client in list(_clients):
        client.close()


class LocalSession(ReadingSession):
    """One video's targets. It comes from `LocalClient.start_session`."""

    def __init__(self, client: LocalClient, preparer: Preparer, frames: _Frames) -> None:
        self._client, self._preparer, self._frames = client, preparer, frames
        super().__init__(secrets.token_hex(16), frames, preparer.reorderer, self._wait)
        self.first_result = self._frames.first_result
        client._sessions.add(self)
        weakref.finalize(self, self._frames.stop_thread).atexit = False

    def update(self, frame: Frame | Image) -> Result:
        """Track one frame, on this thread. After an error the session is as it was."""
        return unwrap(self._frames.track_now(self._preparer.prepare(frame)))

    def track(self, frames: Iterable[Frame | Image]) -> Results:
        """Track many frames. Two other threads read and track them, a few ahead of the results."""
        self._frames.start_thread()
        return super().track(frames)

    def _request(self, frame: Ordered) -> Request:
        prepared = self._preparer.prepare(frame)
        if isinstance(image := prepared.image, RawImage):
            # It is tracked later, and a source may read its next frame into the same array.
            prepared = prepared._replace(image=image._replace(pixels=image.pixels.copy()))
        return Request(prepared.id, prepared.is_droppable, prepared)

    def _wait(self, answer: Future[Outcome]) -> Outcome:
        """As a method, it makes the results of `track` keep their session alive."""
        return answer.result()

    def _end(self) -> None:
        self._frames.close()
        self._client._sessions.discard(self)


class _Frames:
    """Gives each of a session's frames its answer, in the order that they came."""

    def __init__(
        self,
        core: InProcess,
        preparer: Preparer,
        first: Prepared,
        live: bool,
        masks: bool,
        lifetimes: Lifetimes,
    ) -> None:
        self.live = live
        self.failure: GatrackError | None = None
        self._core, self._restore = core, preparer.restore
        image = _to_decode(first, Sent())
        self._tracked, update = core.start(image, first.edits, first.detections, masks, lifetimes)
        self.first_result = self._restore(update.result(first.id, first.timestamp))
        self._sent = Sent()
        self._turn = threading.Lock()
        # A finalizer may submit frames from inside any allocation, which an executor cannot bear.
        self._queueing = threading.RLock()
        self._queue: SimpleQueue[tuple[Prepared, Future[Outcome]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._latest: Future[Outcome] | None = None

    def track_now(self, frame: Prepared) -> Outcome:
        if self._latest:
            wait([self._latest])
        return self._track(frame)

    def start_thread(self) -> None:
        with self._queueing:
            if not (self._thread or self.failure):
                self._thread = threading.Thread(target=self._work, name="gatrack", daemon=True)
                self._thread.start()

    def stop_thread(self) -> None:
        """Once it has answered the frames that it has."""
        self._queue.put(None)

    def submit(self, request: Request | GatrackError) -> Future[Outcome]:
        answer: Future[Outcome] = pending()
        with self._queueing:
            if self.failure or isinstance(request, GatrackError):
                answer.set_result(self.failure or cast(GatrackError, request))
            else:
                self._queue.put((request.payload, answer))
                self._latest = answer
        return answer

    def close(self) -> None:
        with self._queueing:
            self.failure = SessionClosedError("the session is closed")
            self.stop_thread()
        with self._turn:
            self._core.end(self._tracked)

    def _work(self) -> None:
        for frame, answer in iter(self._queue.get, None):
            answer.set_result(self._track(frame))

    def _track(self, frame: Prepared) -> Outcome:
        with self._turn:
            if self.failure:
                return self.failure
            try:
                with _as_gatrack_error():
                    image = _to_decode(frame, self._sent)
                    update = self._core.advance(self._tracked, image, frame.edits, frame.detections)
            except GatrackError as error:
                named = type(error)(f"frame {frame.id}: {error}")
                named.__cause__ = error.__cause__
                return named
        return self._restore(update.result(frame.id, frame.timestamp))


def _to_decode(frame: Prepared, sent: Sent) -> bytes | RawImage | Units:
    return sent.units_for(frame.image) if isinstance(frame.image, Picture) else frame.image


@contextmanager
def _as_gatrack_error() -> Iterator[None]:
    try:
        yield
    except GatrackError:
        raise
    except Exception as error:
        raise InternalError(f"tracking failed: {type(error).__name__}: {error}") from error


def like_a_server(max_side: int | None = None, **settings: Any) -> LocalClient:
    """A client that takes any setting of `gatrack serve`, and reads the same variables."""
    given = {
        n: value for n, value in settings.items() if value is not None and n not in SERVER_ONLY
    }
    return LocalClient(max_side=max_side, **from_environment() | given)
