"""The commands, as processes."""

import csv
import io
import json
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from clips import Clip, encode, mean_iou
from gatrack import Box, open_video
from gatrack_cli import main
from harness import GATRACK, eventually, gatrack_command


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def box_of(row):
    return Box(*(float(row[key]) for key in ("x", "y", "width", "height")))


@pytest.fixture
def images(clip, tmp_path):
    return clip.write_sequence(tmp_path / "a séquence", 6) / "img"


@pytest.fixture
def track(process, clip):
    box = ",".join(map(str, clip.ball[0]))
    return lambda *flags: gatrack_command(
        "track", "--server", process.address, "--box", box, *flags
    )


def test_the_demo_tracks_and_renders_with_a_private_server(tmp_path):
    done = gatrack_command("demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    truth, folder = Clip.generate(240), tmp_path / "gatrack-demo"
    rows = rows_of((folder / "boxes.csv").read_text())
    assert mean_iou([box_of(row) for row in rows[0::2]], truth.ball) > 0.7
    assert mean_iou([box_of(row) for row in rows[1::2]], truth.fish) > 0.7
    assert float(rows[-1]["time_s"]) == pytest.approx(239 / 30, abs=1e-4)

    for frame, row in zip(open_video(folder / "tracked.mp4").frames, rows[0::2], strict=True):
        box = box_of(row)
        edge = frame.pixels[round(box.y + box.height) - 1, round(box.center.x)].astype(int)
        assert np.abs(edge - (80, 255, 80)).max() < 90, row
        assert frame.time_s == pytest.approx(float(row["time_s"]), abs=1e-4)


def test_track_writes_csv_alone_to_standard_output(track, images, clip, tmp_path):
    (images / "6.jpg").write_bytes(encode(np.zeros_like(clip.frames[0])))
    done = track(images)
    assert done.stdout.startswith("frame,time_s,target,x,y,width,height,score,state\n0,,0,")
    *seen, lost = rows_of(done.stdout)
    assert mean_iou([box_of(row) for row in seen], clip.ball[:5]) > 0.75
    assert (lost["frame"], lost["x"], lost["height"], lost["state"]) == ("5", "", "", "lost")
    assert "6/6" in done.stderr


def test_an_odd_frame_size_is_rendered(track, clip, tmp_path):
    (tmp_path / "odd").mkdir()
    for index in range(2):
        (tmp_path / "odd" / f"{index}.png").write_bytes(encode(clip.frames[0][:359, :639], ".png"))
    assert track(tmp_path / "odd", "--render", tmp_path / "out.MP4").returncode == 0
    assert [f.pixels.shape for f in open_video(tmp_path / "out.MP4").frames] == [(360, 640, 3)] * 2


def test_a_failed_run_keeps_its_rows_and_the_earlier_file(track, images, tmp_path):
    (images / "4.jpg").write_bytes(b"junk")
    (tmp_path / "out.csv").write_text("earlier")
    done = track(images, "--output", tmp_path / "out.csv", "--render", tmp_path / "out.mp4")
    assert (done.returncode, "4.jpg" in done.stderr) == (1, True)
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert len(rows_of((tmp_path / "out.partial.csv").read_text())) == 3
    assert len(list(open_video(tmp_path / "out.mp4").frames)) == 3


def test_a_terminated_run_keeps_its_outputs(process, clip, tmp_path):
    clip.write_sequence(tmp_path, 1)
    for number in range(2, 5000):
        (tmp_path / "img" / f"{number}.jpg").symlink_to("1.jpg")
    flags = ["--box=9,9,50,50", f"--server={process.address}", "--output=o.csv", "--render=o.mp4"]
    with subprocess.Popen([*GATRACK, "track", "img", *flags], cwd=tmp_path) as run:
        eventually(lambda: any(f.stat().st_size > 500 for f in tmp_path.glob(".gatrack-*/o.csv")))
        run.terminate()
    rows = rows_of((tmp_path / "o.csv").read_text())
    assert len(list(open_video(tmp_path / "o.mp4").frames)) == len(rows)
    assert run.returncode == 1


@pytest.mark.parametrize(
    ("method", "name", "frames", "status"),
    [
        ("VideoWriter.__init__", "SIGHUP", 1, 1),
        ("VideoWriter.write", "SIGINT", 1, 1),
        ("VideoWriter._encode", "SIGTERM", 1, 1),
        ("VideoWriter.close", "SIGTERM", 3, 0),
    ],
)
def test_a_signal_waits_for_a_write(process, clip, tmp_path, method, name, frames, status):
    clip.write_sequence(tmp_path, 3)
    script = f"""
import signal
from gatrack_cli import main
from gatrack_cli.formats import outputs
signal.signal(signal.SIGHUP, signal.SIG_DFL)
plain = outputs.{method}
outputs.{method} = lambda *given: signal.raise_signal(signal.{name}) or plain(*given)
main.main()
"""
    flags = ["--box=9,9,50,50", f"--server={process.address}", "--output=o.csv", "--render=o.mp4"]
    run = subprocess.run([GATRACK[0], "-c", script, "track", "img", *flags], cwd=tmp_path)
    assert len(rows_of((tmp_path / "o.csv").read_text())) == frames
    assert len(list(open_video(tmp_path / "o.mp4").frames)) == frames
    assert run.returncode == status


def test_track_names_what_is_wrong(track, images, tmp_path):
    (tmp_path / "notes.mp4").write_text("not a video")
    for flags, words in [
        ([tmp_path / "absent.mp4"], "absent.mp4 as a video: No such file"),
        ([tmp_path / "notes.mp4"], "cannot open"),
        ([images, "--box", "1,2,3"], "not X,Y,W,H"),
        ([images, "--box", "-50,0,20,20"], "outside the 640x360 frame"),
        ([images, "--output", images / "2.jpg"], "would overwrite an input"),
        ([images, "--render", tmp_path / "nowhere" / "a.mp4"], "there is no folder"),
        ([images, "--render", tmp_path / "a.txt"], "must end in .mp4"),
        ([images, "--model", "fast"], "cannot go with --server"),
    ]:
        done = track(*flags)
        assert (done.returncode > 0, done.stdout) == (True, "")
        assert words in done.stderr
        assert "Traceback" not in done.stderr


def test_eval_reports_the_mean_over_sequences(process, clip, tmp_path):
    clip.write_sequence(tmp_path / "long", 12)
    clip.write_sequence(tmp_path / "short", 3)
    report = json.loads(gatrack_command("eval", tmp_path, "--json").stdout)
    long, short = report["sequences"]
    assert (long["name"], long["frames"], short["frames"]) == ("long", 12, 3)
    assert report["success_auc"] == (long["success_auc"] + short["success_auc"]) / 2 > 0.75
    assert report["precision"] == 1
    table = gatrack_command("eval", tmp_path, "--server", process.address).stdout
    name, frames, success, precision, followed, wrong = table.splitlines()[-1].split()
    assert (name, frames, precision, followed, wrong) == ("mean", "15", "1.000", "1.000", "0.000")
    assert float(success) == pytest.approx(report["success_auc"], abs=0.02)


@pytest.mark.parametrize(
    ("line", "extras"),
    [
        ("serve", "server"),
        ("ui a.mp4", "ui"),
        ("ui --server=host:1", "ui"),
        ("track a.mp4 --model accurate", "accurate"),
        ("eval data --plot a.png", "bench"),
    ],
)
def test_a_missing_package_names_every_extra_needed(line, extras, monkeypatch):
    monkeypatch.setattr(main, "import_module", lambda _: __import__("not_installed"))
    said = CliRunner().invoke(main.main, line).stderr
    assert said.endswith(f'-m pip install "gatrack[{extras}]"\n')
