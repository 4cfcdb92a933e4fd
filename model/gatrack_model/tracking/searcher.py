"""How a model learns a target from its mark, and searches a frame for it. This is `fast`'s way.

`known` is some rows of `TRACK`. `seen` has a row for each of those with what its search found, in
frame pixels: centre x, centre y, width, height and score.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from gatrack import Box, Point
from gatrack.geometry import FrameSize
from gatrack.video import Pixels
from gatrack_model.formats.thresholds import AccurateThresholds, FastThresholds
from gatrack_model.tracking import (
    lifetimes,
    motion,
    sweep,
)
from gatrack_model.tracking.crops import Window, search_side, stretch_for
from gatrack_model.tracking.marks import Mark
from gatrack_model.tracking.overlaps import crowding, ious, shares
from gatrack_model.tracking.values import (
    Array,
    Cut,
    Job,
    Model,
    Nodes,
    Prior,
    Start,
    Step,
    blank_tracks,
)

MIN_TARGET_SIDE = 1.0
# In a corner, a target whose visible sides shrink faster than this is leaving, and not receding.
_LEAST_RATIO_A_FRAME = 0.92


class Search(NamedTuple):
    """Where to look for each of some targets."""

    centers: Array
    sides: Array  # Of each window: its width and height.
    sizes: Array  # What the target is expected to measure.
    needed: Array  # The score that counts as finding it.
    local: Array  # Whether it is expected at the centre.
    wide: Array  # Whether the window is one of the sweep for a lost target.


@dataclass
class Work:
    """One frame's pixels and slots, and what the network has made of it so far, by target."""

    cut: Cut
    slots: Mapping[str, int]
    marked: dict[str, Nodes] = field(default_factory=dict)
    searched: list[str] = field(default_factory=list)
    logits: dict[str, tuple[Window, Array]] = field(default_factory=dict)


class Searcher:
    def __init__(self, model: Model, size: FrameSize, masks: bool) -> None:
        self.model, self.size, self.masks = model, size, masks
        self._limits = cast(FastThresholds, model.thresholds)
        self._far_corner = np.array(size, float)
        self._is_fast = model.family == "fast"
        self._adapt_every = self._limits.adapt_every if self._is_fast else 1

    def reduction(self, tracks: Array) -> int:
        """How many times smaller the frame may be decoded, for windows of the usual size."""
        side = self._sides(tracks["box"][:, 2:]).min()
        return Window(Point(0, 0), side, self.model.crop_size).reduction

    def mark(self, work: Work, marks: dict[str, Mark]) -> Job[Array]:
        """Learns the targets' templates, and gives their first tracks."""
        size, crop_size = self.size, self.model.crop_size
        marks = {name: mark.uncut() if self._is_fast else mark for name, mark in marks.items()}
        # Clicks have no size, so a first round finds one, in a wide view and closer ones.
        if clicked := {name: m.views(size, crop_size) for name, m in marks.items() if not m.box}:
            prompts = [marks[name].prompt(view, size) for name in clicked for view in clicked[name]]
            crops = work.cut([view for views in clicked.values() for view in views])
            found = yield Start(crops, prompts)
            boxes = iter(found.boxes.tolist())
            penalty = cast(AccurateThresholds, self._limits).closer_view_penalty
            for name, views in clicked.items():
                findings = [_finding(view, next(boxes)) for view in views]
                marks[name] = marks[name].sized(name, findings, penalty)

        views = [self._template_window(cast(Box, mark.box)) for mark in marks.values()]
        prompts = [
            mark.prompt(view, size) for mark, view in zip(marks.values(), views, strict=True)
        ]
        found = yield Start(crops := work.cut(views), prompts)
        work.marked.update(zip(marks, found.nodes, strict=True))
        tracks = blank_tracks(len(marks))
        for n, (name, mark) in enumerate(marks.items()):
            box = cast(Box, mark.box)
            if found.masks:
                work.logits[name] = views[n], found.masks[n]
            if mark.clicks:
                mark.check_clicks(name, *work.logits[name])
                # A caller's box stands, while one found for clicks is bettered by the closer view.
                box = _finding(views[n], found.boxes[n].tolist())[0].intersection(size.box) or box
            tracks[n] = self._first_track(box, crops[n])
        return tracks

    def search(self, work: Work, ids: Sequence[str], tracks: Array, rows: list[int]) -> Job[None]:
        """Updates these rows. Those that are lost are searched for again, in a wider window."""
        crowded = crowding(tracks) if any(tracks["detected"].tolist()) else None
        for turn in count():
            if not (rows := self._due(tracks, rows, turn)):
                break
            known, names = tracks.take(rows), [ids[row] for row in rows]
            search = self._predict(known, turn)
            seen = yield from self._find(work, names, known, search)
            if closer := self._confirm(known, search, seen):
                unsure, second = closer
                names_again = [names[n] for n in unsure]
                seen[unsure] = yield from self._find(work, names_again, known[unsure], second)
                search.sizes[unsure], search.needed[unsure] = second.sizes, second.needed
            after = self._decide(known, search, seen)
            tracks[rows] = after if crowded is None else self._steadied(known, after, crowded[rows])
            work.searched += [] if turn else names

    def likeness(
        self, work: Work, names: list[str], tracks: Array, rows: list[int], boxes: Array
    ) -> Job[Array]:
        """Each is searched for as if it were lost, so that only its appearance counts."""
        known, sizes, yes = tracks.take(rows), boxes[:, 2:], np.ones(len(rows), bool)
        known["lost"] = True
        search = Search(boxes[:, :2] + sizes / 2, self._sides(sizes), sizes, yes, yes, ~yes)
        seen = yield from self._find(work, [names[row] for row in rows], known, search)
        seen[:, :2] -= seen[:, 2:4] / 2
        return seen[:, 4] * (np.diag(ious(seen[:, :4], boxes)) > 0.5)

    def _find(self, work: Work, names: list[str], known: Array, search: Search) -> Job[Array]:
        windows, priors = self._windows(known, search), self._priors(known, search)
        found = yield Step(work.cut(windows), priors, [work.slots[name] for name in names])
        if self.masks:
            work.logits.update(zip(names, zip(windows, found.masks, strict=True), strict=True))
        return self._in_frame(found.boxes, search)

    def _due(self, tracks: Array, rows: list[int], turn: int) -> list[int]:
        """Those of the rows that get this search of the frame."""
        lost = tracks["lost"].tolist()
        return [n for n in rows if turn < (self._searches_for(tracks[n]) if lost[n] else 1)]

    def _predict(self, known: Array, turn: int) -> Search:
        """A window around where each target should be. A lost one's is wider, and roams."""
        limits, sizes, lost = self._limits, known["box"][:, 2:].copy(), known["lost"]
        centers, sides = self._usual_windows(known)
        needed = np.where(lost, limits.regain_nearby_above, limits.lose_below)
        if any(detected := known["detected"].tolist()):
            # Once it is hidden, or the detector has missed it, the network must be sure.
            doubted = detected & (lost | (known["undetected"] > 0))
            needed[doubted] = limits.regain_afar_above
        local, wide = np.ones(len(known), bool), lost.copy()
        for row in lost.nonzero()[0]:
            # What hides a target mostly passes soon, so each frame first looks closely there.
            is_fresh = known["unseen"][row] <= limits.waiting_frames
            if known["detected"][row] or (is_fresh and not turn):
                wide[row] = False
                continue
            home, misses = Point(*centers[row].tolist()), int(known["misses"][row])
            away, sides[row] = sweep.window(home, sides[row].tolist(), misses, self.size, limits)
            if away:
                centers[row], needed[row], local[row] = away, limits.regain_afar_above, False
        return Search(centers, sides, sizes, needed, local, wide)

    def _confirm(self, known: Array, search: Search, seen: Array) -> tuple[Array, Search] | None:
        """The rows whose window showed something from afar or cut it off, and a better window."""
        cut_off = self._is_cut_off(search, seen)
        if not (unsure := cut_off | search.wide).any():
            return None
        promising = self._is_inside(seen) & (seen[:, 4] >= self._limits.confirm_above)
        if not len(rows := (unsure & promising).nonzero()[0]):
            return None
        first = Search(*(column[rows] for column in search))
        return rows, self._closer(known[rows], first, seen[rows], cut_off[rows])

    def _decide(self, known: Array, search: Search, seen: Array) -> Array:
        """The tracks once each search is believed or not."""
        after, inside = known.copy(), self._is_inside(seen)
        after["box"], after["shown"] = self._settled(search.sizes, seen)
        after["score"], after["misses"] = seen[:, 4] * inside, 0
        doubt = known["doubt"] + (self._limits.doubt_below - seen[:, 4])
        after["doubt"] = np.maximum(doubt, 0) * ~known["lost"]
        after["lost"] = lost = ~inside | (seen[:, 4] < search.needed) | self._is_doubted(after)
        if lost.any():
            after["box"][lost] = known["box"][lost]
            after["misses"] = lost * (known["misses"] + (search.wide | ~known["lost"]))
        return after

    def _is_doubted(self, tracks: Array) -> Array | bool:
        """A change of looks lowers the score briefly, and a box on something else for good."""
        if not any(tracks["doubt"].tolist()):
            return False
        # The less of a target is in the frame, the likelier it is to have left.
        in_frame = shares(tracks["box"], np.array([self.size.box]))[:, 0]
        return cast(Array, tracks["doubt"] > self._limits.most_doubt * in_frame**2)

    def _steadied(self, known: Array, after: Array, crowded: Array) -> Array:
        """A detected target keeps to its course, unless the network is sure of it in clear view."""
        rows, unsure = known["detected"] & ~after["lost"], self._limits.regain_nearby_above
        trust = ((after["score"] - unsure) / (1 - unsure)).clip(0) * (1 - crowded)
        expected = motion.expected_boxes(known)
        boxes = expected + trust[:, None] * (after["box"] - expected)
        after["box"][rows] = after["shown"][rows] = boxes[rows]
        after["lost"] |= (self.visible(after["shown"])[:, 2:] <= 0).any(1)
        return after

    # The geometry that those steps share. The other families bring some of their own.

    def _searches_for(self, track: Array) -> int:
        """In one frame, for a lost target."""
        if track["detected"]:
            return int(
                track["unseen"] <= lifetimes.SEARCHED_FRAMES and not lifetimes.are_disowned(track)
            )
        return sweep.searches(int(track["unseen"]), self._limits)

    def _template_window(self, box: Box) -> Window:
        [[width, height]] = self._sides(np.array([box[2:]])).tolist()
        return Window(box.center, width, self.model.crop_size, aspect=width / height)

    def _first_track(self, box: Box, crop: Pixels) -> Array:
        track = blank_tracks(1).reshape(())
        track["box"], track["shown"], track["score"] = box, box, 1
        track["spread"] = motion.FIRST_SPREAD
        return track

    def _usual_windows(self, known: Array) -> tuple[Array, Array]:
        """Their centres and sides. A target that moves erratically gets more room."""
        centers = np.minimum(np.maximum(motion.expected_centers(known), 0), self._far_corner)
        room = 1 + self._limits.erratic_widening * np.minimum(known["spread"], 0.5)
        return centers, self._sides(known["box"][:, 2:]) * room[:, None]

    def _sides(self, sizes: Array) -> Array:
        """Of the usual windows around targets of these sizes."""
        width, height = sizes[:, :1], sizes[:, 1:]
        stretch = stretch_for(width, height)
        side = self._limits.context * search_side(width / stretch, height * stretch)
        return cast(Array, np.maximum(side * stretch ** [1, -1], self._limits.min_window_side))

    def _is_cut_off(self, search: Search, seen: Array) -> Array:
        reach = (np.abs(seen[:, :2] - search.centers) + seen[:, 2:4] / 2) / search.sides
        return cast(Array, reach.max(1) > 0.5)

    def _closer(self, known: Array, first: Search, seen: Array, cut_off: Array) -> Search:
        """A second look at what was seen. A lost target may be back at another size."""
        growth = np.sqrt(seen[:, 2:4].prod(1) / first.sizes.prod(1)).clip(1 / 4, 4)
        sizes = first.sizes * np.where(known["lost"], growth, 1)[:, None]
        # A wide window around its last place reaches far, and meets look-alikes as a sweep does.
        is_far = (np.abs(seen[:, :2] - first.centers) > self._sides(first.sizes) / 2).any(1)
        needed = np.where(first.wide & is_far, self._limits.regain_afar_above, first.needed)
        sides = self._sides(sizes)
        return first._replace(centers=seen[:, :2], sides=sides, sizes=sizes, needed=needed)

    def _settled(self, usual: Array, seen: Array) -> tuple[Array, Array]:
        """Each target's whole box at its smoothed size, and the box to show."""
        centers, sizes, far_corner = seen[:, :2], seen[:, 2:4], self._far_corner
        near, far = centers < 0.55 * sizes, far_corner - centers < 0.55 * sizes
        whole, is_cut = sizes, (cut := near | far).any()
        if is_cut:  # A target that is leaving the frame shows less of itself, but gets no smaller.
            ratios = sizes / usual
            receding = ratios.max(1, keepdims=True).clip(_LEAST_RATIO_A_FRAME, 1)
            growth = np.where(cut[:, ::-1], receding, ratios[:, ::-1])
            whole = np.where(cut, np.maximum(sizes, usual * growth), sizes)
        whole = usual + self._limits.size_rate * seen[:, 4:] * (whole - usual)
        whole = np.minimum(np.maximum(whole, MIN_TARGET_SIDE), 2 * far_corner)
        if is_cut:  # The side that is in the frame stays where it was seen.
            moved = centers + (whole - sizes) / 2 * (1 * far - near)
            centers = np.where(near & far, centers.clip(0, far_corner), moved)
        boxes = np.concatenate([centers - whole / 2, whole], 1)
        return boxes, boxes

    def _windows(self, known: Array, search: Search) -> list[Window]:
        places = zip(search.centers.tolist(), search.sides.tolist(), strict=True)
        return [Window(Point(*at), w, self.model.crop_size, aspect=w / h) for at, (w, h) in places]

    def _priors(self, known: Array, search: Search) -> Array:
        middle, zoom = self.model.crop_size / 2, self.model.crop_size / search.sides
        priors = np.empty((len(known), len(Prior._fields)), np.float32)
        priors[:, :2], priors[:, 2:4] = middle, search.sizes * zoom
        priors[:, 4], priors[:, 5], priors[:, 10] = search.local, ~known["lost"], zoom[:, 0]
        priors[:, 6:8] = origin = middle - search.centers * zoom
        priors[:, 8:10] = origin + self._far_corner * zoom
        priors[:, 11] = motion.spread(known, search.local) * np.sqrt(priors[:, 2] * priors[:, 3])
        priors[:, 12] = priors[:, 5] * (known["age"] % self._adapt_every == 0)
        return priors

    def _in_frame(self, boxes: Array, search: Search) -> Array:
        """The network's boxes in frame pixels."""
        seen, crop_size = boxes.astype(float), self.model.crop_size
        pixel = search.sides / crop_size
        seen[:, :2] = (seen[:, :2] - crop_size / 2) * pixel + search.centers
        seen[:, 2:4] *= pixel
        return seen

    def _is_inside(self, seen: Array) -> Array:
        """Whether each box has any area in the frame."""
        centers, halves = seen[:, :2], seen[:, 2:4] / 2
        spans = np.minimum(centers + halves, self._far_corner) > np.maximum(centers - halves, 0)
        return cast(Array, spans[:, 0] & spans[:, 1])

    def visible(self, boxes: Array) -> Array:
        near = np.maximum(boxes[:, :2], 0)
        far = np.minimum(boxes[:, :2] + boxes[:, 2:], self._far_corner)
        return np.concatenate([near, far - near], 1)


def _finding(window: Window, row: list[float]) -> tuple[Box, float]:
    x, y, width, height, score = row
    return window.to_frame(Box.from_center(Point(x, y), width, height)), score
