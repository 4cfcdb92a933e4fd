"""`gatrack ui` as a process, through HTTP. test_ui_page.py drives its page."""

import contextlib
import json
import os
import pty
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import av
import cv2
import numpy as np
import pytest
from ui_process import Ui, unique_copy, write_video

import gatrack
from clips import mean_iou, without
from gatrack_cli.commands.demo_clip import HEIGHT, WIDTH
from gatrack_cli.ui import library
from gatrack_cli.ui.project import Project
from harness import GATRACK, eventually, gatrack_command
from tools import ROOT


@pytest.fixture(scope="module")
def shared_ui(tmp_path_factory, process):
    with Ui(tmp_path_factory.mktemp("ui"), "--server", process.address) as ui:
        yield ui


@pytest.fixture(scope="module")
def video(tmp_path_factory, clip):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", clip.frames[:20])


@pytest.fixture
def ui(shared_ui, video, tmp_path):
    shared_ui.upload(unique_copy(video, tmp_path))
    shared_ui.settled()
    return shared_ui


def test_frames_by_index_are_the_reader_s_for_turned_hevc_at_a_variable_rate(ui, clip, tmp_path):
    path, ticks = tmp_path / "phone.mov", [0, 1, 2, 9, 10, 14, 15, 30]
    with av.open(str(path), "w") as container:
        options = {"preset": "ultrafast", "x265-params": "log-level=none"}
        stream = container.add_stream("libx265", 30, options, width=WIDTH, height=HEIGHT)
        stream.set_display_rotation(90)
        for tick, pixels in zip(ticks, clip.frames[::5], strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    ui.upload(path)
    assert [ui.settled()[name] for name in ("width", "height", "count")] == [HEIGHT, WIDTH, 8]
    truth = [frame.pixels for frame in gatrack.open_video(path).frames]
    for index in 7, 0, 4, 3:
        facts, jpeg = ui.ask(f"/frames/{index}").split(b"\n", 1)
        shown = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
        assert [cv2.PSNR(shown, each) > 35 for each in truth] == [i == index for i in range(8)]
        assert json.loads(facts)["time"] == pytest.approx(ticks[index] / 30, abs=1e-3)
    assert "no frame 8" in ui.ask("/frames/8", status=400)["detail"]


def test_a_correction_overrules_only_what_follows_and_undo_brings_that_back(ui, clip):
    ui.mark(0, clip.ball[0])
    ui.mark(5, clip.fish[5])
    ui.track()
    ball, fish = ui.boxes(0), ui.boxes(1)
    assert mean_iou(ball.values(), clip.ball[:20]) > 0.7
    assert mean_iou(fish.values(), clip.fish[5:20]) > 0.7

    ui.mark(12, clip.fish[12], target=0)
    assert list(ui.boxes(0)) == list(range(13))
    ui.track()
    corrected = ui.boxes(0)
    assert mean_iou(corrected.values(), clip.ball[:12] + clip.fish[12:20]) > 0.7
    assert ui.boxes(1) == fish

    assert ui.ask("/history/undo", "POST") == [0, 12]
    assert ui.boxes(0) == ball
    ui.ask("/history/redo", "POST")
    assert ui.boxes(0) == corrected
    ui.ask("/history/undo", "POST")
    ui.ask("/targets/1", "DELETE")
    assert (ui.ask("/history/redo", "POST"), ui.boxes(0), ui.boxes(1)) == (None, ball, {})
    ui.ask("/history/undo", "POST")
    assert ui.boxes(1) == fish


def test_every_export_has_the_gap_of_an_ended_target_and_keeps_labels_as_text(ui, clip):
    label = '=1+1 <é> & "co"'
    ui.mark(2, clip.ball[2])
    ui.ask("/targets/0/end?frame=5", "POST")
    ui.mark(17, clip.ball[17], target=0)
    ui.ask("/targets/0", "PUT", label=label)
    ui.track()
    frames = [2, 3, 4, 17, 18, 19]
    assert [(int(row["frame"]), row["label"]) for row in ui.rows()] == [
        (frame, f"'{label}") for frame in frames
    ]
    lines = map(json.loads, ui.ask("/export/jsonl").splitlines())
    assert [line["frame"] for line in lines if line["targets"]] == frames
    assert [int(row.split(b",")[0]) - 1 for row in ui.ask("/export/mot").split()] == frames
    [track] = ElementTree.fromstring(ui.ask("/export/cvat")).iter("track")
    assert track.get("label") == label
    assert [int(box.get("frame")) for box in track if box.get("outside") == "0"] == frames


def test_stopping_and_going_on_gives_the_track_of_an_unbroken_run(ui, clip):
    ui.mark(0, clip.ball[0])
    ui.ask("/run", "POST")
    eventually(lambda: ui.ask()["run"]["frame"])
    ui.ask("/run", "DELETE")
    assert not ui.ask()["run"]["active"]
    assert 1 < len(ui.boxes()) < 20
    ui.mark(0, clip.ball[0])
    ui.track()
    assert mean_iou(ui.boxes(0).values(), ui.boxes(1).values()) > 0.995


def test_a_loss_shows_however_many_frames_share_a_pixel(ui, clip, tmp_path):
    gone = [without(*pair) for pair in zip(clip.frames[6:20], clip.ball[6:20], strict=True)]
    ui.upload(write_video(tmp_path / "gone.mp4", clip.frames[:6] + gone))
    ui.mark(0, clip.ball[0])
    ui.track()
    lost = [frame for frame, box in ui.boxes().items() if not box]
    assert lost
    assert [lost[0], 0] in ui.ask("/doubts")
    bins = ui.ask("/scores?first=0&last=19&size=4")
    assert [row[-1] for row in bins] == [any(f // 4 == i for f in lost) for i in range(5)]


def test_bad_input_is_explained_and_changes_nothing(ui, video, tmp_path):
    for mark, words in [
        ({"frame": 0, "positive": [[100, 110]]}, "--model accurate"),
        ({"frame": 0, "box": [900, 0, 9, 9]}, "outside"),
        ({"frame": 0, "box": [0, 0, 9]}, "required"),
        ({"frame": -1, "box": [0, 0, 9, 9]}, "no frame -1"),
        ({"frame": 0, "box": [0, 0, 9, 9], "target": 3}, "no target 3"),
    ]:
        assert words in ui.ask("/marks", "POST", 400, **mark)["detail"]
    assert (ui.ask()["targets"], ui.ask()["undo"]) == ([], 0)

    (notes := tmp_path / "notes.mp4").write_text("no video")
    assert ui.upload(notes, 400)["detail"].startswith("cannot open notes.mp4 as a video")
    assert "notes.mp4" not in [video["name"] for video in ui.ask()]


def test_a_video_that_is_cut_off_keeps_its_first_frames(ui, clip, tmp_path):
    path = write_video(tmp_path / "cut.mkv", clip.frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    ui.upload(path)
    state = ui.settled()
    assert 0 < state["count"] < 40
    assert state["problem"].startswith(f"cut.mkv is damaged at frame {state['count']}")


def test_only_the_page_s_own_origin_is_answered(ui, clip):
    ui.mark(0, clip.ball[0])
    video = f"/api/videos/{ui.key}"
    for method, path, headers in [
        ("GET", "/", {"Host": f"rebound.example:{ui.port}"}),
        ("GET", video, {"Origin": "http://other.example"}),
        ("GET", f"{video}/frames/0", {"Sec_Fetch_Site": "cross-site"}),
        ("GET", f"{video}/export/csv", {"Sec_Fetch_Site": "same-site"}),
        ("POST", f"{video}/history/undo", {"Origin": f"http://127.0.0.1:{ui.port + 1}"}),
        ("POST", f"{video}/history/undo", {"Origin": "null"}),
        ("POST", f"{video}/history/undo", {}),
    ]:
        assert ui.send(method, path, **headers)[0].status == 403, headers
    assert ui.ask()["undo"] == 1
    page, _ = ui.send("GET", "/", Host=f"localhost:{ui.port}")
    assert page.status == 200
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_without_the_token_nothing_is_read_or_changed(ui, clip):
    ui.mark(0, clip.ball[0])
    video, origin = f"/api/videos/{ui.key}", f"http://127.0.0.1:{ui.port}"
    for method, path in [
        ("GET", "/api/videos"),
        ("GET", "/%61pi/videos"),
        ("POST", "/api/videos?name=a.mp4"),
        ("GET", f"{video}/frames/0"),
        ("GET", f"{video}/export/csv"),
        ("POST", f"{video}/history/undo"),
        ("DELETE", video),
    ]:
        for given in "", "Bearer ", f"Bearer {ui.token[:-1]}", "Bearer é":
            assert ui.send(method, path, Origin=origin, Authorization=given)[0].status == 401
    assert ui.ask()["undo"] == 1
    page, text = ui.send("GET", f"/?token={ui.token}")
    assert "Set-Cookie" not in page.headers
    assert ui.token not in text.decode()


def test_the_browser_s_command_line_names_a_private_file_and_not_the_token(process, tmp_path):
    (opener := tmp_path / "xdg-open").write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/opened')
    opener.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    command = [*GATRACK, "ui", "--port=0", f"--folder={tmp_path}", f"--server={process.address}"]
    screen, terminal = pty.openpty()
    with (
        os.fdopen(screen) as printed,
        os.fdopen(terminal, "w") as output,
        subprocess.Popen(command, stdout=output, env=environment) as running,
    ):
        try:
            url, opened = printed.readline().split()[-1], tmp_path / "opened"
            eventually(lambda: opened.exists() and opened.read_text())
            page = Path(opened.read_text().strip())
            assert url.split("token=")[1] not in str(page)
            assert f"url={url}" in page.read_text()
            assert page.parent.stat().st_mode & 0o077 == 0
        finally:
            running.kill()


def test_work_outlives_the_command_the_cache_and_the_file_s_name(process, video, clip, tmp_path):
    path, server = unique_copy(video, tmp_path), f"--server={process.address}"
    with Ui(tmp_path, path, server) as ui:
        ui.settled()
        ui.mark(0, clip.ball[0])
        ui.ask("/targets/0/end?frame=10", "POST")
        ui.track()
        before = ui.boxes()
        second = gatrack_command("ui", path, server, "--port=0", f"--folder={tmp_path}", timeout=60)
        assert "open in another gatrack ui" in second.stderr
    shutil.rmtree(tmp_path / "frames")
    with Ui(tmp_path, path.rename(tmp_path / "moved.mp4"), server) as ui:
        ui.settled()
        assert ui.boxes() == before
        ui.ask("/history/undo", "POST")
        ui.track()
        assert mean_iou(ui.boxes().values(), clip.ball[:20]) > 0.7
        ui.process.send_signal(signal.SIGINT)
        assert ui.process.wait(30) == 0


@pytest.fixture
def shelf(process, tmp_path):
    """Opens the library afresh, as a new command does."""

    @contextlib.contextmanager
    def shelf():
        with (
            gatrack.Client(process.address) as client,
            closing(library.Library(tmp_path / "projects", tmp_path / "frames", client)) as videos,
        ):
            yield videos

    return shelf


def test_a_project_of_version_1_opens_whole(tmp_path):
    path = shutil.copy(ROOT / "tests/fixtures/project-v1.sqlite", tmp_path)
    box, clicks = gatrack.Box(1, 1, 2, 2), gatrack.Points([(4, 2)], [(0, 0)])
    with closing(Project(path, 8, 4)) as project:
        assert project.labels() == {0: "vélo", 1: ""}
        assert [(span.start, span.shape) for span in project.spans()] == [(0, box), (1, clicks)]
        first, second = project.results(0, 9).values()
        assert (first["0"].box, second["0"].box, second["0"].score) == (box, None, 0.25)
        assert second["1"].run_lengths.counts == (17, 2, 13)
        assert project.travel(1) == (1, 3)
        assert project.spans()[-1].shape is None


def test_each_renaming_is_a_step_of_its_own(tmp_path):
    path = shutil.copy(ROOT / "tests/fixtures/project-v1.sqlite", tmp_path)
    with closing(Project(path, 8, 4)) as project:
        spans, results = project.spans(), project.results(0, 9)
        for label in "bike", "bike", "":
            project.rename(0, label)
    with closing(Project(path, 8, 4)) as project:
        for direction, label in (-1, "bike"), (-1, "vélo"), (1, "bike"):
            assert project.travel(direction) == (0, None)
            assert project.labels() == {0: label, 1: ""}
            assert (project.spans(), project.results(0, 9)) == (spans, results)
        project.rename(1, "other")
        assert (project.history(), project.labels()) == ((4, 0), {0: "bike", 1: "other"})


def test_a_project_of_another_format_is_refused_untouched(shelf, video, tmp_path):
    with shelf() as videos:
        path = tmp_path / "projects" / f"{videos.add(video)}.sqlite"
    with closing(sqlite3.connect(path)) as project:
        project.execute("PRAGMA user_version = 2")
    stored = path.read_bytes()
    with shelf() as videos, pytest.raises(gatrack.GatrackError, match="format version 2"):
        videos.add(video)
    assert path.read_bytes() == stored


def test_the_cache_drops_closed_videos_and_decodes_them_again(shelf, video, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "CACHE_BYTES", 1000)
    other = unique_copy(video, tmp_path)
    with shelf() as videos:
        keys = [videos.add(video), videos.add(other)]
        assert len(list(videos.cache.iterdir())) == 2
    with shelf() as videos:
        videos.get(keys[0])
        assert [folder.name for folder in videos.cache.iterdir()] == keys[:1]
        other.rename(moved := tmp_path / "moved.mp4")
        with pytest.raises(gatrack.VideoError, match="has moved"):
            videos.get(keys[1])
        moved.rename(other)
        eventually(lambda: videos.get(keys[1]).frames.count == 20)


def is_closed(tmp_path, key):
    try:
        Project(tmp_path / "projects" / f"{key}.sqlite", WIDTH, HEIGHT).close()
    except gatrack.errors.FileError:
        return False
    return True


def read_whole(videos, path):
    key = videos.add(path)
    eventually(lambda: not videos.get(key).frames.is_reading)
    return key


def test_a_video_is_closed_once_it_is_idle_and_never_during_a_request(
    shelf, video, tmp_path, monkeypatch
):
    monkeypatch.setattr(library, "IDLE_S", 0.1)
    with shelf() as videos:
        with videos.using(key := videos.add(video)) as work:
            other = videos.add(unique_copy(video, tmp_path))
            eventually(lambda: not work.frames.is_reading and is_closed(tmp_path, other))
            videos.leave(key)
            assert work.frames.jpeg(19)
        eventually(lambda: is_closed(tmp_path, key))
        with videos.using(key) as work:
            assert work.frames.jpeg(19)


def test_only_the_latest_videos_stay_open(shelf, video, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "MOST_OPEN", 1)
    with shelf() as videos:
        keys = [read_whole(videos, path) for path in (video, unique_copy(video, tmp_path))]
        assert [is_closed(tmp_path, key) for key in keys] == [True, False]


def test_deleted_frames_are_decoded_again_while_the_video_is_open(shelf, video):
    with shelf() as videos:
        key = read_whole(videos, video)
        shutil.rmtree(videos.cache)
        eventually(lambda: videos.get(key).frames.count == 20)
        assert videos.get(key).frames.path.exists()


def test_a_deleted_folder_of_images_is_named_once_its_frames_are_gone_too(shelf, clip, tmp_path):
    (images := tmp_path / "images").mkdir()
    cv2.imwrite(str(images / "0.jpg"), clip.frames[0])
    with shelf() as videos:
        key = read_whole(videos, images)
        (images / "0.jpg").unlink()
        videos.leave(key)
        assert videos.get(key).frames.count == 1
        images.rmdir()
        shutil.rmtree(videos.cache)
        with pytest.raises(gatrack.VideoError, match=f"{images} has moved or been deleted"):
            videos.get(key)
