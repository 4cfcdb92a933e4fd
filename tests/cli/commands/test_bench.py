"""`gatrack bench`. Counts are checked here, and speeds are not."""

import asyncio
import json
import re
import signal
import subprocess
from itertools import islice

import cv2
import pytest
from click.testing import CliRunner

from gatrack.geometry import FrameSize
from gatrack_cli.commands.bench import footage
from gatrack_cli.commands.bench.load import Endpoint, Load, apply
from gatrack_cli.main import main
from harness import GATRACK, eventually, gatrack_command


def test_a_sweep_over_a_private_server_gives_a_table_json_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("GATRACK_THREADS", "1")
    loads = "--sessions=1,3", "--targets=2", "--size=320X240", "--seconds=2"
    loads += "--workers=2", "--senders=2"
    done = gatrack_command("bench", *loads, "--json", f"--plot={tmp_path}/sweep.png")
    report = json.loads(done.stdout)
    assert (report["model"], report["servers"]) == ("fast", 1)
    one, three = report["results"]
    assert (one["sessions"], three["sessions"], three["size"]) == (1, 3, "320x240")
    for row in one, three:
        assert row["updates_per_s"] == 2 * row["frames_per_s"] > 0
        assert row["p99_ms"] >= row["p50_ms"] > 0
        assert row["lost_share"] == 0
        assert list(row["stage_ms"]) == ["admit", "decode", "crop", "queue", "network"]
    assert one["batch_size"] == 2
    assert 1.5 * one["peak_memory_mb"] > three["peak_memory_mb"] > 100  # Counted by one sender.
    assert len(re.findall(r"^ +320x240 ", done.stderr, re.MULTILINE)) == 2
    assert cv2.imread(f"{tmp_path}/sweep.png").std() > 10


def test_a_refused_load_keeps_the_earlier_figures_and_leaves_no_session(process, clip, tmp_path):
    for index, jpeg in enumerate(clip.jpegs[:5]):
        (tmp_path / f"{index}.jpg").write_bytes(jpeg)
    own = f"--input={tmp_path}", "--box=" + ",".join(map(str, clip.ball[0])), "--size=1280x720"
    before = process.metrics()["gatrack_sessions",]
    loads = "--sessions=1,17", "--seconds=1", "--json"
    done = gatrack_command("bench", f"--server={process.address}", *own, *loads)
    assert done.returncode == 1 and f"{process.address}: the server is full" in done.stderr
    [row] = json.loads(done.stdout)["results"]
    assert (row["size"], row["lost_share"], row["batch_size"]) == ("1280x720", 0, None)
    assert process.metrics()["gatrack_sessions",] <= before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_load_ends_with_the_command(served, number):
    loads = "--sessions=2", "--size=320x240", "--rate=5", "--seconds=3600"
    command = [*GATRACK, "bench", f"--server={served.server.address}", *loads]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as bench:
        try:
            eventually(lambda: served.metric("frames_total", outcome="tracked") > 4)
            bench.send_signal(number)
            bench.wait(30)
            eventually(lambda: served.metric("sessions") == 0)
        finally:
            bench.kill()


def test_at_a_fixed_rate_latency_counts_from_when_a_frame_was_due(served, monkeypatch):
    advance = served.server.front.engine.advance

    async def slowly(*arguments):
        await asyncio.sleep(0.1)
        return await advance(*arguments)

    monkeypatch.setattr(served.server.front.engine, "advance", slowly)
    load = Load(footage.generate(FrameSize(320, 240), 1), sessions=1, rate=100, seconds=1)
    tally = asyncio.run(
        apply(load, Endpoint(served.server.address, None), lambda: asyncio.sleep(0), seed=0)
    )
    # Of 200 frames that fall due in the warm-up and the run, at most 20 can be answered.
    assert tally.frames <= 10 and len(tally.latencies_s) >= 185
    assert min(tally.latencies_s[: tally.frames], default=1) > 0.85


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--sessions 0", "not a whole number from 1"),
        ("--rate nan", "not a number from"),
        ("--size 720p", "such as 1280x720"),
        ("--size 64x64 --targets 100", "too small for 100"),
        ("--box 1,2,3,4", "go together"),
        ("--server a:1 --model fast", "cannot go with --server"),
        ("--metrics a:1", "one --metrics for each --server"),
        ("--plot absent/a.png", "folder that exists"),
        ("--model absent.safetensors", "absent.safetensors"),
    ],
)
def test_a_bad_option_is_named(arguments, words):
    done = CliRunner().invoke(main, ["bench", *arguments.split()])
    assert done.exit_code and words in done.output


def test_packets_go_on_past_the_end_of_the_clip(served):
    loads = "--sessions=2", "--size=320x240", "--seconds=1", "--json"
    done = gatrack_command("bench", f"--server={served.server.address}", "--packets", *loads)
    [row] = json.loads(done.stdout)["results"]
    assert (row["lost_share"], row["jpeg_kb"] < 2, row["frames_per_s"] > 0) == (0, True, True)
    clip = footage.generate(FrameSize(320, 240), 1).as_packets()
    with served.client.start_session(clip.first, clip.boxes) as session:
        assert all(result.box for result in session.track(islice(clip.playing(), 70)))
