"""Results as CSV, JSON Lines, MOTChallenge text or CVAT's video XML."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from gatrack import Result
from gatrack_cli.formats.clip import Clip, Write
from gatrack_cli.formats.cvat_xml import cvat_xml
from gatrack_model.formats.box_tables import as_text

CSV_HEADER = ("frame", "time_s", "target", "x", "y", "width", "height", "score", "state")
SUFFIXES = {"csv": ".csv", "jsonl": ".jsonl", "mot": ".txt", "cvat": ".xml"}
"""Each format, and how its files usually end."""


@contextmanager
def open_table(format: str, file: TextIO, clip: Clip) -> Iterator[Write]:
    """Takes each result in frame order. The table is whole after the block, even a failed one.

    Open `file` as UTF-8 with `newline=""`.
    """
    if format == "cvat":
        with cvat_xml(file, clip) as write:
            yield write
        return
    rows = csv.writer(file, lineterminator="\n")
    # The csv module quotes only the line breaks that it ends rows with.
    quoted_rows = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    has_labels = any(clip.all_labels)

    def write_csv(result: Result) -> None:
        time_s = "" if result.timestamp is None else f"{result.timestamp:.6f}"
        for target in result.targets.values():
            box = [f"{value:.2f}" for value in target.box] if target.box else [""] * 4
            row = [result.frame_id, time_s, as_text(target.id), *box, f"{target.score:.3f}"]
            label = [as_text(clip.label(target))] * has_labels
            writer = quoted_rows if "\r" in "".join([target.id, *label]) else rows
            writer.writerow([*row, target.state, *label])
        file.flush()

    def write_jsonl(result: Result) -> None:
        targets = [
            {
                "target": target.id,
                "label": clip.label(target) or None,
                "box": target.box and [round(value, 2) for value in target.box],
                "score": round(target.score, 3),
                "state": target.state,
            }
            for target in result.targets.values()
        ]
        time_s = result.timestamp and round(result.timestamp, 6)
        line = {"frame": result.frame_id, "time_s": time_s, "targets": targets}
        print(json.dumps(line | {"dropped": len(result.dropped)}), file=file, flush=True)

    def write_mot(result: Result) -> None:
        for target in result.targets.values():
            if target.box:
                # Frames, ids and pixels all count from 1.
                x, y, width, height = target.whole_box or target.box
                box = [f"{value:.2f}" for value in (x + 1, y + 1, width, height)]
                row = [result.frame_id + 1, clip.number(target.id) + 1, *box]
                rows.writerow([*row, f"{target.score:.3f}", -1, -1, -1])
        file.flush()

    if format == "csv":
        rows.writerow([*CSV_HEADER, *["label"] * has_labels])
    yield {"csv": write_csv, "jsonl": write_jsonl, "mot": write_mot}[format]
