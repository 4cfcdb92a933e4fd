"""A file's detections by frame, fit to be sent. They wait on disk, in a nameless database."""

import math
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gatrack import Box, Detection
from gatrack._frames import MAX_DETECTIONS
from gatrack.errors import FileError
from gatrack_model.formats.detection_lines import NO_SCORE, Line, read_lines

# Detectors put a stray box outside the frame. More than this share means another frame size.
_MOST_OUTSIDE = 0.05
_ENOUGH_BOXES, _ENOUGH_FRAMES = 100, 4
_CORNER = 0.7
_ROUNDING = 1e-3


class DetectionFile:
    def __init__(
        self, path: Path, every: int | None = None, score_range: tuple[float, float] | None = None
    ) -> None:
        """`score_range` has the scores that mean 0 and 1, for a file on another scale."""
        self.path = path
        self.notes: list[str] = []
        """What its user should know about how it was read."""
        # A session reads its frames on a thread of its own.
        self._table = sqlite3.connect("", check_same_thread=False)
        try:
            self._table.execute(f"create table lines ({', '.join(Line._fields)})")
            self._table.executemany("insert into lines values (?,?,?,?,?,?,?,?)", read_lines(path))
            self._table.execute("create index by_frame on lines (frame)")
            self._scale_scores(score_range)
            self._every, self._first = (every, 0) if every else self._spacing()
            self._leave_out_other_frames()
        except BaseException:
            self.close()
            raise
        self.labels: list[str] = [label for (label,) in self._select("distinct label")]

    def fit(self, width: int, height: int) -> None:
        """Leaves out what a session would refuse, and checks that it is for frames of this size."""
        frame = f"the {width}x{height} frame"
        total, right, bottom, as_corners = self._one(
            "count(*), max(x + width), max(y + height), min(width > x and height > y)"
        )
        shown = f"min(x + width, {width}) - max(x, 0), min(y + height, {height}) - max(y, 0)"
        outside = f"min({shown}) <= 0 or max({shown}) < 1"
        count, line = self._one("count(*), min(number)", outside)
        if count > max(1, _MOST_OUTSIDE * total) or 0 < count == total:
            raise FileError(
                f"{self.path}, line {line}: this box is empty or outside {frame}, as {count:,} of "
                f"{total:,} are; is the file for a video of another size?"
            )
        if count:
            self._note(f"boxes that are empty or outside {frame} are left out", count, line)
            self._table.execute(f"delete from lines where {outside}")
        if not total:
            self._note("it has no detections")
        elif total >= _ENOUGH_BOXES and as_corners:
            self._note("the boxes look like two corners, but are read as left,top,width,height")
        elif total >= _ENOUGH_BOXES and right < _CORNER * width and bottom < _CORNER * height:
            self._note(
                f"all boxes are in the top left {right:.0f}x{bottom:.0f} of {frame}; "
                "if they are for a smaller copy of the video, scale them up"
            )
        for line, *_ in self._select(
            "min(number)", f"true group by frame having count(*) > {MAX_DETECTIONS} limit 1"
        ):
            self._note(f"only a frame's {MAX_DETECTIONS:,} surest are used, as at line {line}")

    def at(self, frame: int) -> list[Detection] | None:
        """None for a frame that the detector did not run on."""
        if frame % self._every != self._first:
            return None
        surest = f"frame = {frame:d} order by score desc, number limit {MAX_DETECTIONS}"
        rows = self._select("x, y, width, height, score, label", surest)
        return [Detection(Box(*box), score, label) for *box, score, label in rows]

    def note_end(self, frame_count: int) -> None:
        count, line = self._one("count(*), min(number)", f"frame >= {frame_count:d}")
        if count:
            self._note(f"boxes after the video's {frame_count:,} frames are left out", count, line)

    def close(self) -> None:
        self._table.close()

    def _scale_scores(self, score_range: tuple[float, float] | None) -> None:
        lowest, highest = self._one("min(score), max(score)")
        [line] = self._one("min(number)", f"score not between 0 and {1 + _ROUNDING}")
        low, high = score_range if score_range and line else (0, 1)
        if lowest == highest == NO_SCORE:
            low, high = NO_SCORE - 1, NO_SCORE
        elif line and not score_range:
            raise FileError(
                f"{self.path}, line {line}: the score is missing or not from 0 to 1, and the "
                f"file's run from {lowest:g} to {highest:g}; say which scores mean 0 and 1, "
                "such as --score-range 0,100 for percentages"
            )
        scaled = "update lines set score = max(0.0, min(1.0, (score - ?) * 1.0 / ?))"
        self._table.execute(scaled, (low, high - low))

    def _spacing(self) -> tuple[int, int]:
        """A detector that ran on every Nth frame did not see nothing in the others."""
        first, count = self._one("min(frame), count(distinct frame)")
        every = 0
        for (frame,) in self._select("distinct frame"):
            every = math.gcd(every, frame - first)
        if every < 2 or count < _ENOUGH_FRAMES:
            return 1, 0
        self._note(f"the detector seems to have run on one frame in {every}, so those are used")
        return every, first % every

    def _leave_out_other_frames(self) -> None:
        others = f"delete from lines where frame % {self._every:d} != {self._first:d}"
        if self._table.execute(others).rowcount and not self._one("count(*)")[0]:
            raise FileError(
                f"{self.path} has no line for any of the frames that --detect-every uses, which it "
                f"would number 1, {1 + self._every}, {1 + 2 * self._every} and so on"
            )

    def _note(self, words: str, count: int = 0, line: int = 0) -> None:
        where = f": {count:,}, the first at line {line}" if count else ""
        self.notes.append(f"{self.path}: {words}{where}")

    def _select(self, columns: str, condition: str = "true") -> Iterator[Any]:
        return self._table.execute(f"select {columns} from lines where {condition}")

    def _one(self, columns: str, condition: str = "true") -> Any:
        return next(self._select(columns, condition))
