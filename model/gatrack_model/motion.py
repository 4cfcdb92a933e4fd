"""Where to look for a target next, and when to call it lost. Plain geometry, with no tensors."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gatrack.geometry import Box, Point
from gatrack_model.crops import Window, search_side

# A target is lost below the first score. Regaining it takes more, and most of all far from where
# it was last seen, since a sweep of the frame meets many look-alikes.
LOSE_BELOW = 0.2
REGAIN_NEARBY_ABOVE = 0.35
REGAIN_AFAR_ABOVE = 0.6
# How much of a change in size is accepted in one frame, at a score of 1.
SIZE_RATE = 0.6
# Any motion would leave a smaller window. In a larger one, a 4 px target is too small to know.
MIN_WINDOW_SIDE = 24
MIN_TARGET_SIDE = 1.0
# The distance between the windows of a sweep, as a share of their side.
SWEEP_PITCH = 0.7


class FrameSize(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    def nearest(self, point: Point) -> Point:
        return Point(min(max(point.x, 0), self.width), min(max(point.y, 0), self.height))


@dataclass(frozen=True, slots=True)
class Search:
    """One look for a target."""

    window: Window
    prior: tuple[float, ...]
    """The expected centre and size in the crop; 1 if that centre means anything; 1 to adapt."""
    needed_score: float


@dataclass(frozen=True, slots=True)
class Motion:
    box: Box
    """Where the target was last seen. It may reach outside the frame."""
    score: float = 1.0
    lost: bool = False
    misses: int = 0
    """Fruitless searches since it was last seen or hinted at."""

    def visible_box(self, frame: FrameSize) -> Box | None:
        return None if self.lost else self.box.intersection(Box(0, 0, *frame))

    def window(self, crop_size: int) -> Window:
        side = max(search_side(self.box.width, self.box.height), MIN_WINDOW_SIDE)
        return Window(self.box.center, side, crop_size)

    def moved(self, center: Point, frame: FrameSize) -> "Motion":
        box = Box.from_center(frame.nearest(center), self.box.width, self.box.height)
        return replace(self, box=box, misses=0)

    def search(self, frame: FrameSize, crop_size: int) -> Search:
        """While lost, looks at the last known place alternate with a sweep outwards from it."""
        window = self.window(crop_size)
        size = self.box.width * window.zoom, self.box.height * window.zoom
        expected = (crop_size / 2, crop_size / 2, *size)
        if not self.lost:
            return Search(window, (*expected, 1, 1), LOSE_BELOW)
        sweeping = self.misses > 0 and self.misses % 2 == 0
        if sweeping and (center := _sweep(window, frame, self.misses // 2 - 1)):
            return Search(replace(window, center=center), (*expected, 0, 0), REGAIN_AFAR_ABOVE)
        return Search(window, (*expected, 1, 0), REGAIN_NEARBY_ABOVE)

    def after(self, search: Search, found: Box, score: float, frame: FrameSize) -> "Motion":
        """The motion once `search` has found its best box, in crop pixels."""
        found = search.window.to_frame(found)
        plausible = math.isfinite(sum(found) + score) and found.intersection(Box(0, 0, *frame))
        if not plausible or score < search.needed_score:
            return Motion(self.box, score if plausible else 0.0, lost=True, misses=self.misses + 1)
        rate = SIZE_RATE * score
        width, height = (
            min(max(old + rate * (new - old), MIN_TARGET_SIDE), limit)
            for old, new, limit in zip(self.box[2:], found[2:], frame, strict=True)
        )
        return Motion(Box.from_center(frame.nearest(found.center), width, height), score)


def _sweep(home: Window, frame: FrameSize, turn: int) -> Point | None:
    """The centre of the sweep's window on this turn, or None if `home` shows the whole frame."""
    pitch = home.side * SWEEP_PITCH
    columns, rows = math.ceil(frame.width / pitch), math.ceil(frame.height / pitch)
    if columns * rows == 1:
        return None
    width, height = frame.width / columns, frame.height / rows
    column = min(int(home.center.x / width), columns - 1)
    row = min(int(home.center.y / height), rows - 1)
    column, row = _nth_nearest_cell(column, row, columns, rows, turn % (columns * rows))
    return Point((column + 0.5) * width, (row + 0.5) * height)


def _nth_nearest_cell(column: int, row: int, columns: int, rows: int, n: int) -> tuple[int, int]:
    """Counts a grid's cells ring by ring from the given one, without listing the inner rings."""

    def square(radius: int) -> tuple[range, range]:
        return (
            range(max(column - radius, 0), min(column + radius + 1, columns)),
            range(max(row - radius, 0), min(row + radius + 1, rows)),
        )

    radius = inside = 0
    while (cells := math.prod(map(len, square(radius)))) <= n:
        radius, inside = radius + 1, cells
    xs, ys = square(radius)
    sides = [x for x in (column - radius, column + radius) if x in xs]
    ring = [(x, y) for y in ys for x in (xs if abs(y - row) == radius else sides)]
    return ring[n - inside]
