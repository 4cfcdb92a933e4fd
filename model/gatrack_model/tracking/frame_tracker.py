"""The algorithm for one frame: edit, mark, predict, search, search wider, decide.

`FrameTracker.track` is a generator. It yields crops for the network and is sent the answers, so
whoever drives it chooses where the network runs, and what shares its batches.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from gatrack import Box, Point, RunLengths, State, Target
from gatrack._frames import Edit
from gatrack.geometry import FrameSize
from gatrack.video import Pixels
from gatrack_model.formats.designs import CROP_SIZES
from gatrack_model.formats.thresholds import AccurateThresholds, SearchThresholds, Thresholds
from gatrack_model.tracking import sweep
from gatrack_model.tracking.crops import Window, search_side
from gatrack_model.tracking.edits import check_abilities, plan_edits
from gatrack_model.tracking.marks import Mark, Prompt

T = TypeVar("T")
Array = NDArray[Any]
Nodes = dict[str, Array]
"""What the node cache holds for one target: arrays of fixed shapes, by name."""

MIN_TARGET_SIDE = 1.0
TRACK = np.dtype(
    [
        ("box", float, 4),  # Where it was last seen, at its smoothed size: x, y, width, height.
        ("shown", float, 4),  # What this frame's result gives, before the frame's edge cuts it.
        ("move", float, 2),  # Its last move.
        ("score", float),
        ("lost", bool),
        ("misses", int),  # Fruitless searches since it was last seen or hinted at.
        ("padding", int, 3),  # For the published trackers, the colour beyond the frame.
    ]
)


class Prior(NamedTuple):
    """The columns of what a step is told beside its crop, in crop pixels."""

    center_x: float
    center_y: float
    width: float
    height: float
    locality: float  # 1 if the expected centre means anything, else 0.
    adapting: float  # 1 if the model may learn from this crop, else 0.
    frame_left: float
    frame_top: float
    frame_right: float
    frame_bottom: float
    zoom: float  # Crop pixels to one of the frame.


class Start(NamedTuple):
    """Asks the network to learn targets from their template crops."""

    crops: list[Pixels]
    prompts: list[Prompt]


class Step(NamedTuple):
    """Asks the network to find targets in their search crops."""

    crops: list[Pixels]
    priors: Array
    slots: list[int]


class Found(NamedTuple):
    """The network's answer, with a row for each crop."""

    boxes: Array  # Centre x, centre y, width and height in crop pixels, then the score.
    masks: list[Array]  # Logits over each crop, from a model that has masks.
    nodes: list[Nodes]  # From a start. A step's changes stay in the backend, staged.


Job = Generator[Start | Step, Found, T]
Cut = Callable[[list[Window]], list[Pixels]]
"""Gives the crops of some windows of the frame."""


class Plan(NamedTuple):
    """A session's targets once a frame's edits are applied."""

    ids: tuple[str, ...]
    tracks: Array
    marks: Mapping[int, Mark] = {}  # By row.


class Update(NamedTuple):
    """All that one frame changes. Nothing has changed until it is committed."""

    results: dict[str, Target]
    tracks: Array
    marked: dict[str, Nodes]
    staged: list[str]  # The targets whose last step the cache should keep.


@dataclass(frozen=True)
class Model:
    """What tracking needs to know of a model."""

    name: str
    digest: str
    family: str
    thresholds: Thresholds

    @cached_property
    def crop_size(self) -> int:
        return CROP_SIZES[self.family]

    @cached_property
    def masks(self) -> bool:
        """Whether it takes masks and clicks. Its boxes are then exact, but end with the crop."""
        return isinstance(self.thresholds, AccurateThresholds)

    @property
    def reports_loss(self) -> bool:
        return isinstance(self.thresholds, SearchThresholds)


class Search(NamedTuple):
    """Where to look for each of some targets."""

    centers: Array
    sides: Array
    needed: Array  # The score that counts as finding it.
    local: Array  # Whether it is expected at the centre.


class FrameTracker:
    """One session's targets, as rows of `TRACK`, and how they follow a frame.

    Below, `known` is some rows of `TRACK`. `seen` has a row for each of those with what its search
    found, in frame pixels: centre x, centre y, width, height and score.
    """

    def __init__(self, model: Model, size: FrameSize, masks: bool, max_targets: int) -> None:
        check_abilities(model.name, model.masks, (), masks)
        self.ids: tuple[str, ...] = ()
        self.tracks: Array = np.zeros(0, TRACK)
        self.model, self.size, self.masks = model, size, masks
        self._max_targets = max_targets
        self._limits = cast(SearchThresholds, model.thresholds)
        self._far_corner = np.array(size, float)

    def edit(self, edits: Sequence[Edit]) -> Plan:
        """Raises for a bad edit, before any work is spent on the frame."""
        if not edits:
            return Plan(self.ids, self.tracks)
        check_abilities(self.model.name, self.model.masks, edits, self.masks)
        planned = plan_edits(self.ids, edits, self.size, self._max_targets)
        rows = {name: row for row, name in enumerate(self.ids)}
        tracks, marks = np.zeros(len(planned), TRACK), {}
        for row, (name, change) in enumerate(planned.items()):
            if isinstance(change, Mark):
                marks[row] = change
                continue
            tracks[row] = self.tracks[rows[name]]
            if change is not None:
                tracks["box"][row] = Box.from_center(change, *tracks["box"][row, 2:])
                tracks["move"][row] = tracks["misses"][row] = 0
        return Plan(tuple(planned), tracks, marks)

    def track(self, plan: Plan, cut: Cut, slots: Mapping[str, int]) -> Job[Update]:
        """`slots` says where the node cache holds each target."""
        tracks, marked = plan.tracks, {}
        logits: dict[int, tuple[Window, Array]] = {}
        if plan.marks:
            tracks = tracks.copy()
            marked = yield from self._mark(plan, tracks, logits, cut)

        def find(rows: list[int], known: Array, search: Search) -> Job[Array]:
            windows, priors = self._windows(known, search), self._priors(known, search)
            found = yield Step(cut(windows), priors, [slots[plan.ids[row]] for row in rows])
            if self.masks:
                logits.update(zip(rows, zip(windows, found.masks, strict=True), strict=True))
            return self._in_frame(found.boxes, known, search)

        rows = [row for row in range(len(tracks)) if row not in plan.marks]
        for _ in range(self._searches_per_frame):
            if not rows:
                break
            known = tracks if len(rows) == len(tracks) else tracks.take(rows)
            search = self._predict(known)
            seen = yield from find(rows, known, search)
            if closer := self._confirm(known, search, seen):
                unsure, second = closer
                seen[unsure] = yield from find([rows[n] for n in unsure], known[unsure], second)
            known = self._decide(known, search, seen)
            tracks = _with_rows(tracks, rows, known)
            # Those that are lost now are searched for again, in a wider window.
            rows = [row for row, lost in zip(rows, known["lost"].tolist(), strict=True) if lost]

        results = self._results(plan, tracks, logits)
        staged = [name for name, target in results.items() if target.box and name not in marked]
        return Update(results, tracks, marked, staged)

    def commit(self, update: Update) -> None:
        self.ids, self.tracks = tuple(update.results), update.tracks

    def reduction(self, plan: Plan) -> int:
        """How many times smaller the frame may be decoded. No window is closer than its usual."""
        if plan.marks or not plan.ids:
            return 1
        side = min(self._sides(plan.tracks["box"][:, 2:]).tolist())
        return Window(Point(0, 0), side, self.model.crop_size).reduction

    def _mark(
        self, plan: Plan, tracks: Array, logits: dict[int, tuple[Window, Array]], cut: Cut
    ) -> Job[dict[str, Nodes]]:
        """Fills in the marked rows of `tracks` and `logits`, and gives their templates."""
        size, crop_size, marks = self.size, self.model.crop_size, dict(plan.marks)
        # Clicks have no size, so a first round finds one, in a wide view and closer ones.
        if clicked := {row: m.views(size, crop_size) for row, m in marks.items() if not m.box}:
            prompts = [marks[row].prompt(view, size) for row in clicked for view in clicked[row]]
            crops = cut([view for views in clicked.values() for view in views])
            found = yield Start(crops, prompts)
            boxes = iter(found.boxes.tolist())
            penalty = cast(AccurateThresholds, self._limits).closer_view_penalty
            for row, views in clicked.items():
                findings = [_finding(view, next(boxes)) for view in views]
                marks[row] = marks[row].sized(plan.ids[row], findings, penalty)

        views = [self._template_window(cast(Box, mark.box)) for mark in marks.values()]
        prompts = [
            mark.prompt(view, size) for mark, view in zip(marks.values(), views, strict=True)
        ]
        found = yield Start(crops := cut(views), prompts)
        for n, (row, mark) in enumerate(marks.items()):
            box = cast(Box, mark.box)
            if found.masks:
                logits[row] = views[n], found.masks[n]
            if mark.clicks:
                mark.check_clicks(plan.ids[row], *logits[row])
                # A caller's box stands, while one found for clicks is bettered by the closer view.
                box = _finding(views[n], found.boxes[n].tolist())[0].intersection(size.box) or box
            tracks[row] = self._first_track(box, crops[n])
        return {plan.ids[row]: nodes for row, nodes in zip(marks, found.nodes, strict=True)}

    def _predict(self, known: Array) -> Search:
        """A window around where each target should be. A lost one's is wider, and roams."""
        limits, boxes, lost = self._limits, known["box"], known["lost"]
        centers, sides = boxes[:, :2] + boxes[:, 2:] / 2, self._sides(boxes[:, 2:])
        if limits.momentum:
            centers += limits.momentum * known["move"]
        needed, local = np.full(len(known), limits.lose_below, float), ~lost
        for row in lost.nonzero()[0]:
            home, misses = Point(*centers[row].tolist()), int(known["misses"][row])
            away, sides[row] = sweep.window(home, float(sides[row]), misses, self.size, limits)
            centers[row], local[row] = away or home, not away
            needed[row] = limits.regain_afar_above if away else limits.regain_nearby_above
        return Search(centers, sides, needed, local)

    def _confirm(self, known: Array, search: Search, seen: Array) -> tuple[Array, Search] | None:
        """The rows whose window showed something from afar or cut it off, and a better window."""
        if not (self.model.masks or any(known["lost"].tolist())):
            return None
        centers, sizes, usual = seen[:, :2], seen[:, 2:4], known["box"][:, 2:]
        cut_off = np.zeros(len(known), bool)
        if self.model.masks:
            half, pixel = search.sides[:, None] / 2, search.sides[:, None] / self.model.crop_size
            for sign, frame_edge in (-1, 0), (1, self._far_corner):
                edges = centers + sign * sizes / 2
                # A mask ends on whole pixels, so rounding must not decide at exactly one.
                at_window_edge = half - np.abs(edges - search.centers) <= 1.001 * pixel
                # At the frame's own edge there is no more to see.
                cut_off |= (at_window_edge & (sign * (frame_edge - edges) > 1.001 * pixel)).any(1)
        promising = self._is_inside(seen) & (seen[:, 4] >= self._limits.confirm_above)
        if not len(rows := (promising & (cut_off | known["lost"])).nonzero()[0]):
            return None
        sides = self._sides(np.where(cut_off[:, None], np.maximum(usual, sizes), usual)[rows])
        return rows, Search(centers[rows], sides, search.needed[rows], np.ones(len(rows), bool))

    def _decide(self, known: Array, search: Search, seen: Array) -> Array:
        """The tracks once each search is believed or not."""
        centers, sizes, scores = seen[:, :2], seen[:, 2:4], seen[:, 4:]
        before, far_corner = known["box"], self._far_corner
        after, usual = np.zeros(len(known), TRACK), before[:, 2:]
        if self.model.masks:
            after["shown"] = np.hstack([centers - sizes / 2, sizes])
            # A target that is leaving the frame shows less of itself, but gets no smaller.
            gaps = np.minimum(centers, far_corner - centers) - sizes / 2
            leaving = gaps.min(1, keepdims=True) < sizes.max(1, keepdims=True) / 20
            sizes = np.where(leaving, np.maximum(usual, sizes), sizes)
        sizes = usual + self._limits.size_rate * scores * (sizes - usual)
        sizes = np.minimum(np.maximum(sizes, MIN_TARGET_SIDE), far_corner)
        centers = np.minimum(np.maximum(centers, 0), far_corner)
        after["box"] = np.concatenate([centers - sizes / 2, sizes], 1)
        after["move"] = centers - (before[:, :2] + usual / 2)
        if not self.model.masks:
            after["shown"] = after["box"]

        inside = self._is_inside(seen)
        after["score"] = seen[:, 4] * inside
        after["lost"] = lost = ~inside | (seen[:, 4] < search.needed)
        if any(lost.tolist()) or any(known["lost"].tolist()):
            after["move"][lost | known["lost"]] = 0
            after["box"][lost], after["misses"][lost] = before[lost], known["misses"][lost] + 1
        return after

    def _results(
        self, plan: Plan, tracks: Array, logits: dict[int, tuple[Window, Array]]
    ) -> dict[str, Target]:
        results = {}
        boxes, scores = self._visible(tracks["shown"]).tolist(), tracks["score"].tolist()
        for row, (name, lost) in enumerate(zip(plan.ids, tracks["lost"].tolist(), strict=True)):
            if lost:
                results[name] = Target(name, None, scores[row], State.LOST)
                continue
            box = Box._make(boxes[row])
            mask: RunLengths | None = None
            if self.masks:
                window, values = logits[row]
                given = plan.marks[row].mask if row in plan.marks else None
                mask = given or window.paste(values, box, *self.size)
            results[name] = Target(name, box, scores[row], State.TRACKING, mask)
        return results

    # The geometry that those steps share. The published trackers bring some of their own.

    @property
    def _searches_per_frame(self) -> int:
        return self._limits.searches_per_frame

    def _template_window(self, box: Box) -> Window:
        return Window(box.center, self._sides(np.array([box[2:]])).item(), self.model.crop_size)

    def _first_track(self, box: Box, crop: Pixels) -> Array:
        track = np.zeros((), TRACK)
        track["box"], track["shown"], track["score"] = box, box, 1
        return track

    def _sides(self, sizes: Array) -> Array:
        """Of the usual windows around targets of these sizes."""
        sides: Array = self._limits.context * search_side(sizes[:, 0], sizes[:, 1])
        if self.model.masks:
            # Padding around a large target would only make its mask coarser.
            sides = np.minimum(sides, np.maximum(max(self.size), 1.5 * sizes.max(1)))
        return np.maximum(sides, self._limits.min_window_side)

    def _windows(self, known: Array, search: Search) -> list[Window]:
        places = zip(search.centers.tolist(), search.sides.tolist(), strict=True)
        return [Window(Point(x, y), side, self.model.crop_size) for (x, y), side in places]

    def _priors(self, known: Array, search: Search) -> Array:
        middle, zoom = self.model.crop_size / 2, self.model.crop_size / search.sides[:, None]
        priors = np.empty((len(known), len(Prior._fields)), np.float32)
        priors[:, :2], priors[:, 2:4] = middle, known["box"][:, 2:] * zoom
        priors[:, 4], priors[:, 5], priors[:, 10:] = search.local, ~known["lost"], zoom
        priors[:, 6:8] = origin = middle - search.centers * zoom
        priors[:, 8:10] = origin + self._far_corner * zoom
        return priors

    def _in_frame(self, boxes: Array, known: Array, search: Search) -> Array:
        """The network's boxes in frame pixels. One that is not finite becomes empty."""
        seen, crop_size = boxes.astype(float), self.model.crop_size
        if not (finite := np.isfinite(seen)).all():
            seen[~finite.all(1)] = 0
        seen[:, :2] -= crop_size / 2
        seen[:, :4] *= search.sides[:, None] / crop_size
        seen[:, :2] += search.centers
        return seen

    def _is_inside(self, seen: Array) -> Array:
        """Whether each box has any area in the frame."""
        centers, halves = seen[:, :2], seen[:, 2:4] / 2
        spans = np.minimum(centers + halves, self._far_corner) > np.maximum(centers - halves, 0)
        return cast(Array, spans[:, 0] & spans[:, 1])

    def _visible(self, boxes: Array) -> Array:
        near = np.maximum(boxes[:, :2], 0)
        far = np.minimum(boxes[:, :2] + boxes[:, 2:], self._far_corner)
        return np.concatenate([near, far - near], 1)


def _with_rows(tracks: Array, rows: list[int], values: Array) -> Array:
    if len(rows) == len(tracks):
        return values
    (tracks := tracks.copy())[rows] = values
    return tracks


def _finding(window: Window, row: list[float]) -> tuple[Box, float]:
    x, y, width, height, score = row
    return window.to_frame(Box.from_center(Point(x, y), width, height)), score
