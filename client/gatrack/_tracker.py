"""One target behind OpenCV's `init` and `update`."""

import atexit
import os
import sys
import threading
import weakref
from functools import cache
from queue import SimpleQueue
from typing import Any, Self

from gatrack._frames import Image, Numbers
from gatrack._local import LocalClient, like_a_server
from gatrack._results import Result
from gatrack._session.client import Client
from gatrack._session.reading import ReadingSession
from gatrack.errors import InvalidInputError

_opening = threading.Lock()


class Tracker:
    """Stands in for `cv2.TrackerCSRT.create()` and its kin. Its session ends when it is dropped."""

    result: Result
    """The latest one, with the box in floats."""

    def __init__(self, server: str | None = None, **options: Any) -> None:
        """`options` are those of `Client`; or, without a `server`, those of `gatrack serve`."""
        with _opening:
            self._client = _shared_client(server, **options)
        self._session: ReadingSession | None = None

    @classmethod
    def create(cls, server: str | None = None, **options: Any) -> Self:
        return cls(server, **options)

    def init(self, image: Image, box: Numbers) -> None:
        """`box` is x, y, width and height. Any earlier target is forgotten."""
        session = self._client.start_session(image, {"0": box})
        self.close()
        self._session, self.result = session, session.first_result
        self._when_dropped = weakref.finalize(self, _closer().put, session)

    def update(self, image: Image) -> tuple[bool, tuple[int, int, int, int]]:
        """Whether the target is in sight, and its box in whole pixels, which is empty if not."""
        if self._session is None:
            raise InvalidInputError("call init with a frame and a box before update")
        self.result = self._session.update(image)
        if (box := self.result.box) is None:
            return False, (0, 0, 0, 0)
        left, top, right, bottom = map(round, box.xyxy)
        return True, (left, top, max(right - left, 1), max(bottom - top, 1))

    def getTrackingScore(self) -> float:  # noqa: N802
        return self.result.score if self._session else 0.0

    def close(self) -> None:
        if self._session is not None:
            self._when_dropped.detach()
            self._session.close()
            self._session = None


@cache
def _shared_client(address: str | None, **options: Any) -> Client | LocalClient:
    """Programs written for OpenCV make a tracker for every object, and close none."""
    if address is None:
        return like_a_server(**options)
    atexit.register((client := Client(address, **options)).close)
    return client


@cache
def _closer() -> SimpleQueue[ReadingSession]:
    """A finalizer runs inside any allocation, where waiting for a server could deadlock."""
    sessions: SimpleQueue[ReadingSession] = SimpleQueue()

    def close_each() -> None:
        while True:
            sessions.get().close()

    threading.Thread(target=close_each, name="gatrack-closer", daemon=True).start()
    return sessions


def _start_afresh() -> None:
    """A fork copies no threads, so a child process opens its own."""
    _shared_client.cache_clear()
    _closer.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)
