"""The format that CVAT calls "CVAT for video 1.1"."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter, mul
from pathlib import Path
from typing import TextIO, cast
from xml.parsers import expat
from xml.sax.saxutils import escape

from gatrack import Box, Result, Target
from gatrack.errors import FileError
from gatrack_cli.formats.clip import DEFAULT_LABEL, Clip, Write
from gatrack_model.formats.box_tables import Row

_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@contextmanager
def cvat_xml(file: TextIO, clip: Clip) -> Iterator[Write]:
    """The file goes track by track, so boxes wait on disk, in a nameless database."""
    shown: dict[str, Target] = {}
    following = 0
    stored = clip.stored_size or (clip.width, clip.height)
    scales = (stored[0] / clip.width, stored[1] / clip.height) * 2

    def add(target: Target, frame: int, outside: bool) -> None:
        corners = map(mul, cast(Box, target.box).xyxy, scales)
        row = (
            clip.number(target.id),
            frame,
            _text(clip.label(target) or DEFAULT_LABEL),
            outside,
            *corners,
        )
        boxes.execute("insert into boxes values (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def write(result: Result) -> None:
        nonlocal shown, following
        now = {target.id: target for target in result.targets.values() if target.box}
        is_next = result.frame_id - len(result.dropped) == following
        # CVAT carries a box onwards until it meets one that is outside.
        for target in shown.values():
            if not (is_next and target.id in now):
                add(target, following, outside=True)
        for target in now.values():
            add(target, result.frame_id, outside=False)
        shown, following = now, result.frame_id + 1

    with closing(sqlite3.connect("")) as boxes:
        boxes.execute("create table boxes (track, frame, label, outside, xtl, ytl, xbr, ybr)")
        try:
            yield write
        finally:
            # CVAT refuses a box beyond the last frame.
            if clip.frame_count is None or following < clip.frame_count:
                write(Result(following, None, {}))
            file.writelines(_document(boxes, clip, max(following, clip.frame_count or 0)))
            file.flush()


def read_cvat_xml(path: Path) -> tuple[tuple[int, int] | None, list[tuple[int, Row]]]:
    """The picture's size, and the keyframes of the box tracks, each with its line's number."""
    parser, rows = expat.ParserCreate(), []
    track: dict[str, str] = {}
    texts: dict[str, str] = {}
    inside = ""

    def begin(tag: str, values: dict[str, str]) -> None:
        nonlocal track, inside
        inside, track = tag, values if tag == "track" else track
        if tag == "box" and track and values.get("keyframe") != "0":
            box = Box.from_xyxy(*(float(values[name]) for name in ("xtl", "ytl", "xbr", "ybr")))
            shown = None if values.get("outside") == "1" else box
            row = Row(int(values["frame"]), track["id"], shown, track.get("label", ""))
            rows.append((parser.CurrentLineNumber, row))

    parser.buffer_text = True
    parser.StartElementHandler = begin
    parser.CharacterDataHandler = lambda text: texts.setdefault(inside, text)
    try:
        with path.open("rb") as file:
            parser.ParseFile(file)
        size = (int(texts["width"]), int(texts["height"])) if "width" in texts else None
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise FileError(
            f"{path}, line {parser.CurrentLineNumber}: this is not CVAT's video XML: {error!r}"
        ) from error
    if not rows:
        raise FileError(f'{path} has no tracks of boxes; export them as "CVAT for video 1.1"')
    return size, rows


def _document(boxes: sqlite3.Connection, clip: Clip, size: int) -> Iterator[str]:
    width, height = clip.stored_size or (clip.width, clip.height)
    labels = "".join(
        f"\n        <label><name>{label}</name><attributes/></label>"
        for (label,) in boxes.execute("select label from boxes group by label order by min(track)")
    )
    yield f"""\
<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <name>{_text(clip.name)}</name>
      <size>{size}</size>
      <mode>interpolation</mode>
      <start_frame>0</start_frame>
      <stop_frame>{size - 1}</stop_frame>
      <labels>{labels}
      </labels>
      <original_size><width>{width}</width><height>{height}</height></original_size>
    </task>
  </meta>
"""
    rows = boxes.execute("select * from boxes order by track, frame")
    for (track, label), group in groupby(rows, itemgetter(0, 2)):
        yield f'  <track id="{track}" label="{label}" source="semi-auto">\n'
        # Each is a keyframe, since CVAT imports no others.
        for _, frame, _, outside, left, top, right, bottom in group:
            yield (
                f'    <box frame="{frame}" keyframe="1" outside="{outside}" occluded="0" '
                f'xtl="{left:.2f}" ytl="{top:.2f}" xbr="{right:.2f}" ybr="{bottom:.2f}" '
                'z_order="0"/>\n'
            )
        yield "  </track>\n"
    yield "</annotations>\n"


def _text(text: str) -> str:
    entities = {'"': "&quot;", "\n": "&#10;", "\r": "&#13;", "\t": "&#9;"}
    return escape(_NOT_IN_XML.sub("\ufffd", text), entities)
