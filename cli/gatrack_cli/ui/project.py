"""One video's targets, marks and results.

A mark rules its target from its frame up to the next mark, and results belong to the mark that
they were tracked from. So a correction only hides what it overrules, and undoing it shows that
again. Each edit is a numbered step, and a mark counts from the step that `added` it to the one that
`removed` it. A renaming is a step too. Its row among the marks holds the old and the new label, and
is removed by the step that adds it, so it never rules a frame.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from gatrack import Box, Point, Points, RunLengths, State, Target
from gatrack.errors import UnknownTargetError
from gatrack_cli.ui.database import Database

FORMAT_VERSION = 1
SURE_SCORE = 0.5
"""Below this, a box is more likely off its target than on it."""

_NO_END = 2**31
_SCHEMA = f"""
CREATE TABLE history (step INTEGER NOT NULL);
INSERT INTO history VALUES (0);
CREATE TABLE targets (id INTEGER PRIMARY KEY, label TEXT NOT NULL);
CREATE TABLE marks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, target INTEGER NOT NULL REFERENCES targets,
    frame INTEGER NOT NULL, shape TEXT NOT NULL, added INTEGER NOT NULL, removed INTEGER
);
CREATE TABLE results (
    mark INTEGER REFERENCES marks ON DELETE CASCADE, frame INTEGER, score REAL NOT NULL,
    x REAL, y REAL, width REAL, height REAL, mask BLOB, PRIMARY KEY (mark, frame)
) WITHOUT ROWID;
CREATE VIEW current AS SELECT marks.* FROM marks, history
    WHERE added <= step AND (removed IS NULL OR removed > step);
CREATE VIEW spans AS SELECT *,
    lead(frame, 1, {_NO_END}) OVER (PARTITION BY target ORDER BY frame) AS stop FROM current;
"""
_RULING = """spans CROSS JOIN results
    ON results.mark = spans.id AND results.frame BETWEEN ?1 AND min(?2, stop - 1)"""

Shape = Box | Points | None
"""How a target is marked. None ends it."""


@dataclass(frozen=True, slots=True)
class Span:
    """A mark, and the frames from `start` up to `stop` that it rules."""

    id: int
    target: int
    shape: Shape
    start: int
    stop: int
    reached: int
    """The first frame without a result."""

    def frames_left(self, count: int) -> int:
        return max(0, min(self.stop, count) - self.reached) if self.shape else 0


class Project:
    def __init__(self, path: Path, width: int, height: int) -> None:
        self._db = Database(path, _SCHEMA, FORMAT_VERSION)
        self._size = width, height

    def close(self) -> None:
        self._db.close()

    @property
    def revision(self) -> int:
        """Changes with each write."""
        return int(self._db("SELECT total_changes()")[0][0])

    def labels(self) -> dict[int, str]:
        return dict(self._db("SELECT * FROM targets WHERE id IN (SELECT target FROM current)"))

    def spans(self) -> list[Span]:
        rows = self._db(
            """SELECT id, target, shape, frame, stop,
            min(stop, coalesce((SELECT max(frame) + 1 FROM results WHERE mark = id), frame))
            FROM spans ORDER BY target, frame"""
        )
        return [Span(mark, target, _parse(shape), *rest) for mark, target, shape, *rest in rows]

    def rename(self, target: int, label: str) -> None:
        if (old := self.labels().get(target)) == label:
            return
        with self._step(target) as step:
            text = json.dumps({"labels": [old, label]})
            self._db("INSERT INTO marks VALUES (NULL, ?1, 0, ?2, ?3, ?3)", target, text, step)
            self._set_label(target, label)

    def mark(self, target: int | None, frame: int, shape: Box | Points, seen: Target) -> int:
        """Correct `target`, or add one. `seen` is the result for the marked frame itself."""
        with self._step(target) as step:
            if target is None:
                self._db("DELETE FROM targets WHERE id NOT IN (SELECT target FROM marks)")
                [(target,)] = self._db("SELECT coalesce(max(id) + 1, 0) FROM targets")
                self._db("INSERT INTO targets VALUES (?, '')", target)
            assert target is not None
            self._remove(step, target, frame, frame)
            self.record(self._add(step, target, frame, shape), frame, seen)
        return target

    def end(self, target: int, frame: int) -> None:
        """The target is absent from `frame` up to its next mark."""
        with self._step(target) as step:
            self._remove(step, target, frame, frame)
            self._add(step, target, frame, None)

    def unmark(self, target: int, frame: int | None) -> None:
        """Remove the mark on one frame, or all of them and so the target."""
        with self._step(target) as step:
            self._remove(step, target, *((0, _NO_END) if frame is None else (frame, frame)))

    def history(self) -> tuple[int, int]:
        """How many steps can be undone, and how many redone."""
        [(step, last)] = self._db(
            """SELECT step, (SELECT coalesce(max(max(added, coalesce(removed, 0))), 0) FROM marks)
            FROM history"""
        )
        return step, max(0, last - step)

    def travel(self, steps: Literal[-1, 1]) -> tuple[int, int | None] | None:
        """Undo or redo. Gives the target that changed and, unless it was renamed, the frame."""
        with self._db.transaction():
            done, undone = self.history()
            if not (undone if steps > 0 else done):
                return None
            self._db("UPDATE history SET step = step + ?", steps)
            changed = self._db(
                "SELECT target, frame, shape FROM marks WHERE ? IN (added, removed) ORDER BY frame",
                max(done, done + steps),
            )
            if not changed:
                return None
            target, frame, shape = changed[0]
            if labels := json.loads(shape).get("labels"):
                self._set_label(target, labels[steps > 0])
                return target, None
            return target, frame

    def record(self, mark: int, frame: int, seen: Target) -> None:
        """Does nothing if the mark has been discarded meanwhile."""
        runs = seen.run_lengths
        mask = zlib.compress(np.array(runs.counts, "<u4").tobytes()) if runs else None
        self._db(
            "INSERT OR REPLACE INTO results SELECT id, ?, ?, ?, ?, ?, ?, ? FROM marks WHERE id = ?",
            *(frame, seen.score, *(seen.box or [None] * 4), mask, mark),
        )

    def results(self, first: int, last: int) -> dict[int, dict[str, Target]]:
        """By frame in rising order, then by target."""
        frames: dict[int, dict[str, Target]] = {}
        for frame, target, score, *box, mask in self._db(
            f"""SELECT results.frame, target, score, x, y, width, height, mask FROM {_RULING}
            ORDER BY 1, 2""",
            *(first, last),
        ):
            counts = mask and np.frombuffer(zlib.decompress(mask), "<u4").tolist()
            runs = RunLengths(*self._size, tuple(counts)) if counts else None
            found, state = (None, State.LOST) if box[0] is None else (Box(*box), State.TRACKING)
            seen = Target(str(target), found, score, state, runs)
            frames.setdefault(frame, {})[seen.id] = seen
        return frames

    def last_sure_frame(self, span: Span) -> int:
        [(frame,)] = self._db(
            """SELECT max(frame) FROM results
            WHERE mark = ? AND frame < ? AND x IS NOT NULL AND score >= ?""",
            *(span.id, span.reached, SURE_SCORE),
        )
        return span.start if frame is None else int(frame)

    def scores(self, first: int, last: int, size: int) -> list[tuple[int, int, int, float, int]]:
        """For each target and `size` frames: the first and last, the lowest score, and any loss."""
        return self._db(
            f"""SELECT target, min(results.frame), max(results.frame), min(score),
            max(x IS NULL) FROM {_RULING} GROUP BY target, results.frame / ?3""",
            *(first, last, size),
        )

    def doubts(self) -> list[tuple[int, int]]:
        """Each frame and target where the target becomes lost or unsure. A mark counts as sure."""
        return self._db(
            f"""SELECT results.frame, target FROM {_RULING}
            JOIN results AS before ON (before.mark, before.frame) = (spans.id, results.frame - 1)
            WHERE before.x IS NOT NULL AND (results.x IS NULL
                OR (results.score < ?3 AND (before.score >= ?3 OR before.frame = spans.frame)))
            ORDER BY 1, 2""",
            *(0, _NO_END, SURE_SCORE),
        )

    @contextmanager
    def _step(self, target: int | None) -> Iterator[int]:
        with self._db.transaction():
            if target is not None:
                self._check(target)
            [(step,)] = self._db("SELECT step + 1 FROM history")
            # A new edit gives up what could have been redone.
            self._db("DELETE FROM marks WHERE added >= ?", step)
            self._db("UPDATE marks SET removed = NULL WHERE removed >= ?", step)
            yield step
            self._db("UPDATE history SET step = ?", step)

    def _check(self, target: int) -> None:
        if target not in self.labels():
            raise UnknownTargetError(f"there is no target {target}")

    def _set_label(self, target: int, label: str) -> None:
        self._db("UPDATE targets SET label = ? WHERE id = ?", label, target)

    def _add(self, step: int, target: int, frame: int, shape: Shape) -> int:
        text = json.dumps(describe(shape))
        self._db("INSERT INTO marks VALUES (NULL, ?, ?, ?, ?, NULL)", target, frame, text, step)
        return int(self._db("SELECT last_insert_rowid()")[0][0])

    def _remove(self, step: int, target: int, first: int, last: int) -> None:
        self._db(
            """UPDATE marks SET removed = ?
            WHERE target = ? AND frame BETWEEN ? AND ? AND removed IS NULL""",
            *(step, target, first, last),
        )


def describe(shape: Shape) -> dict[str, object]:
    if isinstance(shape, Points):
        return {"positive": shape.positive, "negative": shape.negative}
    return {"box": shape} if shape else {"end": True}


def _parse(text: str) -> Shape:
    shape = json.loads(text)
    if "positive" in shape:
        return Points(*([Point(*at) for at in shape[kind]] for kind in ("positive", "negative")))
    return Box(*shape["box"]) if "box" in shape else None
