"""`max_side`: a session's frames travel small, while its caller sees only the original pixels."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatrack._frames import Detection, Edit, MoveTarget, Numbers, Points, SetTarget
from gatrack._results import Result, Target
from gatrack.errors import InvalidFrameError, InvalidInputError
from gatrack.geometry import Box, Point
from gatrack.masks import RunLengths, mask_box

Size = tuple[int, int]


def check_max_side(max_side: int | None) -> None:
    if max_side is not None and not (isinstance(max_side, int) and max_side >= 32):
        raise InvalidInputError(f"max_side must be a whole number from 32, not {max_side}")


class Shrinker:
    def __init__(self, max_side: int) -> None:
        self.sent: Size | None = None
        """The size of the session's frames on the server."""
        self._original: Size | None = None
        self._max_side = max_side

    def shrink(self, pixels: NDArray[Any], edits: list[Edit]) -> tuple[NDArray[Any], list[Edit]]:
        """The pixels to send, the same array if it is small enough, and edits to match."""
        width, height = original = pixels.shape[1], pixels.shape[0]
        zoom = min(self._max_side / max(original), 1)
        sent = max(round(width * zoom), 1), max(round(height * zoom), 1)
        if (self._original or original, self.sent or sent) != (original, sent):
            raise InvalidFrameError(
                f"the frame is {width}x{height}, which is not the size of this session's frames"
            )
        self._original, self.sent = original, sent
        if sent == original:
            return pixels, edits
        colours = pixels[..., :3] if pixels.shape[2] > 1 else pixels[..., 0]
        small = np.atleast_3d(_resampled(colours, sent))
        return small, [_moved(edit, original, sent) for edit in edits]

    def shrink_detections(self, detections: list[Detection]) -> list[Detection]:
        """Those of a frame that has been shrunk."""
        assert self.sent and self._original
        across, down = self.sent[0] / self._original[0], self.sent[1] / self._original[1]
        return [replace(each, box=_scaled(Box(*each.box), across, down)) for each in detections]

    def restore(self, result: Result) -> Result:
        original, sent = self._original, self.sent
        if original is None or sent is None or original == sent:
            return result

        across, down = original[0] / sent[0], original[1] / sent[1]

        def enlarged(target: Target) -> Target:
            return replace(
                target,
                box=target.box and _scaled(target.box, across, down),
                run_lengths=target.run_lengths and _resized(target.run_lengths, original),
                velocity=Point(target.velocity.x * across, target.velocity.y * down),
                expected_box=target.expected_box and _scaled(target.expected_box, across, down),
                whole_box=target.whole_box and _scaled(target.whole_box, across, down),
            )

        return replace(result, targets={name: enlarged(t) for name, t in result.targets.items()})


def _moved(edit: Edit, original: Size, sent: Size) -> Edit:
    def point(at: Numbers) -> Point:
        return Point(at[0] * sent[0] / original[0], at[1] * sent[1] / original[1])

    if isinstance(edit, MoveTarget):
        return replace(edit, center=point(edit.center))
    if not isinstance(edit, SetTarget):
        return edit
    if isinstance(mark := edit.mark, RunLengths):
        mask_box(mark, *original)
        return replace(edit, mark=_resized(mark, sent))
    if isinstance(mark, Points):
        return replace(
            edit, mark=Points([*map(point, mark.positive)], [*map(point, mark.negative)])
        )
    return replace(edit, mark=_scaled(Box(*mark), sent[0] / original[0], sent[1] / original[1]))


def _resampled(pixels: NDArray[Any], size: Size) -> NDArray[Any]:
    import av  # It is slow to load, and most callers shrink nothing.

    layout = "bgr24" if pixels.ndim == 3 else "gray"
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), layout)
    return frame.reformat(*size, interpolation="AREA").to_ndarray()


def _scaled(box: Box, across: float, down: float) -> Box:
    return Box(box.x * across, box.y * down, box.width * across, box.height * down)


def _resized(mask: RunLengths, size: Size) -> RunLengths:
    shares = _resampled(mask.decode() * np.uint8(255), size)
    # A thin object covers less than half of any pixel, and must not vanish for that.
    return RunLengths.encode(np.asarray(shares > shares.max() // 2))
