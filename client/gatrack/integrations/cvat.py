"""A CVAT tracking function: `cvat-cli … --function-module gatrack.integrations.cvat`."""

import io
import os
from dataclasses import dataclass
from time import monotonic
from typing import Any

import PIL.Image
from cvat_sdk.auto_annotation import TrackableShape, TrackingFunctionSpec

import gatrack

_IDLE_TIMEOUT_S = 900


@dataclass(eq=False)
class _State:
    last_seen: tuple[bytes, gatrack.Box]
    """An annotator may come back after the session has expired."""


class TrackingFunction:
    spec = TrackingFunctionSpec(supported_shape_types=["rectangle"])

    def __init__(self, server: str | None = None, **options: Any) -> None:
        """The arguments are those of `gatrack.Tracker`. GATRACK_TOKEN gives a server's token."""
        token = os.environ.get("GATRACK_TOKEN") or None
        self._server, self._options = server, ({"token": token} if server else {}) | options
        self._idle_timeout_s = float(options.get("idle_timeout_s") or _IDLE_TIMEOUT_S)
        # With the time of their last use.
        self._trackers: dict[_State, tuple[gatrack.Tracker, float]] = {}

    def preprocess_image(self, context: object, image: PIL.Image.Image) -> bytes:
        """Encoded once for all shapes, and without EXIF, since CVAT has already applied that."""
        image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=95)
        return file.getvalue()

    def init_tracking_state(
        self, context: object, pp_image: bytes, shape: TrackableShape
    ) -> _State:
        (left, right), (top, bottom) = sorted(shape.points[::2]), sorted(shape.points[1::2])
        box = gatrack.Box.from_xyxy(left, top, right, bottom)
        self._keep(state := _State((pp_image, box)), self._started(state))
        return state

    def track(self, context: object, pp_image: bytes, state: _State) -> TrackableShape | None:
        tracker = self._trackers[state][0] if state in self._trackers else self._started(state)
        try:
            tracker.update(pp_image)
        except (gatrack.SessionError, gatrack.ServerUnavailableError):
            (tracker := self._started(state)).update(pp_image)
        self._keep(state, tracker)
        if (box := tracker.result.box) is None:
            return None
        state.last_seen = pp_image, box
        return TrackableShape(type="rectangle", points=box.xyxy)

    def _started(self, state: _State) -> gatrack.Tracker:
        # CVAT never says that it is done with a state, so sessions must expire here too.
        for other, (tracker, used_s) in list(self._trackers.items()):
            if monotonic() - used_s > self._idle_timeout_s:
                del self._trackers[other]
                tracker.close()
        tracker = gatrack.Tracker(self._server, **self._options)
        tracker.init(*state.last_seen)
        return tracker

    def _keep(self, state: _State, tracker: gatrack.Tracker) -> None:
        self._trackers[state] = tracker, monotonic()


create = TrackingFunction
