"""`max_side`: a session's frames travel small, while its caller sees only the original pixels."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from gatrack._results import Result, Target
from gatrack.errors import InvalidFrameError
from gatrack.geometry import Box
from gatrack.masks import RunLengths, mask_box
from gatrack.v1 import tracker_pb2 as pb

Size = tuple[int, int]


class Shrinker:
    def __init__(self, max_side: int) -> None:
        self.sent: Size | None = None
        """The size of the session's frames on the server."""
        self._original: Size | None = None
        self._max_side = max_side

    def shrink(self, pixels: NDArray[Any], frame: pb.Frame) -> NDArray[Any]:
        """The pixels to send. The edits of `frame` are moved to match."""
        width, height = original = pixels.shape[1], pixels.shape[0]
        zoom = min(self._max_side / max(original), 1)
        sent = max(round(width * zoom), 1), max(round(height * zoom), 1)
        if (self._original or original, self.sent or sent) != (original, sent):
            raise InvalidFrameError(
                f"the frame is {width}x{height}, which is not the size of this session's frames"
            )
        self._original, self.sent = original, sent
        if sent == original:
            return pixels
        across, down = sent[0] / width, sent[1] / height
        for edit in frame.edits:
            mark = edit.set
            if mark.HasField("box"):
                box = Box(mark.box.x, mark.box.y, mark.box.width, mark.box.height)
                mark.box.CopyFrom(pb.Box(**_scaled(box, across, down)._asdict()))
            elif mark.HasField("mask"):
                given = RunLengths(mark.mask.width, mark.mask.height, tuple(mark.mask.counts))
                mask_box(given, width, height)
                counts = _resized(given, sent).counts
                mark.mask.CopyFrom(pb.Mask(width=sent[0], height=sent[1], counts=counts))
            centers = [edit.move.center] * edit.HasField("move")
            for point in *mark.points.positive, *mark.points.negative, *centers:
                point.x, point.y = point.x * sent[0] / width, point.y * sent[1] / height
        return cv2.resize(pixels, sent, interpolation=cv2.INTER_AREA)

    def restore(self, result: Result) -> Result:
        original, sent = self._original, self.sent
        if original is None or sent is None or original == sent:
            return result

        def enlarged(target: Target) -> Target:
            box = target.box and _scaled(target.box, original[0] / sent[0], original[1] / sent[1])
            mask = target.run_lengths and _resized(target.run_lengths, original)
            return replace(target, box=box, run_lengths=mask)

        return replace(result, targets={name: enlarged(t) for name, t in result.targets.items()})


def _scaled(box: Box, across: float, down: float) -> Box:
    return Box(box.x * across, box.y * down, box.width * across, box.height * down)


def _resized(mask: RunLengths, size: Size) -> RunLengths:
    method = cv2.INTER_AREA if size[0] < mask.width else cv2.INTER_LINEAR
    shares = cv2.resize(mask.decode() * np.uint8(255), size, interpolation=method)
    # A thin object covers less than half of any pixel, and must not vanish for that.
    return RunLengths.encode(np.asarray(shares > shares.max() // 2))
