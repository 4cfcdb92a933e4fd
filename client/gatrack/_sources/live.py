"""Sources that do not wait. A thread keeps up with them, and connects again after a break."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import TypeAlias

import numpy as np

from gatrack._sources.levels import Pixels
from gatrack._sources.opencv import opencv_for
from gatrack.errors import VideoError

Shots: TypeAlias = Generator[tuple[Callable[[], Pixels], float | None], None, None]
"""One connection's frames: a function that converts each, and its time if the source has a clock.

It ends only by a VideoError.
"""

_RETRY_S = 0.5
_log = logging.getLogger("gatrack")


def newest_frames(
    name: str, connect: Callable[[], Shots], end: int | None, reconnect_s: float
) -> Iterator[tuple[Pixels, float, int]]:
    """Pixels, time and index, which count from the first frame given."""
    waiting: list[tuple[Callable[[], Pixels], float, int]] = []
    failures: list[Exception] = []
    changed, stopped = threading.Condition(), threading.Event()

    def keep_up() -> None:
        try:
            with closing(_across_breaks(name, connect, reconnect_s, stopped)) as shots:
                for index, shot in enumerate(shots):
                    with changed:
                        waiting[:] = [(*shot, index)]
                        changed.notify()
        except Exception as error:
            with changed:
                failures.append(error)
                changed.notify()

    def stop() -> None:
        stopped.set()
        if reader is not threading.current_thread():
            reader.join(1)

    reader = threading.Thread(target=keep_up, name="gatrack-source", daemon=True)
    reader.start()
    # Python may crash if it exits while a thread is inside a decoder.
    atexit.register(stop)
    try:
        origin, given = None, -1
        while given != end:
            with changed:
                changed.wait_for(lambda: waiting or failures)
                if not waiting:
                    raise failures[0]
                convert, time_s, index = waiting.pop()
            first_s, first = origin = origin or (time_s, index)
            given = index - first
            if end is not None and given > end:
                return
            yield convert(), time_s - first_s, given
    finally:
        atexit.unregister(stop)
        stop()


def _across_breaks(
    name: str, connect: Callable[[], Shots], reconnect_s: float, stopped: threading.Event
) -> Generator[tuple[Callable[[], Pixels], float], None, None]:
    """With times that go on rising, although each connection's clock starts afresh."""
    last_s = broken_s = None
    while True:
        offset_s = None
        try:
            with closing(connect()) as shots:
                for convert, stamp_s in shots:
                    if stopped.is_set():
                        return
                    now_s = time.monotonic()
                    if broken_s is not None:
                        _log.warning("%s is back after %.1f s", name, now_s - broken_s)
                    stamp_s, broken_s = now_s if stamp_s is None else stamp_s, None
                    if last_s is None or offset_s is None or stamp_s + offset_s <= last_s:
                        offset_s = max(now_s, (last_s or 0) + 0.001) - stamp_s
                    yield convert, (last_s := stamp_s + offset_s)
        except VideoError as error:
            # What has never worked is more likely mistyped than down.
            if last_s is None or not reconnect_s:
                raise
            if broken_s is None:
                broken_s = time.monotonic()
                _log.warning("%s; reconnecting", error)
            elif time.monotonic() - broken_s >= reconnect_s:
                raise VideoError(f"{name} was not back within {reconnect_s:g} s: {error}") from None
        if stopped.wait(_RETRY_S):
            return


def camera_shots(number: int) -> Shots:
    camera = opencv_for(f"camera {number}").VideoCapture(number)
    try:
        if not camera.isOpened():
            raise VideoError(f"cannot open camera {number}")
        while True:
            delivered, pixels = camera.read()
            if not delivered:
                raise VideoError(f"camera {number} stopped")
            yield partial(np.asarray, pixels, np.uint8), None
    finally:
        camera.release()
