"""A CVAT tracking function: `cvat-cli … --function-module gatrack.integrations.cvat`."""

import io
import os
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
import PIL.Image
from cvat_sdk.auto_annotation import TrackableShape, TrackingFunctionSpec

import gatrack
from gatrack._sources.levels import to_8_bits

_IDLE_TIMEOUT_S = 900
_MAX_SESSIONS = 64


@dataclass(eq=False)
class _State:
    last_seen: tuple[bytes, gatrack.Box]
    """An annotator may come back after the session has expired, or has made room for another."""


class TrackingFunction:
    spec = TrackingFunctionSpec(supported_shape_types=["rectangle"])

    def __init__(self, server: str | None = None, **options: Any) -> None:
        """The arguments are those of `gatrack.Tracker`. GATRACK_TOKEN gives a server's token."""
        token = os.environ.get("GATRACK_TOKEN") or None
        self._server, self._options = server, ({"token": token} if server else {}) | options
        self._idle_timeout_s = float(options.get("idle_timeout_s") or _IDLE_TIMEOUT_S)
        # With the time of their last use, oldest first.
        self._trackers: dict[_State, tuple[gatrack.Tracker, float]] = {}

    def preprocess_image(self, context: object, image: PIL.Image.Image) -> bytes:
        """Encoded once for all shapes, and without EXIF, since CVAT has already applied that."""
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
            image = PIL.Image.fromarray(to_8_bits(np.asarray(image)))
        image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=95)
        return file.getvalue()

    def init_tracking_state(
        self, context: object, pp_image: bytes, shape: TrackableShape
    ) -> _State:
        (left, right), (top, bottom) = sorted(shape.points[::2]), sorted(shape.points[1::2])
        box = gatrack.Box.from_xyxy(left, top, right, bottom)
        self._started(state := _State((pp_image, box)))
        return state

    def track(self, context: object, pp_image: bytes, state: _State) -> TrackableShape | None:
        tracker = self._trackers[state][0] if state in self._trackers else self._started(state)
        try:
            tracker.update(pp_image)
        except (gatrack.SessionError, gatrack.ServerUnavailableError, gatrack.ServerFullError):
            self._release(state)
            (tracker := self._started(state)).update(pp_image)
        self._keep(state, tracker)
        if (box := tracker.result.box) is None:
            return None
        state.last_seen = pp_image, box
        return TrackableShape(type="rectangle", points=box.xyxy)

    def _started(self, state: _State) -> gatrack.Tracker:
        """CVAT never says that it is done with a state, so the least recently used make room."""
        tracker = gatrack.Tracker(self._server, **self._options)
        limits = tracker._client.info().limits
        # The other half is left to the server's other callers.
        most = min(limits.max_targets, limits.max_sessions, 2 * _MAX_SESSIONS) // 2
        for other, (_, used_s) in list(self._trackers.items()):
            if len(self._trackers) >= most or monotonic() - used_s > self._idle_timeout_s:
                self._release(other)
        while True:
            try:
                tracker.init(*state.last_seen)
            except gatrack.ServerFullError:
                if not self._trackers:
                    raise
                self._release(next(iter(self._trackers)))
            else:
                self._keep(state, tracker)
                return tracker

    def _keep(self, state: _State, tracker: gatrack.Tracker) -> None:
        self._trackers.pop(state, None)
        self._trackers[state] = tracker, monotonic()

    def _release(self, state: _State) -> None:
        self._trackers.pop(state)[0].close()


create = TrackingFunction
