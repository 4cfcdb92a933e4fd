"""To and from `supervision.Detections`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from supervision import Detections

from gatrack import Box, Client, Detection, Frame, InvalidInputError, LocalClient, Result
from gatrack._frames import Image
from gatrack._session.reading import ReadingSession


class Tracker:
    """Gives one video's detections stable ids, and follows them where no detector ran."""

    result: Result
    """The latest frame's, with the targets that are hidden, started and ended."""

    def __init__(self, client: Client | LocalClient | None = None, **settings: Any) -> None:
        """Without a client, it tracks in this process. `settings` are for `start_session`."""
        self._client = client or LocalClient()
        self._owns_client, self._settings = client is None, settings
        self._session: ReadingSession | None = None
        self._class_ids: dict[str, int] = {}

    def update(self, image: Image, detections: Detections | None = None) -> Detections:
        """The targets in sight. `detections` is None if no detector ran on this frame."""
        found = None if detections is None else from_detections(detections)
        frame = Frame(image, detections=found)
        if self._session:
            self.result = self._session.update(frame)
        else:
            self._session = self._client.start_session(frame, **self._settings)
            self.result = self._session.first_result
        if found and detections and detections.class_id is not None:
            labels = (each.label for each in found)
            self._class_ids.update(zip(labels, detections.class_id.tolist(), strict=True))
        targets = self.result.targets.items()
        return to_detections(self.result, {n: self._class_ids.get(t.label, 0) for n, t in targets})

    def close(self) -> None:
        if self._session:
            self._session.close()
        if self._owns_client:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def from_detections(detections: Detections) -> list[Detection]:
    """For `Frame(detections=…)`. A label is the class's name, or else its number."""
    count = len(detections)
    scores = [1.0] * count if detections.confidence is None else detections.confidence.tolist()
    classes = [""] * count if detections.class_id is None else detections.class_id.tolist()
    labels = detections.data.get("class_name", classes)
    return [
        Detection(Box.from_xyxy(*xyxy), score, str(label))
        for xyxy, score, label in zip(detections.xyxy, scores, labels, strict=True)
    ]


def to_targets(detections: Detections) -> dict[str, Box]:
    """Boxes by their `tracker_id`, or by position if there is none."""
    ids = range(len(detections)) if detections.tracker_id is None else detections.tracker_id
    targets = {
        str(id_): Box.from_xyxy(*xyxy) for id_, xyxy in zip(ids, detections.xyxy, strict=True)
    }
    if len(targets) < len(detections):
        raise InvalidInputError("two detections have the same tracker_id")
    return targets


def to_detections(result: Result, class_ids: Mapping[str, int] | None = None) -> Detections:
    """The targets in sight, with their ids in `data["target_id"]`.

    `tracker_id` has them too if all are whole numbers. A target not in `class_ids` is of class 0.
    If any has a label, the labels are in `data["class_name"]`.
    """
    seen = [target for target in result.targets.values() if target.box]
    ids = [target.id for target in seen]
    numbered = all(name.isdecimal() and len(name) < 19 for name in result.targets)
    masks = [mask for target in seen if (mask := target.mask) is not None]
    data: dict[str, Any] = {"target_id": np.array(ids, str)}
    if any(labels := [target.label for target in seen]) or not seen:
        data["class_name"] = np.array(labels, str)
    return Detections(
        xyxy=np.array([t.box.xyxy for t in seen if t.box], np.float32).reshape(-1, 4),
        mask=np.stack(masks) if masks else None,
        confidence=np.array([target.score for target in seen], np.float32),
        class_id=np.array([(class_ids or {}).get(name, 0) for name in ids], int),
        tracker_id=np.array(list(map(int, ids)), int) if numbered else None,
        data=data,
    )
