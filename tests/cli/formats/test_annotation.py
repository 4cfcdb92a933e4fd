"""Keyframes, spans and the four formats, each read back by someone else's library."""

import gc
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonlines
import motmetrics
import numpy as np
import pandas as pd
import pytest

from clips import encode, mean_iou
from gatrack import Box, Result, State, Target, open_video
from gatrack.errors import FileError
from gatrack_cli.commands.following import in_frame_order
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.keyframes import read_keyframes
from gatrack_cli.formats.tables import SUFFIXES, open_table
from harness import GATRACK, gatrack_command
from videos import write_video

HEADER = "frame,target,x,y,width,height,label\n"
LABEL = '=1+1, "poisson" <é&>'
BOX = ["x", "y", "width", "height"]


def cells(box):
    return ",".join(map(str, box))


def boxes_in(table):
    return [Box(*row) for row in table[BOX].to_numpy()]


def cvat_tracks(text):
    return [
        (track.get("label"), [(int(box.get("frame")), box.get("outside")) for box in track])
        for track in ElementTree.fromstring(text).iter("track")
    ]


def live_objects():
    gc.collect()  # It also empties Python's stock of spare tuples.
    return sys.getallocatedblocks()


def shown(frames):
    return [(frame, "0") for frame in frames]


@pytest.fixture(scope="module")
def track(process):
    return lambda folder, *flags: gatrack_command(
        "track", *flags, "--server", process.address, cwd=folder
    )


@pytest.fixture(scope="module")
def annotated(track, clip, tmp_path_factory):
    """The ball is marked wrongly, corrected and lost. The fish is added and removed."""
    folder = tmp_path_factory.mktemp("annotated")
    frames = [np.zeros_like(f) if n == 8 else f for n, f in enumerate(clip.frames[:12])]
    write_video(folder / "clip.webm", frames, "libvpx", bit_rate=4_000_000)
    label = LABEL.replace('"', '""')
    (folder / "keys.csv").write_text(
        f"{HEADER}1,0,{cells(clip.fish[1])},ball\n3,0,{cells(clip.ball[3])},\n"
        f'2,@fish,{cells(clip.fish[2])},"{label}"\n6,@fish,,,,,\n9,0,{cells(clip.ball[9])},\n',
        "utf-8",
    )
    outputs = ["--output=a.csv", "--output=a.jsonl", "--output=a.xml"]
    done = track(folder, "clip.webm", "--keyframes=keys.csv", *outputs)
    assert done.returncode == 0, done.stderr
    return folder


def test_keyframes_add_correct_and_remove(annotated, clip):
    table = pd.read_csv(annotated / "a.csv", dtype={"target": str})
    ball, fish = (table[table.target == name] for name in ("0", "'@fish"))
    assert (list(ball.frame), list(fish.frame)) == ([*range(1, 12)], [2, 3, 4, 5])
    assert list(ball.time_s) == pytest.approx(list(ball.frame / 25))
    assert mean_iou(boxes_in(ball[:2]), clip.fish[1:3]) > 0.75
    assert mean_iou(boxes_in(ball[2:7]), clip.ball[3:8]) > 0.75
    assert mean_iou(boxes_in(fish), clip.fish[2:6]) > 0.75
    assert (set(ball.label), set(fish.label)) == ({"ball"}, {f"'{LABEL}"})


def test_json_lines_and_cvat_say_what_the_csv_says(annotated):
    table = pd.read_csv(annotated / "a.csv").dropna(subset="x")
    with jsonlines.open(annotated / "a.jsonl") as lines:
        targets = [target for line in lines for target in line["targets"]]
    assert [Box(*target["box"]) for target in targets if target["box"]] == boxes_in(table)
    assert {(each["target"], each["label"]) for each in targets} == {
        ("0", "ball"),
        ("@fish", LABEL),
    }

    xml = (annotated / "a.xml").read_bytes()
    # WebM declares no length, and still no box lies beyond the last frame.
    assert cvat_tracks(xml) == [
        ("ball", [*shown(range(1, 8)), (8, "1"), *shown(range(9, 12))]),
        (LABEL, [*shown(range(2, 6)), (6, "1")]),
    ]
    root = ElementTree.fromstring(xml)
    corners = [float(root.find("track/box").get(name)) for name in ("xtl", "ytl", "xbr", "ybr")]
    assert tuple(corners) == boxes_in(table)[0].xyxy
    assert [name.text for name in root.findall(".//label/name")] == ["ball", LABEL]
    assert (root.findtext(".//size"), root.findtext(".//width")) == ("12", "640")


@pytest.mark.filterwarnings("ignore:::motmetrics")
def test_the_csv_serves_as_keyframes_and_mot_agrees_with_it(track, annotated):
    (annotated / "edited.csv").write_bytes((annotated / "a.csv").read_bytes() + b"6,,@fish\n")
    done = track(annotated, "clip.webm", "--keyframes=edited.csv", "--format=mot")
    mot = motmetrics.io.loadtxt(io.StringIO(done.stdout), "mot15-2D").sort_index()
    table = pd.read_csv(annotated / "a.csv", dtype={"target": str}).dropna(subset="x")
    ids = table.target.map({"0": 1, "'@fish": 2})
    assert list(mot.index) == list(zip(table.frame + 1, ids, strict=True))
    np.testing.assert_allclose(mot[["X", "Y", "Width", "Height"]], table[BOX], atol=0.011)
    assert read_keyframes(annotated / "a.csv", []).labels == {"0": "ball", "@fish": LABEL}


def test_reverse_starts_at_the_end_and_writes_in_frame_order(track, annotated, clip):
    span = ["--start=2", "--end=7", "--reverse", f"--box={cells(clip.ball[7])}"]
    outputs = ["--output=b.txt", "--output=b.xml", "--render=b.mp4"]
    assert track(annotated, "clip.webm", *span, *outputs).returncode == 0
    table = pd.read_csv(annotated / "b.txt")
    assert (list(table.frame), boxes_in(table)[-1]) == ([*range(2, 8)], clip.ball[7])
    assert mean_iou(boxes_in(table), clip.ball[2:8]) > 0.75
    assert cvat_tracks((annotated / "b.xml").read_bytes())[0][1] == [*shown(range(2, 8)), (8, "1")]
    for frame, box in zip(open_video(annotated / "b.mp4").frames, boxes_in(table), strict=True):
        edge = frame.pixels[round(box.y + box.height) - 1, round(box.center.x)].astype(int)
        assert np.abs(edge - (80, 255, 80)).max() < 90
        unlike = [np.abs(frame.pixels[150:] - f[150:].astype(int)).mean() for f in clip.frames[:9]]
        assert np.argmin(unlike) == frame.index + 2


def test_ctrl_c_in_reverse_keeps_whole_files_and_the_earlier_one(process, clip, tmp_path):
    (tmp_path / "img").mkdir()
    (tmp_path / "a.jpg").write_bytes(encode(clip.frames[0][::2, ::2]))
    for number in range(2000):
        (tmp_path / "img" / f"{number}.jpg").symlink_to("../a.jpg")
    (tmp_path / "o.xml").write_text("earlier")
    flags = ["--box=9,9,50,50", "--reverse", "--output=o.xml", "--output=o.jsonl"]
    command = [*GATRACK, "track", "img", f"--server={process.address}", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if "/2000" in line and " 0/" not in line)
        run.terminate()
        assert "o.partial.xml" in run.stderr.read()
    frames = [json.loads(line)["frame"] for line in (tmp_path / "o.jsonl").read_text().splitlines()]
    assert (run.returncode, frames) == (1, [*range(frames[0], 2000)])
    assert cvat_tracks((tmp_path / "o.partial.xml").read_bytes()) == [("object", shown(frames))]
    assert (tmp_path / "o.xml").read_text() == "earlier"


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ("0,a,1,1,9,9", ["--output=k.csv"], "would overwrite an input"),
        ("5,a,900,1,9,9", [], "k.csv, frame 5, target a: box (900, 1, 9, 9) lies wholly outside"),
        ("0,0,1,1,9,9", ["--box=2,2,9,9"], "both on the command line"),
        ("3,a,1,1,9,9", ["--start=4"], "no keyframe with a box lies between"),
        ("11,a,1,1,9,9\n12,a,1,1,9,9", [], "marks frame 12, but the last is 11"),
    ],
)
def test_keyframes_that_do_not_fit_the_run(track, annotated, rows, flags, words):
    (annotated / "k.csv").write_text(HEADER + rows)
    done = track(annotated, "clip.webm", "--keyframes=k.csv", *flags)
    assert done.returncode > 0
    assert words in done.stderr


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("My marks\r\nFrame;Target;X;Y;Width;Height\r\n;;;;;\r\n3;a;1,5;2;3;4\r\n", "utf-8-sig"),
        ("id\tw\th\tleft\ttop\tframe\tnote\na\t3\t4\t1.5\t2\t3.0\tgood\n", "utf-16"),
        ('"frame", "target", "x", "y", "width", "height"\n# 1,a\n3, "a", "1,5", 2, 3, 4', "ascii"),
    ],
)
def test_keyframes_as_spreadsheets_save_them(tmp_path, text, encoding):
    (tmp_path / "k.csv").write_bytes(text.encode(encoding))
    assert read_keyframes(tmp_path / "k.csv", []).boxes == {3: {"a": (1.5, 2, 3, 4)}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0,a,1,2,3,4", "names its columns"),
        (HEADER, "no rows"),
        (HEADER + "0,caf\xe9,1,2,3,4", "not UTF-8"),
        (HEADER + "0,dog,1,2,3,4\n1,Dog,1,2,3,4", "look like one target"),
        (HEADER + "1.5,a,1,2,3,4", "line 2: the frame must be"),
        (HEADER + "#REF!,a,1,2,3,4", "line 2: the frame must be"),
        (HEADER + "0,a,1,2,3", "line 2: height must be a number"),
        (HEADER + '0,a,"1,200",2,3,4', "thousands or a decimal"),
        (HEADER + "0,a,1,5,2,5,3,4", "8 cells under 7 columns"),
        (HEADER + "0,a,1,2,3,4\n0,a,1,2,3,5", "line 3: target 'a' has another row"),
        (HEADER + "0,a,1,2,3,4,cat\n1,a,1,2,3,4,dog", "both 'cat' and 'dog'"),
        (HEADER + "0,dog,1,2,3,4\n9,dgo,,,,", "line 3: target 'dgo' has no box"),
    ],
)
def test_unclear_keyframes_are_refused(tmp_path, text, words):
    (tmp_path / "k.csv").write_text(text, "cp1252")
    with pytest.raises(FileError, match=words):
        read_keyframes(tmp_path / "k.csv", [])


def test_cvat_bridges_dropped_frames_but_not_untracked_ones():
    file, targets = io.StringIO(), {"a": Target("a", Box(1, 2, 3, 4), 1, State.TRACKING)}
    with open_table("cvat", file, Clip("\udce9.mp4", 9, 9, 8, {"a": "x\0\ny"})) as write:
        for frame, dropped in (0, ()), (2, (1,)), (7, ()):
            write(Result(frame, None, targets, dropped))
    expected = [*shown([0, 2]), (3, "1"), *shown([7])]
    assert cvat_tracks(file.getvalue().encode()) == [("x\ufffd\ny", expected)]


def test_a_short_label_in_utf_8_is_not_taken_for_another_encoding(tmp_path):
    (tmp_path / "k.csv").write_text(f"{HEADER}0,a,1,2,3,4,Taë Dünä-Saçnüté", "utf-8")
    assert read_keyframes(tmp_path / "k.csv", []).labels == {"a": "Taë Dünä-Saçnüté"}


@pytest.mark.parametrize("format", SUFFIXES)
def test_a_long_backward_run_is_not_held_in_memory(tmp_path, format):
    tracked = (
        (None, Result(n, n / 30, {"0": Target("0", Box(n, 2, 3, 4), 1, State.TRACKING)}))
        for n in reversed(range(5000))
    )
    with (tmp_path / "t").open("w") as file, open_table(format, file, Clip("", 9, 9)) as write:
        before, grown = live_objects(), []
        for _, result in in_frame_order(tracked, None):
            write(result)
            if result.frame_id in (0, 4999):
                grown.append(live_objects() - before)
    assert max(grown) < 2500  # Fewer objects than frames.
