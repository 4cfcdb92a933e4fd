"""Sources that do not wait. A thread keeps up with them, and connects again after a break."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from gatrack._sources.levels import Pixels
from gatrack._sources.opencv import opencv_for
from gatrack.errors import VideoError

T = TypeVar("T")

_RETRY_S = 0.5
_log = logging.getLogger("gatrack")


class Shot(NamedTuple):
    convert: Callable[[], Pixels]
    time_s: float
    number: int


Shots = Generator[Shot | None, None, None]
"""None stands for a frame that is too old to give, as all before it then are."""


def newest_frames(
    shoot: Callable[[threading.Event], Shots], end: int | None
) -> Iterator[tuple[Pixels, float, int]]:
    """Pixels, time and index, which count from the first frame given."""
    first, stopped = None, threading.Event()
    with closing(read_ahead(shoot(stopped), stopped, lambda *_: True)) as shots:
        for shot in (shot for shot, _ in shots if shot):
            first = first or shot
            index = shot.number - first.number
            if end is None or index <= end:
                yield shot.convert(), shot.time_s - first.time_s, index
            if end is not None and index >= end:
                return


def read_ahead(
    items: Generator[T, None, None], stopped: threading.Event, is_outdated: Callable[[T, T], bool]
) -> Generator[tuple[T, T], None, None]:
    """Each item, with the newest that a thread has read meanwhile. Closing this sets `stopped`.

    All that are waiting are dropped if the oldest `is_outdated` by a new one.
    """
    waiting: deque[T] = deque()
    endings: list[Exception | None] = []
    changed = threading.Condition()

    def keep_up() -> None:
        ending = None
        try:
            with closing(items):
                for item in items:
                    if stopped.is_set():
                        break
                    with changed:
                        if waiting and is_outdated(waiting[0], item):
                            waiting.clear()
                        waiting.append(item)
                        changed.notify()
        except Exception as error:
            ending = error
        with changed:
            endings.append(ending)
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
        while True:
            with changed:
                changed.wait_for(lambda: waiting or endings)
                if not waiting:
                    break
                newest, item = waiting[-1], waiting.popleft()
            yield item, newest
        if endings[0]:
            raise endings[0]
    finally:
        atexit.unregister(stop)
        stop()


def across_breaks(
    name: str,
    connect: Callable[[], Generator[T, None, None]],
    reconnect_s: float,
    stopped: threading.Event,
) -> Generator[T, None, None]:
    """A connection breaks by a VideoError. If it just ends, the source is over."""
    has_worked, broken_s = False, None
    while True:
        try:
            with closing(connect()) as items:
                for item in items:
                    if broken_s is not None:
                        _log.warning("%s is back after %.1f s", name, time.monotonic() - broken_s)
                    has_worked, broken_s = True, None
                    yield item
            return
        except VideoError as error:
            # What has never worked is more likely mistyped than down.
            if not (has_worked and reconnect_s):
                raise
            if broken_s is None:
                broken_s = time.monotonic()
                _log.warning("%s; reconnecting", error)
            elif time.monotonic() - broken_s >= reconnect_s:
                raise VideoError(f"{name} was not back within {reconnect_s:g} s: {error}") from None
        if stopped.wait(_RETRY_S):
            return


def camera_shots(number: int, reconnect_s: float, stopped: threading.Event) -> Shots:
    connect = partial(_camera_pictures, number)
    with closing(across_breaks(f"camera {number}", connect, reconnect_s, stopped)) as pictures:
        for index, pixels in enumerate(pictures):
            yield Shot(partial(np.asarray, pixels), time.monotonic(), index)


def _camera_pictures(number: int) -> Generator[Pixels, None, None]:
    camera = opencv_for(f"camera {number}").VideoCapture(number)
    try:
        if not camera.isOpened():
            raise VideoError(f"cannot open camera {number}")
        while True:
            delivered, pixels = camera.read()
            if not delivered:
                raise VideoError(f"camera {number} stopped")
            yield np.asarray(pixels, np.uint8)
    finally:
        camera.release()
