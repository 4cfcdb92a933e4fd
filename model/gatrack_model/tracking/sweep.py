"""Where to search for a lost target: its last place, by turns with a sweep outwards from there."""

import math

from gatrack.geometry import FrameSize, Point
from gatrack_model.formats.thresholds import FastThresholds, SearchThresholds


def searches(unseen: int, limits: SearchThresholds) -> int:
    """How many a frame gets. The longer a target is gone, the less likely it is to come back."""
    if not isinstance(limits, FastThresholds) or unseen <= limits.eager_frames:
        return limits.searches_per_frame
    return 1 if unseen <= 5 * limits.eager_frames else unseen % 2


def window(
    home: Point, usual: list[float], misses: int, frame: FrameSize, limits: SearchThresholds
) -> tuple[Point | None, list[float]]:
    """The centre of the next window, which is None for `home`, and its width and height."""
    widening = 1 + (limits.lost_widening - 1) * min(misses / limits.widening_searches, 1)
    sides = [min(side * widening, max(side, *frame)) for side in usual]
    turns = misses - 1 - limits.widening_searches
    returns, sweeps = divmod(max(turns, 0), limits.sweeps_per_return + 1)
    pitches = (side * limits.sweep_pitch for side in sides)
    columns, rows = (math.ceil(whole / pitch) for whole, pitch in zip(frame, pitches, strict=True))
    if not sweeps or columns * rows == 1:
        return None, sides
    turn = returns * limits.sweeps_per_return + sweeps - 1
    width, height = frame.width / columns, frame.height / rows
    column, row = min(int(home.x / width), columns - 1), min(int(home.y / height), rows - 1)
    column, row = _nth_nearest_cell(column, row, columns, rows, turn % (columns * rows))
    return Point((column + 0.5) * width, (row + 0.5) * height), sides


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
