"""Where to look for a target next, and when to call it lost. Plain geometry, with no tensors."""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from gatrack.geometry import Box, Point
from gatrack.video import Pixels
from gatrack_model.tracking.crops import Window, search_side

MIN_TARGET_SIDE = 1.0


class Steering(Protocol):
    """How one model's targets are cropped and moved."""

    @property
    def crop_size(self) -> int: ...

    def first_window(self, box: Box, frame: "FrameSize") -> Window:
        """Around a marked box."""

    def first_motion(self, box: Box, crop: Pixels) -> "Motion":
        """`crop` is that of the first window."""

    def window(self, motion: "Motion", frame: "FrameSize") -> Window:
        """No look of the pursuit is closer than this."""

    def pursuit(self, motion: "Motion", frame: "FrameSize") -> "Pursuit": ...

    def reported(self, motion: "Motion", frame: "FrameSize") -> Box | None: ...


@dataclass(frozen=True)
class Rules:
    """The steering of a model that can lose its target, and search for it again."""

    crop_size: int
    min_window_side: float
    """Any motion leaves a window that is too small; in a large one, a 4 px target is not known."""
    lose_below: float
    regain_nearby_above: float
    regain_afar_above: float
    """The highest of the three scores, since a sweep of the frame meets many look-alikes."""
    second_look_above: float
    """From this score on, what a wide or cut-off view shows is cropped again, at its best size."""
    size_rate: float
    """How much of a change in size is expected to last, at a score of 1."""
    context: float = 1
    """The window's side, as a share of `search_side`."""
    momentum: float = 0
    """How much of the last move is expected again."""
    lost_widening: float = 1
    """How many times as wide the windows get while a target is lost."""
    widening_searches: int = 1
    """Searches that the widening takes. Most losses are brief, so the sweep waits for them."""
    sweeps_per_return: int = 1
    """Windows of the sweep between two looks at the last known place."""
    sweep_pitch: float = 0.7
    """The distance between the windows of a sweep, as a share of their side."""
    searches_per_frame: int = 1
    """The most that one frame gets. Each may take a second look."""
    outlines: bool = False
    """Whether boxes come from masks: they are exact, but end where the crop does."""

    def first_window(self, box: Box, frame: "FrameSize") -> Window:
        return Motion(box).window(frame, self)

    def first_motion(self, box: Box, crop: Pixels) -> "Motion":
        return Motion(box)

    def window(self, motion: "Motion", frame: "FrameSize") -> Window:
        return motion.window(frame, self)

    def pursuit(self, motion: "Motion", frame: "FrameSize") -> "Pursuit":
        return motion.pursuit(frame, self)

    def reported(self, motion: "Motion", frame: "FrameSize") -> Box | None:
        return motion.visible_box(frame)


class FrameSize(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def box(self) -> Box:
        return Box(0, 0, *self)

    def nearest(self, point: Point) -> Point:
        return Point(min(max(point.x, 0), self.width), min(max(point.y, 0), self.height))


class Prior(NamedTuple):
    """What a step is told beside its crop, in crop pixels."""

    center_x: float
    center_y: float
    width: float
    height: float
    locality: float
    """1 if the expected centre means anything, else 0."""
    adapting: float
    """1 if the model may learn from this crop, else 0."""
    frame_left: float
    frame_top: float
    frame_right: float
    frame_bottom: float
    zoom: float
    """Crop pixels to one of the frame."""


@dataclass(frozen=True, slots=True)
class Search:
    """One look for a target."""

    window: Window
    prior: Prior
    needed_score: float


Pursuit = Generator[Search, tuple[Box, float], "Motion"]
"""One frame's looks for a target. It is sent each one's best box, in crop pixels, and score."""


@dataclass(frozen=True, slots=True)
class Motion:
    box: Box
    """Where the target was last seen, at its smoothed size. It may reach outside the frame."""
    score: float = 1.0
    lost: bool = False
    misses: int = 0
    """Fruitless searches since it was last seen or hinted at."""
    move: tuple[float, float] = (0, 0)
    exact_box: Box | None = None
    """What is reported, where that is not `box`."""
    padding: tuple[int, ...] | None = None
    """The colour beyond the frame, for a model that takes it from the first frame."""

    def visible_box(self, frame: FrameSize) -> Box | None:
        return None if self.lost else (self.exact_box or self.box).intersection(frame.box)

    def window(self, frame: FrameSize, rules: Rules) -> Window:
        side = rules.context * search_side(self.box.width, self.box.height)
        if rules.outlines:
            # Padding around a large target would only make its mask coarser.
            side = min(side, max(*frame, 1.5 * self.box.width, 1.5 * self.box.height))
        (x, y), (dx, dy) = self.box.center, self.move
        center = Point(x + rules.momentum * dx, y + rules.momentum * dy)
        return Window(center, max(side, rules.min_window_side), rules.crop_size)

    def moved(self, center: Point, frame: FrameSize) -> "Motion":
        box = Box.from_center(frame.nearest(center), self.box.width, self.box.height)
        return Motion(box, self.score, self.lost, padding=self.padding)

    def pursuit(self, frame: FrameSize, rules: Rules) -> Pursuit:
        motion = self
        for _ in range(rules.searches_per_frame):
            search = motion.search(frame, rules)
            found, score = yield search
            if second := motion.second_look(search, found, score, frame, rules):
                search = second
                found, score = yield search
            motion = motion.after(search, found, score, frame, rules)
            if not motion.lost:
                break
        return motion

    def search(self, frame: FrameSize, rules: Rules) -> Search:
        """While lost, looks at the last known place alternate with a sweep outwards from it."""
        home = self.window(frame, rules)
        if not self.lost:
            return self._look(home, frame, rules.lose_below)
        widening = 1 + (rules.lost_widening - 1) * min(self.misses / rules.widening_searches, 1)
        wide = replace(home, side=min(home.side * widening, max(home.side, *frame)))
        turns = self.misses - 1 - rules.widening_searches
        returns, sweeps = divmod(max(turns, 0), rules.sweeps_per_return + 1)
        turn = returns * rules.sweeps_per_return + sweeps - 1
        if sweeps and (center := _sweep(wide, rules.sweep_pitch, frame, turn)):
            window = replace(wide, center=center)
            return self._look(window, frame, rules.regain_afar_above, local=False)
        return self._look(wide, frame, rules.regain_nearby_above)

    def second_look(
        self, search: Search, found: Box, score: float, frame: FrameSize, rules: Rules
    ) -> Search | None:
        """Another look at the same frame, if the crop cut the mask off or showed it from afar."""
        if not self._is_plausible(search, found, score, frame):
            return None
        seen = search.window.to_frame(found)
        # At the frame's own edge there is no more to see.
        edges = zip((1, 1, -1, -1), found.xyxy, search.prior[6:10], strict=True)
        cut_off = rules.outlines and any(
            min(edge, rules.crop_size - edge) <= 1 and sign * (edge - limit) > 1
            for sign, edge, limit in edges
        )
        if score < rules.second_look_above or not (cut_off or self.lost):
            return None
        sizes = map(max, self.box[2:], seen[2:]) if cut_off else self.box[2:]
        window = Motion(Box.from_center(seen.center, *sizes)).window(frame, rules)
        return self._look(window, frame, search.needed_score)

    def after(
        self, search: Search, found: Box, score: float, frame: FrameSize, rules: Rules
    ) -> "Motion":
        """The motion once `search` has found its best box, in crop pixels."""
        plausible = self._is_plausible(search, found, score, frame)
        if not plausible or score < search.needed_score:
            return Motion(self.box, score if plausible else 0.0, lost=True, misses=self.misses + 1)
        found = search.window.to_frame(found)
        rate = rules.size_rate * score
        # A target that is leaving the frame shows less of itself, but gets no smaller.
        leaving = rules.outlines and _reaches_edge(found, frame)
        sizes = map(max, self.box[2:], found[2:]) if leaving else found[2:]
        width, height = (
            min(max(old + rate * (new - old), MIN_TARGET_SIDE), limit)
            for old, new, limit in zip(self.box[2:], sizes, frame, strict=True)
        )
        center, before = frame.nearest(found.center), self.box.center
        return Motion(
            Box.from_center(center, width, height),
            score,
            move=(0, 0) if self.lost else (center.x - before.x, center.y - before.y),
            exact_box=found if rules.outlines else None,
        )

    def _look(self, window: Window, frame: FrameSize, needed: float, local: bool = True) -> Search:
        middle = window.crop_size / 2
        size = self.box.width * window.zoom, self.box.height * window.zoom
        edges = window.to_crop(frame.box).xyxy
        prior = Prior(middle, middle, *size, local, not self.lost, *edges, window.zoom)
        return Search(window, prior, needed)

    @staticmethod
    def _is_plausible(search: Search, found: Box, score: float, frame: FrameSize) -> bool:
        inside = search.window.to_frame(found).intersection(frame.box)
        return math.isfinite(sum(found) + score) and inside is not None


def _reaches_edge(box: Box, frame: FrameSize) -> bool:
    left, top, right, bottom = box.xyxy
    margin = max(box.width, box.height) / 20
    return min(left, top, frame.width - right, frame.height - bottom) < margin


def _sweep(home: Window, spacing: float, frame: FrameSize, turn: int) -> Point | None:
    """The centre of the sweep's window on this turn, or None if `home` shows the whole frame."""
    pitch = home.side * spacing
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
