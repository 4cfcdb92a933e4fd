"""How a caller marks an object, and the crops that a model learns it from."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gatrack.errors import InvalidBoxError
from gatrack.geometry import Box, FrameSize, Point
from gatrack.masks import RunLengths
from gatrack.video import Pixels
from gatrack_model.tracking.crops import Window

# Each view of a click is this much closer than the one before, down to this side in pixels.
_ZOOM_STEP = 2.5
_MIN_VIEW_SIDE = 64
_CLICK_REACH_CELLS = 3
_MIN_SHOWN_SHARE = 0.35


class Click(NamedTuple):
    position: Point
    on_object: bool


class Prompt(NamedTuple):
    """A mark in crop pixels."""

    frame: Box
    box: Box | None
    clicks: tuple[Click, ...] = ()
    mask: NDArray[np.float32] | None = None
    """From 0 to 1, of the crop's size."""


@dataclass(frozen=True)
class Mark:
    """A box, a mask with the box around it, or clicks, which have no box until `sized`."""

    box: Box | None = None
    clicks: tuple[Click, ...] = ()
    mask: RunLengths | None = None
    given: Box | None = None
    """A caller's box before the frame's edge cut it."""

    @property
    def is_whole(self) -> bool:
        """Whether enough of the box as given shows for it to tell the whole shape."""
        return bool(self.box and self.given and self.box.area >= _MIN_SHOWN_SHARE * self.given.area)

    def uncut(self) -> "Mark":
        return replace(self, box=self.given) if self.is_whole else self

    def views(self, frame: FrameSize, crop_size: int) -> list[Window]:
        """For clicks, which have no size: a window on the whole frame, and closer ones."""
        # The margin keeps an object that the frame cuts off from looking cut off by the view.
        side = 1.06 * max(frame)
        views = [Window(Point(frame.width / 2, frame.height / 2), side, crop_size)]
        points = np.array(self._positives())
        span = Box.from_xyxy(*points.min(0), *points.max(0))
        while (side := side / _ZOOM_STEP) >= max(_MIN_VIEW_SIDE, 1.5 * max(span[2:])):
            views.append(Window(span.center, side, crop_size))
        return views

    def sized(self, name: str, findings: list[tuple[Box, float]], penalty: float) -> "Mark":
        """These clicks with the best box that their views found. Each closer one pays `penalty`."""
        if not (findings := [(box, score) for box, score in findings if box.area]):
            raise InvalidBoxError(f"target {name!r}: no object was found at its points; try a box")
        merits = [score - penalty * i for i, (_, score) in enumerate(findings)]
        best = findings[int(np.argmax(merits))][0]
        points = np.array([*np.reshape(best.xyxy, (2, 2)), *self._positives()])
        return replace(self, box=Box.from_xyxy(*points.min(0), *points.max(0)))

    def check_clicks(self, name: str, view: Window, logits: NDArray[np.float32]) -> None:
        """Raises if a click on the object lies more than a few cells from the view's mask."""
        cells = np.argwhere(logits > 0)[:, ::-1] + 0.5
        pixels = np.add(view.corner, cells * (view.side / len(logits)))
        reach = _CLICK_REACH_CELLS * view.side / len(logits)
        for point in self._positives():
            if not (np.abs(pixels - point).max(1) <= reach).any():
                raise InvalidBoxError(
                    f"target {name!r}: no one object was found under its points, as "
                    f"({point.x:g}, {point.y:g}) is left out; try other points, or a box"
                )

    def _positives(self) -> list[Point]:
        return [click.position for click in self.clicks if click.on_object]

    def prompt(self, view: Window, frame: FrameSize) -> Prompt:
        clicks = tuple(
            Click(view.to_crop(Box(*click.position, 0, 0)).center, click.on_object)
            for click in self.clicks
        )
        return Prompt(
            view.to_crop(frame.box),
            self.box and view.to_crop(self.box),
            tuple(c for c in clicks if min(c.position) >= 0 and max(c.position) <= view.crop_size),
            self._mask_in(view),
        )

    def _mask_in(self, view: Window) -> NDArray[np.float32] | None:
        if self.mask is None or self.box is None:
            return None
        left, _, right, _ = map(round, self.box.xyxy)
        columns: Pixels = self.mask.decode(left, right).view(np.uint8) * np.uint8(255)
        shifted = replace(view, center=Point(view.center.x - left, view.center.y))
        return np.asarray(shifted.cut(columns, padding=(0,)) / 255, np.float32)
