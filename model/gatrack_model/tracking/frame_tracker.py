"""The algorithm for one frame: edit, mark, associate, search, decide, start and end.

`FrameTracker.track` is a generator. It yields crops for the network and is sent the answers, so
whoever drives it chooses where the network runs, and what shares its batches.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import cast

import numpy as np

from gatrack import Box, Point, RunLengths, State, Target
from gatrack._frames import Detection, Edit, Lifetimes
from gatrack.errors import UnsupportedError
from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.tracking import association, detections, lifetimes, merging, motion, scenes
from gatrack_model.tracking.edits import check_abilities, edited
from gatrack_model.tracking.searcher import Searcher, Work
from gatrack_model.tracking.values import Array, Cut, Job, Plan, Update, blank_tracks


class FrameTracker:
    """One session's targets, as rows of `TRACK`, and how they follow a frame."""

    def __init__(self, searcher: Searcher, max_targets: int, lives: Lifetimes) -> None:
        model, size, masks = searcher.model, searcher.size, searcher.masks
        check_abilities(model.name, model.masks, (), masks)
        self.ids: tuple[str, ...] = ()
        self.tracks, self.next_number = blank_tracks(0), 1
        self.model, self.size, self.masks = model, size, masks
        self._searcher, self._max_targets, self._lifetimes = searcher, max_targets, lives
        self._limits, self._is_fast = cast(FastThresholds, model.thresholds), model.family == "fast"
        self._thumbnail = scenes.Thumbnail.of(size)

    def edit(self, edits: Sequence[Edit], found: Sequence[Detection] | None = None) -> Plan:
        """Raises for a bad edit or detection, before any work is spent on the frame."""
        plan, model = Plan(self.ids, self.tracks), self.model
        if edits:
            check_abilities(model.name, model.masks, edits, self.masks)
            plan = edited(plan, edits, self.size, self._max_targets)
        if found is None:
            return plan
        if not model.reports_loss:
            raise UnsupportedError(
                f"the model {model.name} never loses a target, so it cannot take detections; "
                "use --model fast"
            )
        rows = detections.checked(found, self.size, self._lifetimes.min_start_score)
        return plan._replace(detections=rows, room=self._max_targets - len(plan.ids))

    def track(self, plan: Plan, cut: Cut, slots: Mapping[str, int]) -> Job[Update]:
        """`slots` says where the node cache holds each target."""
        ids, found, work = plan.ids, plan.detections, Work(cut, slots)
        tracks = yield from self._mark(work, plan)
        for counter in "unseen", "age", "unmatched", *(() if found is None else ["undetected"]):
            tracks[counter] += 1
        before, matches, alike = tracks.copy(), np.full(len(ids), -1), np.zeros(len(ids))

        rows = [row for row in range(len(ids)) if row not in plan.marks]
        if found is not None:
            matches[rows], alike[rows] = yield from self._associate(work, ids, tracks, rows, found)
            rows = [row for row in rows if matches[row] < 0]
        yield from self._searcher.search(work, ids, tracks, rows)
        if (scene := cut([self._thumbnail])[0] if self._is_fast else None) is not None:
            # A detection's score says that something is there, and not who it is.
            certain = np.where(matches < 0, tracks["score"], alike) >= self._limits.after_cut_above
            scenes.keep_to_scene(before, tracks, scene, certain.tolist())
        if plan.marks:
            merging.note_companions(plan, tracks)

        started: tuple[str, ...] = ()
        number, unstarted = lifetimes.next_number(self.next_number, work.marked), 0
        if found is not None and len(new := lifetimes.newcomers(tracks, found, matches)):
            started = lifetimes.new_ids(min(len(new), plan.room), number, ids)
            born = yield from self._start(work, started, new[: len(started)])
            born["scene"].fill(scene)
            before, tracks = np.concatenate([before, born]), np.concatenate([tracks, born])
            ids, unstarted = ids + started, len(new) - len(started)
            number = int(started[-1]) + 1 if started else number
        if len(tracks) > 1 and self.model.reports_loss:
            merging.keep_apart(ids, before, tracks, self._limits.merge_overlap)
        motion.update(before, tracks)
        if found is not None and self._is_fast:
            yield from self._refresh(work, ids, before, tracks, found, matches)

        results = self._results(work, plan, ids, tracks)
        staged = [name for name in work.searched if results[name].box]
        if ended := tuple(compress(ids, over := lifetimes.are_over(tracks, self._lifetimes))):
            tracks, results = tracks[~over], {name: results[name] for name in compress(ids, ~over)}
        return Update(results, tracks, work.marked, staged, number, started, ended, unstarted)

    def commit(self, update: Update) -> None:
        self.ids, self.tracks = tuple(update.results), update.tracks
        self.next_number = update.next_number

    def reduction(self, plan: Plan) -> int:
        """How many times smaller the frame may be decoded. A new template needs every pixel."""
        if plan.marks or plan.detections is not None or not plan.ids:
            return 1
        return self._searcher.reduction(plan.tracks)

    def _mark(self, work: Work, plan: Plan) -> Job[Array]:
        """A copy of the plan's tracks, in which the marked ones begin anew but for their labels."""
        tracks = plan.tracks.copy()
        if plan.marks:
            rows, marks = list(plan.marks), {plan.ids[n]: mark for n, mark in plan.marks.items()}
            tracks[rows] = yield from self._searcher.mark(work, marks)
            tracks["label"][rows] = plan.tracks["label"][rows]
        return tracks

    def _associate(
        self, work: Work, ids: Sequence[str], tracks: Array, rows: list[int], found: Array
    ) -> Job[tuple[Array, Array]]:
        """Moves these rows' targets onto their detections. Gives what `association.match` does."""
        known, names = tracks.take(rows), [ids[row] for row in rows]
        likeness = partial(self._searcher.likeness, work, names, known)
        sure = self._limits.regain_afar_above
        matches, alike = yield from association.match(known, found, self.size, likeness, sure)
        matched = (matches >= 0).nonzero()[0]
        if self.masks and len(matched):  # Its last look may have been at another detection.
            yield from likeness(matched.tolist(), found["box"][matches[matched]])
        known[matched] = association.corrected(known[matched], found[matches[matched]], self.size)
        disowned = lifetimes.are_disowned(known)
        known["lost"][disowned], known["score"][disowned] = True, 0
        tracks[rows] = known
        return matches, alike

    def _start(self, work: Work, names: Sequence[str], found: Array) -> Job[Array]:
        """The first tracks of targets that these detections start."""
        marks = dict(zip(names, found["mark"], strict=True))
        born = (yield from self._searcher.mark(work, marks)) if marks else blank_tracks(0)
        born["box"] = born["shown"] = found["box"]
        born["label"], born["score"], born["detected"] = found["label"], found["score"], True
        born["hits"] = born["unseen"] = born["age"] = 1
        return born

    def _refresh(
        self,
        work: Work,
        ids: Sequence[str],
        before: Array,
        tracks: Array,
        found: Array,
        matches: Array,
    ) -> Job[None]:
        """A clear detection becomes its target's template, and the target's experience stays."""
        marks = {}
        for row in np.flatnonzero(lifetimes.are_due_for_a_template(before, tracks)).tolist():
            if (detection := found[matches[row]])["strong"] and detection["mark"].is_whole:
                marks[ids[row]] = detection["mark"]
        if marks:
            yield from self._searcher.mark(work, marks)
            work.marked |= {name: {"template": work.marked[name]["template"]} for name in marks}

    def _results(
        self, work: Work, plan: Plan, ids: Sequence[str], tracks: Array
    ) -> dict[str, Target]:
        results = {}
        boxes = self._searcher.visible(tracks["shown"]).tolist()
        columns = (tracks[name].tolist() for name in ("score", "velocity", "label", "lost"))
        uncut = detections.whole_boxes(tracks, self.size)
        for row, (name, score, velocity, label, lost) in enumerate(zip(ids, *columns, strict=True)):
            if lost:
                coasting = motion.coasting(tracks[row : row + 1])
                results[name] = Target(name, None, score, State.LOST, None, *coasting, label)
                continue
            box = Box._make(boxes[row])
            mask: RunLengths | None = None
            if self.masks:
                window, values = work.logits[name]
                given = plan.marks[row].mask if row in plan.marks else None
                mask = given or window.paste(values, box, *self.size)
            rest = mask, Point._make(velocity), None, label, uncut.get(row)
            results[name] = Target(name, box, score, State.TRACKING, *rest)
        return results
