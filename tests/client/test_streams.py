"""Live H.264 over each kind of connection, as frames and as packets."""

import subprocess
import sys
import time
from contextlib import closing
from itertools import islice, pairwise

import numpy as np
import pytest

import gatrack
from gatrack import VideoError, open_video
from gatrack._sources.demuxer import Link
from streams import RtspCamera, broadcast, http_server, play, ts_parts
from tools import ROOT, free_port
from videos import write_video

either_form = pytest.mark.parametrize("form", ["frames", "packets"])


@pytest.fixture(scope="module")
def small(clip):
    return [np.ascontiguousarray(frame[::4, ::4][:88]) for frame in clip.frames]


@pytest.fixture(scope="module")
def parts(small, tmp_path_factory):
    return ts_parts(tmp_path_factory.mktemp("stream") / "a.ts", small * 8)


@either_form
@pytest.mark.parametrize("scheme", ["http", "tcp", "udp"])
def test_a_stream_is_live_and_has_its_own_times(parts, scheme, form):
    with broadcast(scheme, parts) as address:
        video = open_video(address)
        assert (video.live, video.has_packets) == (True, True)
        with closing(getattr(video, form)) as pictures:
            seen = list(islice(pictures, 6))
    assert [each.time_s for each in seen] == pytest.approx([each.index / 10 for each in seen])
    assert seen[0].index == 0 < seen[1].index


def test_a_decoder_that_falls_behind_skips_to_a_keyframe(parts, monkeypatch):
    def slowed(link, packet):
        decoded.append(packet)
        time.sleep(0.1)

    decoded = []
    monkeypatch.setattr(Link, "is_damaged_jpeg", slowed)
    with broadcast("tcp", parts) as address:
        frames = list(open_video(address, end=50).frames)
    assert len(decoded) < 40
    assert [frame.time_s for frame in frames] == pytest.approx([f.index / 10 for f in frames])


def test_a_slow_caller_s_packets_go_on_from_a_keyframe(parts):
    with broadcast("tcp", parts) as address, closing(open_video(address).packets) as packets:
        seen = [next(packets)]
        while seen[-1].number == seen[0].number + len(seen) - 1:
            time.sleep(0.2)
            seen.append(next(packets))
    assert seen[-1].keyframe
    assert seen[-1].index == seen[-1].number - seen[0].number == round(10 * seen[-1].time_s)


def test_a_loss_in_mpeg_ts_leaves_out_a_number(parts):
    lossy = [*parts[:37], *parts[38:]]
    with broadcast("tcp", lossy) as address:
        numbers = [packet.number for packet in open_video(address, end=45).packets]
    assert set(range(34, 38)) - set(numbers)


@pytest.mark.parametrize("encoding", [{}, {"bf": "3", "g": "12"}])
def test_a_camera_s_packets_are_tracked_across_a_restart(connect, small, tmp_path, encoding):
    with RtspCamera(small[:4], tmp_path, **encoding) as camera:
        frames = (gatrack.Frame(packet, packet.index) for packet in open_video(camera.url).packets)
        with connect().start_session(next(frames), (18, 20, 14, 14), live=True) as session:
            results = session.track(frames)
            seen = list(islice(results, 8))
            camera.stop()
            camera.start()
            while seen[-1].timestamp - seen[-2].timestamp < 0.5:
                seen.append(next(results))
            seen += islice(results, 8)
    assert all(a.frame_id < b.frame_id and a.timestamp < b.timestamp for a, b in pairwise(seen))


@either_form
def test_a_live_playlist_plays_at_its_own_pace_until_it_is_over(parts, form):
    def answer(request):
        body = (
            parts[0][:564] + b"".join(parts[5 * int(request.path[1]) :][:5])
            if ".ts" in request.path
            else listed()
        )
        request.begin(200, {"Content-Length": len(body)})
        request.wfile.write(body)

    def listed():
        segments = "".join(f"#EXTINF:0.5,\n{n}.ts\n" for n in range(5 if asked else 3))
        ending = "#EXT-X-ENDLIST\n" * bool(asked)
        asked.append(1)
        return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{segments}{ending}".encode()

    asked = []
    with http_server(answer) as url:
        video = open_video(f"{url}/live.m3u8")
        seen = list(getattr(video, form))
    assert video.live
    assert 5 < len(seen) <= 15
    assert [each.time_s for each in seen] == pytest.approx([each.index / 10 for each in seen])


@pytest.mark.parametrize("kind", ["camera", "recording", "file"])
def test_standard_input_is_live_only_if_it_keeps_time(parts, tmp_path, kind):
    code = "import gatrack; v = gatrack.open_video('-', end=7); print(v.live, len(list(v.packets)))"
    (path := tmp_path / "a.ts").write_bytes(b"".join(parts))
    with path.open("rb") as file:
        pipes = {"stdin": file if kind == "file" else subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", code], bufsize=0, **pipes) as run:
            if kind != "file":
                play(parts, run.stdin.write, 0.15 * (kind == "camera"))
                run.stdin.close()
            is_live, count = run.stdout.read().split()
    assert is_live == (b"True" if kind == "camera" else b"False")
    assert count == b"8" or kind == "camera"


def test_a_bare_connection_leads_nowhere_else(small, tmp_path):
    private = write_video(tmp_path / "private.ts", small[:3])
    text = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{private.as_uri()}\n#EXT-X-ENDLIST\n"
    with broadcast("tcp", [text.encode()]) as address, pytest.raises(VideoError, match="followed"):
        open_video(address)


def test_srt_is_refused_with_a_way_round():
    with pytest.raises(VideoError, match="has no SRT"):
        open_video(f"srt://127.0.0.1:{free_port()}")


def test_the_example_many_cameras_goes_on_when_one_fails(process, small, tmp_path):
    paths = [write_video(tmp_path / f"{c} 1.mp4", small[:6], c) for c in ("libx264", "mpeg4")]
    sources = {"down": f"rtsp://127.0.0.1:{free_port()}/cam", "new": paths[0], "old": paths[1]}
    lines = [f'{name} "{source}" 18,20,14,14' for name, source in sources.items()]
    (listing := tmp_path / "cameras.txt").write_text("\n".join([*lines, "", "short line"]))
    command = [sys.executable, ROOT / "examples/many_cameras.py", listing, process.address]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = sorted(line.split()[:2] for line in done.stdout.splitlines())
    assert rows == [[name, str(n)] for name in ("new", "old") for n in range(1, 6)]
    failures = sorted(line.split()[:2] for line in done.stderr.splitlines())
    assert (done.returncode, failures) == (1, [["down", "failed:"], ["short", "failed:"]])
