"""`gatrack track --server` sends packets by itself, and gives the rows that frames give."""

import csv
import json
import random
from dataclasses import replace
from itertools import pairwise

import av
import numpy as np
import pytest
from click.testing import CliRunner

from clips import mean_iou
from gatrack import Box, Client, Packet, open_video
from gatrack._session.encoding import Encoder
from gatrack_cli.commands import track
from streams import broadcast, ts_parts
from videos import write_video

GROUPS = {"x264-params": "keyint=20:min-keyint=20:scenecut=0:b-adapt=0:bframes=3:open-gop=1"}


@pytest.fixture(scope="module")
def movie(clip, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("movie") / "a.mp4", clip.frames, options=GROUPS)


@pytest.fixture
def run(process, monkeypatch, tmp_path, clip):
    """Gives the rows, the forms in which frames were sent, and any error."""

    def run(source, *flags, start=0):
        def watched(encoder, frame):
            forms.add("packets" if isinstance(getattr(frame, "packet", 0), Packet) else "frames")
            return send(encoder, frame)

        forms, box = set(), ",".join(map(str, clip.ball[start]))
        monkeypatch.setattr(Encoder, "track", watched)
        flags = [f"--server={process.address}", f"--box={box}", f"--start={start}", *flags]
        done = CliRunner().invoke(track.command, [str(source), *flags])
        return list(csv.DictReader(done.stdout.splitlines())), forms, done.exception

    send = Encoder.track
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run


def boxes(rows):
    return [
        Box(*(float(row[name]) for name in Box._fields)) for row in rows if row["target"] == "0"
    ]


def test_packets_give_the_rows_and_the_render_of_frames(run, movie, clip, tmp_path):
    def cells(box):
        return ",".join(map(str, box))

    keys = f"frame,target,x,y,width,height\n9,fish,{cells(clip.fish[9])}\n12,fish,,,,\n"
    (tmp_path / "keys.csv").write_text(keys)
    (tmp_path / "det.txt").write_text(f"19,-1,{cells(clip.fish[18])},0.9\n")
    flags = "--end=22", "--keyframes=keys.csv", "--detections=det.txt"
    ours, forms, error = run(movie, *flags, "--render=a.mp4", start=5)
    theirs, others, _ = run(movie, *flags, "--render=b.mp4", "--max-side=640", start=5)
    assert (forms, others, error) == ({"packets"}, {"frames"}, None)
    named = [[(r["frame"], r["time_s"], r["target"]) for r in rows] for rows in (ours, theirs)]
    assert named[0] == named[1]
    assert {row["target"] for row in ours} == {"0", "fish", "2"}
    assert mean_iou(boxes(ours), boxes(theirs)) > 0.93
    for one, other in zip(open_video("a.mp4").frames, open_video("b.mp4").frames, strict=True):
        assert np.abs(one.pixels.astype(int) - other.pixels).mean() < 1


def test_reverse_and_an_older_server_get_frames(run, movie, monkeypatch):
    assert run(movie, "--end=2", "--reverse")[1:] == ({"frames"}, None)
    info = Client.info
    monkeypatch.setattr(Client, "info", lambda client: replace(info(client), packets=False))
    assert run(movie, "--end=2")[1:] == ({"frames"}, None)


def test_damage_in_a_file_gives_the_rows_and_the_error_of_its_frames(run, movie, tmp_path):
    with av.open(movie) as container:
        places = [(each.pos, each.size) for each in container.demux()]
    errors = []
    for place, size in places[:2] + places[4:22:4]:
        data = bytearray(movie.read_bytes())
        data[place + size // 3 : place + size] = random.Random(0).randbytes(size - size // 3)
        (path := tmp_path / "a.mp4").write_bytes(data)
        (rows, _, error), (expected, _, cause) = run(path), run(path, "--max-side=640")
        assert str(error) == str(cause)
        assert len(rows) >= len(expected)
        errors.append(str(error))
    assert "damaged at frame 0" in errors[0]
    assert any("damaged at frame" in error for error in errors[1:])


def test_damage_in_a_stream_costs_only_the_frames_up_to_a_keyframe(run, clip, tmp_path, caplog):
    parts = ts_parts(tmp_path / "a.ts", (clip.frames + clip.frames[::-1]) * 2)
    with broadcast("tcp", parts[:41] + parts[42:], pause_s=0.04) as address:
        _, forms, error = run(address, "--end=45", "--output=a.jsonl", "--render=a.mp4")
    rows = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert (forms, error) == ({"packets"}, None)
    assert rows[-1]["frame"] >= 44
    assert all(b["frame"] == a["frame"] + b["dropped"] + 1 for a, b in pairwise(rows))
    assert caplog.text.count("is damaged at frame") == 1
    assert len(list(open_video("a.mp4").frames)) == len(rows)


def test_masks_come_from_packets_too(run, movie, serve, small_sam, tmp_path):
    server = f"--server={serve(model=str(small_sam)).server.address}"
    rows, forms, error = run(movie, server, "--end=2", "--masks=masks.json", "--render=a.mp4")
    assert (len(rows), forms, error) == (3, {"packets"}, None)
    masks = json.loads((tmp_path / "masks.json").read_text())["annotations"]
    assert masks and all(each["segmentation"]["size"] == [360, 640] for each in masks)
