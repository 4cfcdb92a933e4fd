"""Deep, HDR, damaged and false videos give the right pictures, or an error that names the cause."""

import io
import socket

import av
import cv2
import numpy as np
import PIL.Image
import pytest

import gatrack
from clips import encode, mean_iou
from gatrack import InvalidFrameError, VideoError, open_video
from gatrack.video import read_image
from streams import http_server
from videos import as_hdr, write_video

END = b"\xff\xd9"


@pytest.fixture(scope="module")
def small(clip):
    return [np.ascontiguousarray(frame[::4, ::4][:88]) for frame in clip.frames]


def pictures(source, **span):
    return np.array([frame.pixels for frame in open_video(source, **span).frames], int)


def thermal(frame):
    return cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY).astype(np.uint16) * 3 // 2 + 7800


@pytest.mark.parametrize("layout", ["gray16le", "gbrp16le", "yuv444p16le"])
def test_a_deep_video_is_stretched_as_its_folder_is(small, tmp_path, layout):
    frames = [thermal(frame) + np.uint16(40 * n) for n, frame in enumerate(small[:5])]
    for number, frame in enumerate(frames):
        cv2.imwrite(str(tmp_path / f"{number}.png"), frame)
    stored = frames if layout == "gray16le" else [np.dstack([frame] * 3) for frame in frames]
    path = write_video(tmp_path / "a.mkv", stored, "ffv1", pix_fmt=layout, gop_size=1)
    whole = pictures(path)
    assert np.abs(whole - pictures(tmp_path)).mean() < 1.5
    assert np.array_equal(pictures(path, start=3, reverse=True), whole[:2:-1])


def test_an_ordinary_10_bit_video_that_fades_in_is_not_stretched(small, tmp_path):
    frames = [small[0] // 16, *[small[0] // 2 + 60] * 3]
    path = write_video(tmp_path / "a.mkv", frames, "ffv1", pix_fmt="yuv444p10le", gop_size=1)
    assert np.abs(pictures(path) - frames).mean() < 2


@pytest.mark.parametrize("form", ["grey file", "colour file", "PIL"])
@pytest.mark.parametrize("max_side", [None, 400])
def test_the_sdk_tracks_thermal_frames(clip, form, max_side):
    frames = [thermal(frame) for frame in clip.frames[:12:2]]
    give = {
        "grey file": lambda frame: encode(frame, ".png"),
        "colour file": lambda frame: encode(np.dstack([frame] * 3), ".png"),
        "PIL": PIL.Image.fromarray,
    }[form]
    with gatrack.LocalClient(max_side=max_side) as client:
        session = client.start_session(give(frames[0]), clip.ball[0])
        boxes = [session.update(give(frame)).box for frame in frames[1:]]
        assert mean_iou(boxes, clip.ball[2:12:2]) > 0.75
        flattened = PIL.Image.open(io.BytesIO(encode(np.dstack([frames[0]] * 3), ".png")))
        with pytest.raises(InvalidFrameError, match="give the file's path"):
            session.update(flattened)
        with pytest.raises(InvalidFrameError, match="not a whole"):
            session.update(encode(frames[0], ".png")[:5000])


@pytest.mark.parametrize("curve", [16, 18])
def test_hdr_is_shown_in_its_own_colours(small, tmp_path, curve):
    tags = {"pix_fmt": "yuv444p10le", "colorspace": 9, "color_primaries": 9, "color_trc": curve}
    path = write_video(tmp_path / "a.mkv", [as_hdr(small[0], curve)], "ffv1", **tags)
    assert np.abs(pictures(path) - small[0]).mean() < 4


def test_rare_colour_matrices_are_read_or_named(small, tmp_path):
    def written(matrix):
        return write_video(tmp_path / "a.mkv", small[:1], pix_fmt="yuv444p", colorspace=matrix)

    assert np.abs(pictures(written(10)) - small[0]).mean() < 6
    for matrix, name in (8, "YCgCo"), (14, "ICtCp"):
        with pytest.raises(VideoError, match=name):
            pictures(written(matrix))


def damaged(jpeg):
    middle = len(jpeg) // 2
    yield jpeg[:middle] + jpeg[middle + 1400 :]
    yield jpeg[:middle] + END
    yield jpeg[:middle] + jpeg[middle - 1400 :]
    yield jpeg[:middle] + bytes(4 * middle) + END
    yield jpeg[:20] + bytes(2) + jpeg[20:middle] + END  # Behind a harmless flaw.


def test_a_damaged_jpeg_is_refused_wherever_it_is_read(clip, tmp_path):
    with gatrack.LocalClient() as whole, gatrack.LocalClient(max_side=320) as shrunk:
        for data in damaged(clip.jpegs[0]):
            (tmp_path / "0.jpg").write_bytes(data)
            with pytest.raises(VideoError, match="not a whole"):
                read_image(tmp_path / "0.jpg")
            for client, image in (whole, PIL.Image.open(io.BytesIO(data))), (shrunk, data):
                with pytest.raises(InvalidFrameError, match=r"truncated or damaged|not a whole"):
                    client.start_session(image, clip.ball[0])


def test_a_damaged_jpeg_in_a_video_names_its_frame(clip, tmp_path):
    padded = clip.jpegs[1][:-2] + bytes(30) + END
    for data in damaged(clip.jpegs[2]):
        (path := tmp_path / "a.mjpeg").write_bytes(clip.jpegs[0] + padded + data + clip.jpegs[3])
        with pytest.raises(VideoError, match="damaged at frame 2"):
            pictures(path)
        assert len(pictures(path, start=3)) == 1


def test_a_camera_s_damaged_jpegs_are_skipped(clip):
    def answer(request):
        request.begin(200, {"Content-Type": "multipart/x-mixed-replace;boundary=next"})
        for jpeg in [clip.jpegs[0]] * 3 + [clip.jpegs[20][:9000] + END] * 3:
            head = f"--next\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            request.wfile.write(head.encode() + jpeg + b"\r\n")

    seen = []
    with http_server(answer) as url, pytest.raises(VideoError, match="broke off"):
        seen.extend(frame.pixels for frame in open_video(f"{url}/cam", reconnect_s=0).frames)
    assert np.abs(np.array(seen, int) - clip.frames[0]).mean((1, 2, 3)).max() < 5


@pytest.mark.parametrize("suffix", ["ts", "m2ts"])
def test_frames_cut_out_of_mpeg_ts_are_missed(small, tmp_path, suffix):
    options = {"g": "5", "sc_threshold": "0"}
    path = write_video(tmp_path / f"a.{suffix}", small * 3, options=options)
    with av.open(path) as container:
        keys = [packet.pos for packet in container.demux() if packet.is_keyframe]
    whole = path.read_bytes()
    for first in range(1, 12):
        for start, stop in (keys[first], keys[first + 10]), (keys[first] + 300, keys[first + 9]):
            path.write_bytes(whole[:start] + whole[stop:])
            with pytest.raises(VideoError, match=r"damaged at frame \d+"):
                pictures(path)
    path.write_bytes(whole[: keys[2]] + whole[keys[12] :])
    with pytest.raises(VideoError, match=r"at frame 10: frames are missing after 0\.40 s"):
        pictures(path)


@pytest.mark.parametrize("suffix", ["ts", "m2ts", "flv"])
def test_an_uneven_rate_is_no_gap(small, tmp_path, suffix):
    times_ms = np.cumsum(np.random.default_rng(0).choice([20, 40, 300, 2000], 40)).tolist()
    path = write_video(tmp_path / f"a.{suffix}", small, times_ms=times_ms, gop_size=5)
    assert len(pictures(path)) == 40


@pytest.mark.parametrize(("name", "codec"), [("a.flv", "libx264"), ("a.wmv", "wmv2")])
def test_a_stretch_cut_out_of_flv_or_wmv_is_missed(small, tmp_path, name, codec):
    path = write_video(tmp_path / name, small * 2, codec, gop_size=5)
    assert len(pictures(path)) == 80
    with av.open(path) as container:
        keys = [packet.pos for packet in container.demux() if packet.is_keyframe]
    path.write_bytes(path.read_bytes()[: keys[3]] + path.read_bytes()[keys[9] :])
    with pytest.raises(VideoError, match="damaged at frame"):
        pictures(path)


def test_joined_recordings_are_no_gap(small, tmp_path):
    path = write_video(tmp_path / "a.ts", small[:9])
    path.write_bytes(path.read_bytes() * 2)
    assert len(pictures(path)) == 18


@pytest.mark.parametrize(
    "suffix", ["txt", "nfo", "bin", "idf", "mp4", "h264", "mjpg", "jpg", "svg"]
)
@pytest.mark.parametrize("text", ["", "Some notes on the footage.\n" * 1000, "<svg></svg>"])
def test_text_is_not_a_video(tmp_path, suffix, text):
    (path := tmp_path / f"notes.{suffix}").write_text(text[:16_000])
    with pytest.raises(VideoError, match="not a video"):
        pictures(path)


def test_cover_art_is_not_a_video(small, tmp_path):
    with av.open(tmp_path / "song.mp3", "w") as container:
        sound = container.add_stream("mp3", 8000, layout="mono")
        cover = container.add_stream("png", width=160, height=88, pix_fmt="rgb24")
        container.mux(cover.encode(av.VideoFrame.from_ndarray(small[0])) + cover.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(sound.encode(silence) + sound.encode())
    with pytest.raises(VideoError, match="not a video: it holds no video"):
        open_video(tmp_path / "song.mp3")


def playlist(target):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4", "list.sdp", "list"])
def test_a_file_leads_to_no_other_file_or_address(small, tmp_path, name):
    private = write_video(tmp_path / "private.ts", small[:3])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for text in [
            playlist(private),
            playlist(f"http://127.0.0.1:{port}/a.ts"),
            "ffconcat version 1.0\nfile private.ts\n",
            f"v=0\nc=IN IP4 127.0.0.1\nm=video {port} RTP/AVP 96\na=rtpmap:96 H264/90000\n",
        ]:
            (tmp_path / name).write_text(text)
            with pytest.raises(VideoError, match="is not followed"):
                open_video(tmp_path / name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("name", ["%d.png", "*.png"])
def test_a_name_is_no_pattern(small, tmp_path, name):
    for each in "1.png", "2.png":
        (tmp_path / each).write_bytes(encode(small[0], ".png"))
    with pytest.raises(VideoError, match="No such file"):
        open_video(tmp_path / name)
    (tmp_path / name).write_bytes(encode(small[9], ".png"))
    assert np.array_equal(pictures(tmp_path / name), [small[9]])


def test_hls_over_http_is_read_but_names_no_local_file(small, tmp_path):
    part = write_video(tmp_path / "part.ts", small[:5])
    files = {"/part.ts": part.read_bytes(), "/good.m3u8": playlist("part.ts").encode()}
    files["/bad.m3u8"] = playlist(part.as_uri()).encode()

    def answer(request):
        request.begin(200, {"Content-Length": len(files[request.path])})
        request.wfile.write(files[request.path])

    with http_server(answer) as url:
        assert len(pictures(f"{url}/good.m3u8")) == 5
        with pytest.raises(VideoError, match="cannot open"):
            open_video(f"{url}/bad.m3u8")
