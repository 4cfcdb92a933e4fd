"""`track --detections`, and the files that it reads."""

import io
import json
import tracemalloc
from contextlib import closing
from xml.etree import ElementTree

import pandas as pd
import pytest

from gatrack import Box, Detection, Result, State, Target, open_video
from gatrack.errors import FileError
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.tables import SUFFIXES, open_table
from gatrack_model.formats.detection_file import DetectionFile
from harness import gatrack_command

CLEAN = "2,-1,11.5,21,30,40,0.5,-1,-1,-1\n1,-1,101,51,30,40,0.9,-1,-1,-1\n"
READ = [[Detection((100, 50, 30, 40), 0.9)], [Detection((10.5, 20, 30, 40), 0.5)], []]


@pytest.fixture
def read(tmp_path):
    def read(text, *options, frames=3):
        (tmp_path / "det.txt").write_bytes(text.encode() if isinstance(text, str) else text)
        with closing(DetectionFile(tmp_path / "det.txt", *options)) as file:
            file.fit(640, 360)
            file.note_end(frames)
            return [file.at(frame) for frame in range(frames)], "\n".join(file.notes)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", ",,\r\r").encode("utf-8-sig"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("0.9", '"90%"'),
        CLEAN.replace("-1,-1,-1", "4.0,7.3,0"),
        CLEAN.replace("2,-1", "2.000e+00,-1.0"),
        f"Camera 2\nframe,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n# note\n{CLEAN}",
    ],
)
def test_a_file_as_people_save_it_reads_the_same(read, text):
    assert read(text) == (READ, "")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("0,-1,5,5,9,9,1", "line 3: frames count from 1"),
        ("1.5,-1,5,5,9,9,1", "line 3: the frame must be"),
        ("1,-1,5,5,9", "line 3: it has 5 cells"),
        ("1,-1,5,5,9,9", "line 3: the score is missing"),
        ("1,-1,5,nan,9,9,1", "line 3: top must be a finite number"),
        ("1,-1,5,5,-9,9,1", "line 3: the size"),
        ("1,-1,.5,.5,.1,.1,1", "line 3: the box must be in pixels"),
        ("1,-1,5,5,9,9,87", "line 3: .* 0.5 to 87; .* --score-range"),
        ("1,-1,900,5,9,9,1\n1,-1,5,700,9,9,1", "line 3: .* another size"),
    ],
)
def test_a_bad_line_is_named(read, line, words):
    with pytest.raises(FileError, match=words):
        read(CLEAN + line)


def test_other_columns_are_refused(read):
    with pytest.raises(FileError, match="line 1: the columns must be"):
        read(f"frame,id,x1,y1,x2,y2,score\n{CLEAN}")


def test_a_file_without_detections_is_told(read):
    for text in "", "frame,id,x,y,w,h,score":
        found, notes = read(text)
        assert (found, notes.endswith("no detections")) == ([[]] * 3, True)
    with pytest.raises(FileError, match="has no line of the form"):
        read('{"boxes": []}')


def test_scores_on_other_scales(read):
    assert read(CLEAN.replace("0.5,", "50,").replace("0.9", "90"), None, (0, 100))[0] == READ
    assert read(CLEAN, None, (0, 100))[0] == READ
    for scores, expected in ((-0.7, 3.1), [1, 0]), ((-1, -1), [1, 1]):
        found, _ = read("".join(f"1,-1,5,5,9,9,{score}\n" for score in scores), None, (-0.5, 1))
        assert [each.score for each in found[0]] == expected


def test_what_a_session_would_refuse_is_left_out_and_told(read):
    found, notes = read(CLEAN + "1,-1,641,5,9,9,1\n9,-1,5,5,9,9,1\n")
    assert (found, "line 3" in notes, "line 4" in notes) == (READ, True, True)
    found, notes = read("1,-1,50,50,9,9,0.2\n" * 1000 + "1,-1,50,50,9,9,0.8")
    assert (len(found[0]), found[0][0].score) == (1000, 0.8)
    assert "1,000 surest" in notes
    assert "smaller copy" in notes


def test_frames_without_a_detector_differ_from_those_where_it_saw_nothing(read):
    def counts(*options):
        text = "".join(f"{frame},-1,5,5,9,9,1\n" for frame in (2, 4, 8, 10))
        return [found and len(found) for found in read(text, *options, frames=6)[0]]

    assert counts() == [None, 1, None, 1, None, []]
    assert counts(3) == [[], None, None, 1, None, None]
    with pytest.raises(FileError, match="1, 3, 5"):
        counts(2)


@pytest.mark.parametrize("format", SUFFIXES)
def test_short_lived_targets_leave_nothing_in_memory(tmp_path, format):
    (tmp_path / "det.txt").write_text("".join(f"{n},-1,5,5,9,9,1\n" for n in range(1, 2001)))
    tracemalloc.start()
    with (
        closing(DetectionFile(tmp_path / "det.txt")) as found,
        (tmp_path / "t").open("w") as file,
        open_table(format, file, Clip("", 9, 9)) as write,
    ):
        sizes = []
        for n in range(2000):
            target = Target(str(n), found.at(n)[0].box, 1, State.TRACKING)
            write(Result(n, None, {target.id: target}))
            sizes += [tracemalloc.get_traced_memory()[0]] * (n in (999, 1999))
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 40_000


@pytest.fixture
def track(clip, tmp_path):
    def track(*flags, kinds=("ball", "fish")):
        rows = [(n, kind, getattr(clip, kind)[n]) for kind in kinds for n in range(12)]
        lines = (
            f"{n + 1},-1,{x + 1},{y + 1},{w},{h},.9,{kind}\n" for n, kind, (x, y, w, h) in rows
        )
        (tmp_path / "det.txt").write_text("".join(lines))
        done = gatrack_command("track", "a/img", "--detections=det.txt", *flags, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done

    clip.write_sequence(tmp_path / "a", 12)
    return track


def test_every_output_has_the_detected_targets(track, clip, tmp_path):
    track(
        "--detect-every=5",
        *(f"--output=t.{end}" for end in ("csv", "jsonl", "xml")),
        "--render=t.mp4",
    )
    table = pd.read_csv(tmp_path / "t.csv")
    for (_, label), rows in table.groupby(["target", "label"]):
        boxes = [Box(*row) for row in rows[["x", "y", "width", "height"]].to_numpy()]
        assert boxes[0] == getattr(clip, label)[0]
        assert min(a.iou(b) for a, b in zip(boxes, getattr(clip, label)[:12], strict=True)) > 0.6
    last = json.loads((tmp_path / "t.jsonl").read_text().splitlines()[-1])["targets"]
    expected = [("1", "ball"), ("2", "fish")]
    assert [(each["target"], each["label"]) for each in last] == expected
    tracks = ElementTree.parse(tmp_path / "t.xml").findall("track")
    assert [(each.get("id"), each.get("label")) for each in tracks] == expected
    assert len(list(open_video(tmp_path / "t.mp4").frames)) == 12


def test_a_later_keyframe_takes_no_detected_target_s_number(track, clip, process, tmp_path):
    (tmp_path / "k.csv").write_text(f"frame,target,x,y,w,h\n6,1,{','.join(map(str, clip.fish[6]))}")
    flags = "--keyframes=k.csv", "--reverse", "--start=2", "--end=10", "--detect-every=3"
    done = track(*flags, "--format=mot", "--server", process.address, kinds=["ball"])
    table = pd.read_csv(io.StringIO(done.stdout), header=None)
    assert table.groupby(1)[0].agg(list).to_dict() == {2: [*range(3, 8)], 3: [*range(3, 11)]}
    assert table.iloc[-1, 2:6].tolist() == [
        clip.ball[9].x + 1,
        clip.ball[9].y + 1,
        *clip.ball[9][2:],
    ]


def test_detections_without_room_are_told(track, monkeypatch):
    monkeypatch.setenv("GATRACK_MAX_TARGETS_PER_SESSION", "1")
    assert "found no room: 3" in track("--end=2").stderr
