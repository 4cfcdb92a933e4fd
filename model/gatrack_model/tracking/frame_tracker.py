"""The algorithm for one frame: edit, mark, predict, search, search wider, decide.

`FrameTracker.track` is a generator. It yields crops for the network and is sent the answers, so
whoever drives it chooses where the network runs, and what shares its batches.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from gatrack import Box, Point, RunLengths, State, Target
from gatrack._frames import Edit
from gatrack.geometry import FrameSize
from gatrack.video import Pixels
from gatrack_model.formats.thresholds import AccurateThresholds, FastThresholds
from gatrack_model.tracking import merging, motion, scenes, sweep
from gatrack_model.tracking.crops import Window, search_side, stretch_for
from gatrack_model.tracking.edits import check_abilities, plan_edits
from gatrack_model.tracking.marks import Mark
from gatrack_model.tracking.values import (
    Array,
    Cut,
    Job,
    Model,
    Nodes,
    Plan,
    Prior,
    Start,
    Step,
    Update,
    blank_tracks,
)

MIN_TARGET_SIDE = 1.0


class Search(NamedTuple):
    """Where to look for each of some targets."""

    centers: Array
    sides: Array  # Of each window: its width and height.
    sizes: Array  # What the target is expected to measure.
    needed: Array  # The score that counts as finding it.
    local: Array  # Whether it is expected at the centre.
    wide: Array  # Whether the window is one of the sweep for a lost target.


class FrameTracker:
    """One session's targets, as rows of `TRACK`, and how they follow a frame.

    Below, `known` is some rows of `TRACK`. `seen` has a row for each of those with what its search
    found, in frame pixels: centre x, centre y, width, height and score.
    """

    def __init__(self, model: Model, size: FrameSize, masks: bool, max_targets: int) -> None:
        check_abilities(model.name, model.masks, (), masks)
        self.ids: tuple[str, ...] = ()
        self.tracks = blank_tracks(0)
        self.model, self.size, self.masks = model, size, masks
        self._max_targets = max_targets
        self._limits = cast(FastThresholds, model.thresholds)
        self._far_corner = np.array(size, float)
        self._adapt_every = self._limits.adapt_every if model.family == "fast" else 1
        self._thumbnail = scenes.Thumbnail.of(size)

    def edit(self, edits: Sequence[Edit]) -> Plan:
        """Raises for a bad edit, before any work is spent on the frame."""
        if not edits:
            return Plan(self.ids, self.tracks)
        check_abilities(self.model.name, self.model.masks, edits, self.masks)
        planned = plan_edits(self.ids, edits, self.size, self._max_targets)
        rows = {name: row for row, name in enumerate(self.ids)}
        unmarked = {name for name, change in planned.items() if not isinstance(change, Mark)}
        tracks, marks = blank_tracks(len(planned)), {}
        for row, (name, change) in enumerate(planned.items()):
            if isinstance(change, Mark):
                marks[row] = change.uncut() if self.model.family == "fast" else change
                continue
            tracks[row] = self.tracks[rows[name]]
            tracks["companions"][row] &= unmarked
            if change is not None:
                tracks["box"][row] = Box.from_center(change, *tracks["box"][row, 2:])
                # Its next move counts from there, so a hint can take out the camera's own.
                tracks["move"][row] = tracks["unseen"][row] = tracks["misses"][row] = 0
                tracks["velocity"][row] *= not tracks["lost"][row]
                tracks["spread"][row], tracks["scene"][row] = motion.FIRST_SPREAD, None
        return Plan(tuple(planned), tracks, marks)

    def track(self, plan: Plan, cut: Cut, slots: Mapping[str, int]) -> Job[Update]:
        """`slots` says where the node cache holds each target."""
        tracks, marked = plan.tracks.copy(), {}
        logits: dict[int, tuple[Window, Array]] = {}
        if plan.marks:
            marked = yield from self._mark(plan, tracks, logits, cut)

        def find(rows: list[int], known: Array, search: Search) -> Job[Array]:
            windows, priors = self._windows(known, search), self._priors(known, search)
            found = yield Step(cut(windows), priors, [slots[plan.ids[row]] for row in rows])
            if self.masks:
                logits.update(zip(rows, zip(windows, found.masks, strict=True), strict=True))
            return self._in_frame(found.boxes, known, search)

        tracks["unseen"] += 1
        tracks["age"] += 1
        before = tracks.copy()
        rows = [row for row in range(len(tracks)) if row not in plan.marks]
        for turn in count():
            # Those that are lost by now are searched for again, in a wider window.
            if not (rows := self._due(tracks, rows, turn)):
                break
            known = tracks.take(rows)
            search = self._predict(known, turn)
            seen = yield from find(rows, known, search)
            if closer := self._confirm(known, search, seen):
                unsure, second = closer
                seen[unsure] = yield from find([rows[n] for n in unsure], known[unsure], second)
                search.sizes[unsure] = second.sizes
            tracks[rows] = self._decide(known, search, seen)

        if self.model.family == "fast":
            [thumbnail] = cut([self._thumbnail])
            scenes.keep_to_scene(before, tracks, thumbnail, self._limits.after_cut_above)
        if plan.marks:
            merging.note_companions(plan, tracks)
        if len(tracks) > 1 and self.model.reports_loss:
            merging.keep_apart(plan, before, tracks, self._limits.merge_overlap)
        motion.update(before, tracks)
        results = self._results(plan, tracks, logits)
        staged = [name for name, target in results.items() if target.box and name not in marked]
        return Update(results, tracks, marked, staged)

    def commit(self, update: Update) -> None:
        self.ids, self.tracks = tuple(update.results), update.tracks

    def reduction(self, plan: Plan) -> int:
        """How many times smaller the frame may be decoded, for windows of the usual size."""
        if plan.marks or not plan.ids:
            return 1
        side = self._sides(plan.tracks["box"][:, 2:]).min()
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

    def _due(self, tracks: Array, rows: list[int], turn: int) -> list[int]:
        """Those of the rows that get this search of the frame."""
        lost, unseen = tracks["lost"].tolist(), tracks["unseen"].tolist()
        return [n for n in rows if turn < (self._searches_for(unseen[n]) if lost[n] else 1)]

    def _predict(self, known: Array, turn: int) -> Search:
        """A window around where each target should be. A lost one's is wider, and roams."""
        limits, sizes, lost = self._limits, known["box"][:, 2:].copy(), known["lost"]
        centers, sides = self._usual_windows(known)
        needed = np.where(lost, limits.regain_nearby_above, limits.lose_below)
        local, wide = np.ones(len(known), bool), lost.copy()
        for row in lost.nonzero()[0]:
            # What hides a target mostly passes soon, so each frame first looks closely there.
            if not turn and known["unseen"][row] <= limits.waiting_frames:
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
        after["lost"] = lost = ~inside | (seen[:, 4] < search.needed)
        if lost.any():
            after["box"][lost] = known["box"][lost]
            after["misses"] = lost * (known["misses"] + (search.wide | ~known["lost"]))
        return after

    def _results(
        self, plan: Plan, tracks: Array, logits: dict[int, tuple[Window, Array]]
    ) -> dict[str, Target]:
        results = {}
        boxes, scores = self._visible(tracks["shown"]).tolist(), tracks["score"].tolist()
        velocities = list(map(Point._make, tracks["velocity"].tolist()))
        for row, (name, lost) in enumerate(zip(plan.ids, tracks["lost"].tolist(), strict=True)):
            if lost:
                coasting = motion.coasting(tracks[row : row + 1])
                results[name] = Target(name, None, scores[row], State.LOST, None, *coasting)
                continue
            box = Box._make(boxes[row])
            mask: RunLengths | None = None
            if self.masks:
                window, values = logits[row]
                given = plan.marks[row].mask if row in plan.marks else None
                mask = given or window.paste(values, box, *self.size)
            results[name] = Target(name, box, scores[row], State.TRACKING, mask, velocities[row])
        return results

    # The geometry that those steps share. The other families bring some of their own.

    def _searches_for(self, unseen: int) -> int:
        """In one frame, for a lost target."""
        return sweep.searches(unseen, self._limits)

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
        return first._replace(centers=seen[:, :2], sides=self._sides(sizes), sizes=sizes)

    def _settled(self, usual: Array, seen: Array) -> tuple[Array, Array]:
        """Each target's whole box at its smoothed size, and the box to show."""
        centers, sizes, far_corner = seen[:, :2], seen[:, 2:4], self._far_corner
        near, far = centers < 0.55 * sizes, far_corner - centers < 0.55 * sizes
        whole, is_cut = sizes, (cut := near | far).any()
        if is_cut:  # A target that is leaving the frame shows less of itself, but gets no smaller.
            ratios = sizes / usual
            growth = np.where(
                cut[:, ::-1], ratios.max(1, keepdims=True).clip(max=1), ratios[:, ::-1]
            )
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

    def _in_frame(self, boxes: Array, known: Array, search: Search) -> Array:
        """The network's boxes in frame pixels. One that is not finite becomes empty."""
        seen, crop_size = boxes.astype(float), self.model.crop_size
        if not (finite := np.isfinite(seen)).all():
            seen[~finite.all(1)] = 0
        pixel = search.sides / crop_size
        seen[:, :2] = (seen[:, :2] - crop_size / 2) * pixel + search.centers
        seen[:, 2:4] *= pixel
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


def _finding(window: Window, row: list[float]) -> tuple[Box, float]:
    x, y, width, height, score = row
    return window.to_frame(Box.from_center(Point(x, y), width, height)), score
