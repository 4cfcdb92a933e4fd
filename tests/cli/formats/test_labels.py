"""What `track` writes goes on to spreadsheets, CVAT, evaluation and training."""

import csv
import io
import json
import re
from fractions import Fraction
from random import Random
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from clips import encode
from gatrack import Box, Result, State, Target
from gatrack.errors import DatasetError
from gatrack.video import read_image
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.keyframes import read_keyframes
from gatrack_cli.formats.tables import open_table
from gatrack_cli.ui.frames import Frames
from gatrack_model.datasets import find_sequences
from gatrack_model.training.recipe import SequencesSource
from gatrack_model.training.sources import read_tracks
from harness import gatrack_command
from videos import write_video

HEADER = "frame,time_s,target,x,y,width,height,score,state\n"


def cells(box):
    return ",".join(map(str, box))


def test_no_label_starts_a_formula_however_its_file_is_split(tmp_path):
    rng = Random(0)
    labels = ["a\r=1+1", "a;=1+1", "a\t@b", 'a;"=1']
    labels += ["".join(rng.choices("a=+-@,;|\t\r\n'\" ", k=6)) + "z" for _ in range(300)]
    for label in labels:
        file, label = io.StringIO(newline=""), label.strip()
        with open_table("csv", file, Clip("", 9, 9, labels={"0": label})) as write:
            write(Result(0, 0, {"0": Target("0", Box(1, 2, 3, 4), 1, State.TRACKING)}))
        assert not re.search(r'[,;|\t\r\n][" ]*[-=+@]', file.getvalue())
        assert len(list(csv.reader(io.StringIO(file.getvalue(), newline="")))) == 2
        (tmp_path / "a.csv").write_bytes(file.getvalue().encode())
        assert read_keyframes(tmp_path / "a.csv", []).labels == {"0": label}


@pytest.mark.parametrize("turned", [False, True])
def test_cvat_gets_and_gives_stored_pixels(process, clip, tmp_path, turned):
    stored = [cv2.resize(frame, (480, 360)) for frame in clip.frames[:2]]
    shape = {"sample_aspect_ratio": Fraction(4, 3), "turn": [90] if turned else None}
    path = write_video(tmp_path / "a.mp4", stored, **shape)
    size, corners = ((360, 480), [40, 60, 120, 120]) if turned else ((480, 360), [30, 80, 90, 160])

    def track(*flags):
        return gatrack_command("track", path, *flags, "--server", process.address, cwd=tmp_path)

    assert track("--box=40,80,80,80", "--output=a.xml").returncode == 0
    root = ElementTree.parse(tmp_path / "a.xml")
    assert (int(root.findtext(".//width")), int(root.findtext(".//height"))) == size
    assert [float(root.find(".//box").get(k)) for k in ("xtl", "ytl", "xbr", "ybr")] == corners
    assert ",0,40.00,80.00,80.00,80.00," in track("--keyframes=a.xml").stdout

    # The page's cache knows it too, after the video has moved.
    for source in path, None:
        frames = Frames(tmp_path, source, "a.mp4")
        while frames.is_reading:
            frames._reader.join()
        assert frames.stored_size() == size
        frames.close()


def test_the_csv_of_track_serves_as_labels(process, clip, tmp_path):
    (folder := tmp_path / "sequences" / "pool").mkdir(parents=True)
    write_video(folder / "IMG_0042.MOV", clip.frames[:10])
    (folder / "keys.csv").write_text(
        f"frame,target,x,y,w,h\n1,ball,{cells(clip.ball[1])}\n3,a/fish,{cells(clip.fish[3])}\n"
    )
    flags = ["--keyframes=keys.csv", "--end=7", "--output=boxes.csv", "--server", process.address]
    assert gatrack_command("track", "IMG_0042.MOV", *flags, cwd=folder).returncode == 0
    done = gatrack_command("eval", folder.parent, "--json", "--server", process.address)
    report = json.loads(done.stdout)
    lengths = [(each["name"], each["frames"]) for each in report["sequences"]]
    assert lengths == [("pool-ball", 7), ("pool-a%2Ffish", 5)]
    assert report["success_auc"] > 0.85
    ball, fish = read_tracks(SequencesSource(folder=folder.parent), tmp_path / "cache")
    assert (len(ball), fish[0].image.name, fish[0].box.iou(clip.fish[3]) > 0.99) == (
        7,
        "3.jpg",
        True,
    )


def test_a_resaved_table_marks_absence_and_must_fit_its_footage(clip, tmp_path):
    for number in range(4):
        deep = np.full((8, 8), 7800 + 10 * number, np.uint16)
        (tmp_path / f"{number}.png").write_bytes(encode(deep, ".png"))
    text = HEADER + "1,,0,1,2,3,4,1,tracking\n2,,0,,,,,0,lost\n3,,0,1.5,2,3,4,1,tracking\n"
    table = tmp_path / "groundtruth_rect.txt"
    table.write_text(text.replace(",", ";").replace(".", ","), "utf-16")
    [sequence] = find_sequences(tmp_path)
    assert sequence.boxes == [(1, 2, 3, 4), None, (1.5, 2, 3, 4)]
    assert [frame[0, 0, 0] for frame in sequence.frames()] == [0, 128, 255]
    table.write_text(text + "4,,0,1,2,3,4,1,tracking\n")
    with pytest.raises(DatasetError, match="4 frames, but labels up to frame 4"):
        find_sequences(tmp_path)[0].check_length()
    table.rename(tmp_path / "a.csv")
    (tmp_path / "b.csv").write_text(text)
    with pytest.raises(DatasetError, match=r"both a\.csv and b\.csv"):
        find_sequences(tmp_path)


def test_results_left_beside_sequences_are_not_taken_for_labels(clip, tmp_path):
    (folder := tmp_path / "pool").mkdir()
    (folder / "groundtruth_rect.txt").write_text("5,6,7,8\n")
    for video in folder / "video.mp4", tmp_path / "render.mp4":
        write_video(video, clip.frames[:1])
    for name in "a.csv", "b.csv":
        (tmp_path / name).write_text(HEADER + "0,,0,1,2,3,4,1,tracking\n")
        assert [sequence.name for sequence in find_sequences(tmp_path)] == ["pool"]


def test_a_mot_folder_serves_for_training(clip, tmp_path):
    (folder := tmp_path / "street").mkdir()
    write_video(folder / "video.mp4", clip.frames[:3])
    rows = ["1,1,10,10,40,40,1,1,1", "2,1,10,10,40,40,1,1,0.1", "3,1,620,10,40,40,1,1,0.5"]
    (folder / "gt.txt").write_text("\n".join([*rows, "1,2,9,9,9,9,0,7,1"]))
    [track] = read_tracks(SequencesSource(folder=tmp_path), tmp_path / ".cache")
    assert [(track[n].image.name, track[n].box) for n in range(len(track))] == [
        ("0.jpg", (10, 10, 40, 40)),
        ("2.jpg", (620, 10, 20, 40)),
    ]
    assert read_image(track[1].image).shape == (360, 640, 3)
