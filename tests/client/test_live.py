"""Cameras and streams: the newest frame, breaks, and passwords."""

import itertools
import json
import signal
import ssl
import subprocess
import threading
import time
import traceback
from contextlib import closing

import cv2
import numpy as np
import pytest
import trustme

from clips import encode
from gatrack import Box, VideoError, open_video
from harness import GATRACK, eventually, gatrack_command
from streams import PASSWORD, RtspCamera, http_server
from tools import free_port
from videos import write_video


@pytest.fixture
def camera(clip, tmp_path):
    with RtspCamera([np.ascontiguousarray(f[::2, ::2]) for f in clip.frames[:4]], tmp_path) as made:
        yield made


def test_track_follows_rtsp_across_a_restart_until_ctrl_c(process, camera, clip, tmp_path):
    box = Box(*(value / 2 for value in clip.ball[1]))
    flags = [f"--box={','.join(map(str, box))}", f"--server={process.address}"]
    flags += ["--output=/dev/stdout", "--format=jsonl", "--render=seen.mp4"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen([*GATRACK, "track", camera.url, *flags], **pipes) as run:
        try:
            rows = [json.loads(run.stdout.readline()) for _ in range(3)]
            camera.stop()
            camera.start()
            while rows[-1]["time_s"] - rows[-2]["time_s"] < 0.5 or len(rows) < 5:
                rows.append(json.loads(run.stdout.readline()))
            # Frames pile up while it is stopped, and it must skip them.
            run.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            run.send_signal(signal.SIGCONT)
            rows += [json.loads(run.stdout.readline()) for _ in range(15)]
        finally:
            run.terminate()
        rows += map(json.loads, run.stdout)
        said = run.stderr.read()
    assert run.returncode == 0, said
    assert Box(*rows[-1]["targets"][0]["box"]).iou(box) > 0.5
    for before, after in itertools.pairwise(rows):
        assert after["time_s"] > before["time_s"]
        assert after["frame"] == before["frame"] + after["dropped"] + 1
    dropped = sum(row["dropped"] for row in rows)
    assert dropped > 0
    assert f"Dropped {dropped} of {rows[-1]['frame'] + 1} frames" in said
    assert f"rtsp://127.0.0.1:{camera.port} is back after" in said
    assert "w0rd" not in said
    assert len(list(open_video(tmp_path / "seen.mp4").frames)) == len(rows)


def test_a_slow_reader_gets_the_newest_frame_until_the_stream_stays_away(camera):
    video = open_video(camera.url, reconnect_s=0.2)
    first = next(video.frames)
    time.sleep(0.6)
    later = next(video.frames)
    assert (video.live, video.name) == (True, f"rtsp://127.0.0.1:{camera.port}")
    assert (first.index, first.time_s, first.pixels.shape) == (0, 0, (180, 320, 3))
    assert later.index > 3
    assert later.time_s == pytest.approx(later.index / 25, abs=0.05)
    with pytest.raises(VideoError, match="Unauthorized"):
        open_video(camera.url.replace("viewer", "stranger"))
    with pytest.raises(VideoError, match="is live"):
        open_video(camera.url, reverse=True)
    camera.stop()
    with pytest.raises(VideoError, match=r"not back within 0\.2 s.*refused"):
        list(video.frames)


def test_an_http_camera_is_live_and_an_http_file_is_whole(clip, tmp_path):
    small = [frame[::4, ::4] for frame in clip.frames[:12]]
    recording, jpeg = write_video(tmp_path / "a.mp4", small).read_bytes(), encode(small[0])

    def answer(request):
        if request.path == "/a.mp4":
            request.begin(200, {"Content-Length": len(recording)})
            return request.wfile.write(recording)
        request.begin(200, {"Content-Type": "multipart/x-mixed-replace;boundary=next"})
        for _ in range(10):
            head = f"--next\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            request.wfile.write(head.encode() + jpeg + b"\r\n")
            time.sleep(0.02)

    with http_server(answer) as url:
        for reverse in False, True:
            indexes = [frame.index for frame in open_video(f"{url}/a.mp4", reverse=reverse).frames]
            assert indexes == sorted(range(12), reverse=reverse)
        video = open_video(f"{url}/mjpg/video.cgi", end=16)
        assert video.live
        assert 10 <= max(frame.index for frame in video.frames) <= 16


def test_a_password_goes_only_to_a_host_with_a_trusted_certificate(clip, tmp_path, monkeypatch):
    def answer(request):
        asked.append(request.path)
        request.begin(200, {"Content-Length": len(clip.jpegs[0])})
        request.wfile.write(clip.jpegs[0])

    authority, tls, asked = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with http_server(answer, tls) as url:
        with pytest.raises(VideoError, match="SSL_CERT_FILE"):
            open_video(f"{url}/still")
        assert not asked
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert next(open_video(f"{url}/still").frames).pixels.shape == (360, 640, 3)


def test_a_local_camera_is_opened_again_and_released(monkeypatch):
    held, plugged = [], iter([True, False, True])

    class Camera:
        def __init__(self, number):
            self.is_open, self.left = next(plugged), 3
            held.append(self)

        def isOpened(self):  # noqa: N802
            return self.is_open

        def read(self):
            time.sleep(0.02)
            self.left -= 1
            return self.left >= 0, np.zeros((2, 2, 3), np.uint8)

        def release(self):
            held.remove(self)

    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    with closing(open_video(0).frames) as frames:
        assert next(frame for frame in frames if frame.index > 2).time_s > 1
    eventually(lambda: "gatrack-source" not in [t.name for t in threading.enumerate()], 5)
    assert held == []


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("rtsp://admin:SECRET@HOST/cam", "rtsp://127.0.0.1:.*refused"),
        (" RTSP://admin:SECRET@HOST/cam", "refused"),
        ("rtsp://HOST/user=admin_password=SECRET_channel=1", "refused"),
        ("http://HOST/video?password=SECRET", "refused"),
        ("rtsp://admin:SECRET/w0rd@HOST/cam", "%2F"),
        ("rtsp://admin:SECRET", "must look like"),
        ("rtsp:/admin:SECRET@HOST/cam", "must look like"),
        ("admin:SECRET@HOST/cam", "must look like"),
        ("HOST/video?pwd=SECRET", "must look like"),
        ("camera.invalid/video.cgi?u=admin&p=a SECRET", "must look like"),
        ("camera/user=admin_password=SECRET_channel=1", "must look like"),
        ("//HOST/SECRET/stream", "must look like"),
        ("ftp://admin:SECRET@HOST/cam", "only rtsp"),
    ],
)
def test_a_password_is_in_no_error(address, words):
    address = address.replace("SECRET", "w0rd").replace("HOST", f"127.0.0.1:{free_port()}")
    with pytest.raises(VideoError, match=words) as caught:
        open_video(address)
    shown = traceback.format_exception(caught.value.with_traceback(None))
    assert "w0rd" not in "".join(shown) + repr(caught.value.__context__)


def test_a_misplaced_address_is_not_quoted(tmp_path):
    address = f"rtsp://admin:a {PASSWORD}@127.0.0.1:{free_port()}/cam"
    track = ["track", "--box=1,1,9,9"]
    for arguments in [
        [*track, tmp_path, address],
        [*track, tmp_path / "a.mp4", "--output", address],
        ["ui", address],
        [address],
    ]:
        done = gatrack_command(*arguments)
        assert (done.returncode, "w0rd" in done.stderr) == (2, False), done.stderr
