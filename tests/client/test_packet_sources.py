"""`open_video(file).packets` gives the pictures of `frames`, or an error that names the cause."""

import gc
import re
from fractions import Fraction

import av
import numpy as np
import pytest

import gatrack
from clips import encode
from gatrack import Point, VideoError, open_video
from gatrack._session.reordering import Reorderer, Sent
from gatrack_model.decoding import headers
from gatrack_model.decoding.video import VideoDecoder
from gatrack_model.tracking.crops import Window
from videos import write_video

GROUPS = "keyint=10:min-keyint=10:scenecut=0:b-adapt=0"
X265 = {"x265-params": f"{GROUPS}:bframes=3:log-level=none:pools=none"}


def x264(more="bframes=3"):
    return {"options": {"x264-params": f"{GROUPS}:{more}"}}


KINDS = {
    "plain.avi": x264("bframes=0"),
    "plain.h264": x264("bframes=0"),
    "b-frames.flv": x264(),
    "open.mp4": x264("bframes=3:open-gop=1"),
    "open.ts": x264("bframes=3:open-gop=1"),
    "deep.mkv": {"codec": "libx265", "options": X265, "pix_fmt": "yuv420p10le"},
    "uneven.mp4": x264() | {"times_ms": [n * 40 + n // 3 * 70 for n in range(32)]},
    "narrow.mp4": x264() | {"turn": [90], "sample_aspect_ratio": Fraction(4, 3)},
}


@pytest.fixture(scope="module")
def small(clip):
    """Each differs clearly from its neighbours."""
    return [
        np.roll(f[::4, ::4][:88], 9 * n, 1) // 2 + n % 4 * 30
        for n, f in enumerate(clip.frames[:32])
    ]


def decoded(packets):
    """As a session's decoder gives them: the first by itself, and then the rest."""
    order, (first, *rest) = Reorderer(10**8), packets
    alone = [order.first(first)]
    for pictures in alone, [each for packet in rest for each in order.push(packet)] + order.flush():
        sent, decoder = Sent(), VideoDecoder(10**6)
        for picture in pictures:
            units = sent.units_for(picture)
            yield picture.packet, decoder.picture(units, None, decoder.check(units))


def assert_as_frames(path, **span):
    video = open_video(path, **span)
    packets, frames = list(video.packets), list(open_video(path, **span).frames)
    for (packet, planes), frame in zip(decoded(packets), frames, strict=True):
        assert (packet.index, packet.time_s) == (frame.index, frame.time_s), span
        assert planes.size == video.size == frame.pixels.shape[1::-1]
        window = Window(Point(44, 44), 80, 40)
        assert np.abs(planes.cut([window])[0] - window.cut(frame.pixels).astype(int)).mean() < 3
    return packets


def remux(source, path, change):
    with av.open(source) as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in change([each for each in old.demux() if each.size]):
            packet.stream = stream
            new.mux(packet)
    return path


@pytest.mark.parametrize("name", KINDS)
def test_any_span_of_packets_gives_its_frames(small, tmp_path, name):
    path = write_video(tmp_path / name, small, **KINDS[name])
    assert [packet.number for packet in assert_as_frames(path)] == list(range(32))
    for start in range(6, 13):
        packets = assert_as_frames(path, start=start, end=2 * start + 3)
        assert all(packet.shown for packet in packets)
        for each in (each for packet in packets for each in packet.earlier):
            assert each.shown == (start <= each.index <= 2 * start + 3)


@pytest.mark.parametrize("turn", [[d, *flip] for d in (0, 90, 180, -90) for flip in ([], [True])])
def test_packets_are_turned_as_frames_are(small, tmp_path, turn):
    assert_as_frames(write_video(tmp_path / "a.mp4", small[:1], turn=turn))


@pytest.mark.parametrize("name", ["open.mp4", "open.ts", "deep.mkv"])
@pytest.mark.parametrize("cut", ["trimmed", "at a keyframe", "between keyframes"])
def test_a_cut_file_begins_where_its_frames_do(small, tmp_path, name, cut):
    def change(packets):
        if cut != "trimmed":
            key = [n for n, each in enumerate(packets) if each.is_keyframe][1]
            return packets[key - 3 * (cut == "between keyframes") :]
        shift = sorted(each.pts for each in packets)[13]  # MP4 hides those before 0.
        for each in packets:
            each.pts, each.dts = each.pts - shift, None if each.dts is None else each.dts - shift
        return packets

    whole = write_video(tmp_path / name, small, **KINDS[name])
    packets = assert_as_frames(remux(whole, tmp_path / f"cut-{name}", change))
    assert len(packets) < 32 or name != "open.mp4"


def test_joined_recordings_may_change_their_depth(small, tmp_path):
    depths = "bframes=1", "bframes=3", "bframes=0"
    parts = [write_video(tmp_path / "a.ts", small[:9], **x264(b)).read_bytes() for b in depths]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert [p.format.reorder_depth for p in assert_as_frames(path)][9::9] == [2, 0]


def test_a_depth_that_is_not_declared_is_found_from_the_times(small, tmp_path):
    def undeclared(found):
        """The sequence header without its optional end, and filled up to its old length."""
        headers._h264(bits := headers._Bits(found[1]))
        bits.take(1)
        bits.skip_golombs(4 * bits.take(1))
        kept = (bits._digits[: bits._at] + "01").ljust(8 * len(found[1]), "0")
        return b"\0\0\x01\x67" + int(kept, 2).to_bytes(len(found[1]))

    plain = write_video(tmp_path / "a.ts", small * 8, **x264("bframes=0")).read_bytes()
    later = write_video(tmp_path / "a.ts", small, **x264()).read_bytes()
    (right := tmp_path / "right.ts").write_bytes(plain + later)
    later = re.sub(rb"(?s)\0\0\x01\x67(.*?)(?=\0\0\0\x01)", undeclared, later)
    (path := tmp_path / "a.ts").write_bytes(plain + later)
    found = [list(decoded(open_video(each, start=250).packets)) for each in (path, right)]
    assert [packet.format.reorder_depth for packet, _ in found[0]][6::31] == [0, 2]
    window = [Window(Point(44, 44), 80, 40)]
    for (packet, planes), (expected, others) in zip(*found, strict=True):
        assert packet.index == expected.index
        assert np.array_equal(planes.cut(window), others.cut(window))


def test_a_session_tells_two_files_apart_whose_numbers_follow_on(small, tmp_path):
    def last_picture(*parts):
        order, sent, decoder = Reorderer(10**8), Sent(), VideoDecoder(10**6)
        for picture in [each for part in parts for packet in part for each in order.push(packet)]:
            units = sent.units_for(picture)
            planes = decoder.picture(units, None, decoder.check(units))
        return planes.cut([Window(Point(44, 44), 80, 40)])

    one = write_video(tmp_path / "a.mp4", small[:8], **x264("bframes=0"))
    other = write_video(tmp_path / "b.mp4", small[:9:-1], **x264("bframes=0"))
    rest = list(open_video(other, start=4, end=6).packets)
    assert np.array_equal(last_picture(open_video(one, end=3).packets, rest), last_picture(rest))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_a_cut_or_a_gap_gives_the_error_of_the_frames(small, tmp_path, suffix):
    def outcome(form):
        indexes = []
        try:
            indexes.extend(each.index for each in getattr(open_video(path), form))
        except VideoError as error:
            return sorted(indexes), str(error)

    whole = (path := write_video(tmp_path / f"a.{suffix}", small * 2, **x264())).read_bytes()
    with av.open(path) as container:
        keys = [packet.pos for packet in container.demux() if packet.is_keyframe]
    faults = [whole[: keys[3] + 300], whole[: keys[3]]] * (suffix != "ts")
    for data in faults + [whole[: keys[2]] + whole[keys[4] :]] * (suffix != "mp4"):
        path.write_bytes(data)
        assert outcome("packets") == outcome("frames") is not None


@pytest.mark.parametrize(
    ("name", "how", "cause"),
    [
        ("a.mp4", {"codec": "mpeg4"}, "it is mpeg4"),
        ("a.avi", x264(), "B-frames"),
        ("a.h264", x264(), "B-frames"),
        ("a.hevc", {"codec": "libx265", "options": X265}, "B-frames"),
        ("a.mp4", x264("interlaced=1"), "interlaced"),
        ("a.mkv", {"codec": "libx265", "pix_fmt": "gray10le"}, "raw counts"),
    ],
)
def test_what_cannot_go_as_packets_says_why_and_still_gives_frames(
    small, tmp_path, name, how, cause
):
    video = open_video(write_video(tmp_path / name, small[:9], **how))
    assert not video.has_packets
    with pytest.raises(VideoError, match=cause):
        next(video.packets)
    assert len(list(video.frames)) == 9


def test_other_refusals(small, tmp_path):
    (tmp_path / "0.jpg").write_bytes(encode(small[0]))
    path = write_video(tmp_path / "a.mkv", small[:2], pix_fmt="yuv444p", colorspace=8)
    refused = {"images": open_video(tmp_path), "pixels": open_video(0), "YCgCo": open_video(path)}
    for cause, video in (refused | {"reverse": open_video(path, reverse=True)}).items():
        with pytest.raises(VideoError, match=cause):
            next(video.packets)
    video = open_video(write_video(tmp_path / "a.mp4", small[:2]))
    assert video.has_packets
    assert len(list(video.frames)) == 2
    with pytest.raises(VideoError, match="open it again"):
        next(video.packets)


def test_a_packet_keeps_a_bounded_number_alive(small, tmp_path):
    frames = [frame[:16, :16] for frame in small] * 35
    path = write_video(tmp_path / "a.mp4", frames, **x264("keyint=infinite:bframes=3"))
    assert max(len(packet.earlier) for packet in open_video(path).packets) < 1024
    last = next(open_video(path, start=1000).packets)
    gc.collect()
    assert sum(type(each) is gatrack.Packet for each in gc.get_objects()) < 1500
    assert last.earlier[0].keyframe
    with pytest.raises(VideoError, match="too far from a keyframe"):
        next(open_video(path, start=1100).packets)
