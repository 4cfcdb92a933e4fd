"""Choosing how a server runs its network on a GPU.

Graphs and half precision depend on the card, its driver and the weights. So each is taken by
default only if it tracks a made-up scene as float32 does, on this very machine.
"""

import gc
import logging
from collections.abc import Callable
from itertools import product
from statistics import fmean

import cv2
import numpy as np

from gatrack import Box, SetTarget, Target
from gatrack._frames import RawImage
from gatrack._settings import TrackingSettings
from gatrack_model.backends.backend import Backend
from gatrack_model.in_process import InProcess

logger = logging.getLogger(__name__)

LEAST_IOU, MOST_SCORE_ERROR = 0.98, 0.05
_TARGETS, _SIDE, _CELL = 6, 64, 192


def open_fastest(
    open_backend: Callable[[TrackingSettings], Backend], settings: TrackingSettings
) -> Backend:
    """What the settings ask for by name is taken as it is."""
    asked = settings.half_precision, settings.cuda_graphs
    *faster, plain = (
        settings._replace(half_precision=half, cuda_graphs=graphs)
        for half, graphs in product(*((True, False) if one is None else (one,) for one in asked))
    )
    if faster:
        expected = _track_in_float32(open_backend, settings)
    for choice in faster:
        words = f"half precision {_on(choice.half_precision)}, graphs {_on(choice.cuda_graphs)}"
        try:
            backend = _checked(open_backend(choice), expected)
        except Exception as error:
            logger.warning("not using %s: %s", words, str(error), extra={"event": "not_tuned"})
        else:
            logger.info("using %s, which agree with float32", words, extra={"event": "tuned"})
            return backend
        gc.collect()  # The next attempt needs the device's memory.
    return open_backend(plain)


def _track_in_float32(
    open_backend: Callable[[TrackingSettings], Backend], settings: TrackingSettings
) -> list[Target]:
    few = min(settings.max_targets, _TARGETS)
    exact = settings._replace(half_precision=False, cuda_graphs=False, max_targets=few)
    backend = open_backend(exact)
    try:
        return _track_scene(backend, backend.pool.size)
    finally:
        backend.close()


def _checked(backend: Backend, expected: list[Target]) -> Backend:
    try:
        backend.warm_up()
        found = _track_scene(backend, len({target.id for target in expected}))
        pairs = list(zip(found, expected, strict=True))
        overlap = fmean(a.box.iou(b.box) if a.box and b.box else a.box == b.box for a, b in pairs)
        error = fmean(abs(a.score - b.score) for a, b in pairs)
        if overlap < LEAST_IOU or error > MOST_SCORE_ERROR:
            raise ValueError(
                f"against float32, IoU is {overlap:.3f} and scores are {error:.3f} off"
            )
    except BaseException:
        backend.close()
        raise
    return backend


def _track_scene(backend: Backend, count: int) -> list[Target]:
    """Chequered squares drift over a blotchy ground: the first alone, and then all in a batch."""
    rng = np.random.default_rng(0)
    ground = cv2.resize(rng.integers(90, 150, (8, 8 * count, 3), np.uint8), (_CELL * count, _CELL))
    squares = rng.integers(0, 256, (count, 4, 4, 3), np.uint8)
    squares = squares.repeat(_SIDE // 4, 1).repeat(_SIDE // 4, 2)

    def frame(shift: int) -> RawImage:
        pixels = np.array(ground, np.uint8)
        for n, square in enumerate(squares):
            pixels[_SIDE + shift :, _CELL * n + _SIDE + 2 * shift :][:_SIDE, :_SIDE] = square
        return RawImage(pixels, "BGR")

    marks = [SetTarget(str(n), Box(_CELL * n + _SIDE, _SIDE, _SIDE, _SIDE)) for n in range(count)]
    core = InProcess(TrackingSettings(), backend)
    found: list[Target] = []
    for edits in marks[:1], marks:
        session, _ = core.start(frame(0), edits)
        for shift in 2, 4, 6:
            found += core.advance(session, frame(shift)).results.values()
        core.end(session)
    return found


def _on(choice: bool | None) -> str:
    return "on" if choice else "off"
