"""The same clip in every form that people have it in gives the same track."""

import csv
import io
import json
import struct
import unicodedata

import cv2
import numpy as np
import PIL.Image
import pytest

import gatrack
from clips import encode, mean_iou
from gatrack import Box, VideoError, open_video
from harness import gatrack_command
from videos import as_hdr, write_video

LENGTH = 6
STEADY_MS = [40 * index for index in range(LENGTH)]
UNEVEN_MS = [0, 33, 50, 180, 200, 420]
HLG = {"pix_fmt": "yuv420p10le", "colorspace": 9, "color_primaries": 9, "color_trc": 18}


def grey(frame):
    return cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)


def video(name, codec="libx264", store=lambda frame: frame, **options):
    return lambda folder, frames: write_video(
        folder / name, [*map(store, frames)], codec, **options
    )


def images(name, to_bytes):
    def write(folder, frames):
        for number, frame in enumerate(frames, 8):
            (folder / name.format(number)).write_bytes(to_bytes(frame))
        for stray in ".DS_Store", "Thumbs.db", "desktop.ini", "._" + name.format(8):
            (folder / stray).write_bytes(b"junk")
        (folder / "old.jpg").mkdir()
        return folder

    return write


def turned(frame, format):
    image, file = PIL.Image.fromarray(np.rot90(frame)[..., ::-1]), io.BytesIO()
    exif = image.getexif()
    exif[0x0112] = 6
    image.save(file, format, exif=exif)
    return file.getvalue()


def deep(frame, gain, floor=0):
    values = grey(frame).astype(np.uint16) * gain + floor
    values[5, 5] = 65_535  # A hot pixel.
    return values


def packed_12_bit_tiff(frame):
    """No library here writes one."""
    left, right = (grey(frame).astype(np.uint32) * 16).reshape(-1, 2).T
    data = (left << 12 | right).astype(">u4").view(np.uint8).reshape(-1, 4)[:, 1:].tobytes()
    tags = {256: frame.shape[1], 257: len(frame), 258: 12, 259: 1, 262: 1, 273: 8, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\7\0" + entries + bytes(4)


def stack(folder, frames):
    cv2.imwritemulti(str(folder / "stack.TIF"), [deep(frame, 16) for frame in frames])
    return folder / "stack.TIF"


def odd(frame):
    return frame[:-1, :-1]


PHONE = {"store": np.rot90, "turn": [-90], "times_ms": UNEVEN_MS}
HDR_PHONE = PHONE | HLG | {"store": lambda frame: np.rot90(as_hdr(frame, 18))}
FORMS = {
    "turned, uneven rate": (video("IMG_0001.MOV", **PHONE), UNEVEN_MS),
    "turned 10-bit HDR HEVC": (video("hdr.mov", "libx265", **HDR_PHONE), UNEVEN_MS),
    "uneven VP9": (video("a.webm", "libvpx-vp9", times_ms=UNEVEN_MS), UNEVEN_MS),
    "late start": (video("a.mkv", times_ms=[5000 + ms for ms in UNEVEN_MS]), UNEVEN_MS),
    "odd VP8": (video("odd.webm", "libvpx", odd), STEADY_MS),
    "odd H.264": (video("odd.mp4", "libx264", odd, pix_fmt="yuv444p"), STEADY_MS),
    "accents": (video(unicodedata.normalize("NFD", "été à 12:30 @50%d 雪.mp4")), STEADY_MS),
    "unpadded, upper case": (images("Bild é {}.JPG", encode), None),
    "EXIF JPEG": (images("{}.jpeg", lambda frame: turned(frame, "JPEG")), None),
    "EXIF TIFF": (images("{}.tif", lambda frame: turned(frame, "TIFF")), None),
    "grey TIFF": (images("{}.TIFF", lambda frame: encode(grey(frame), ".tif")), None),
    "12 bits in 16": (images("{}.tif", lambda frame: encode(deep(frame, 16), ".tif")), None),
    "12 bits packed": (images("{}.tif", packed_12_bit_tiff), None),
    "16 bits": (images("{}.tif", lambda frame: encode(frame * np.uint16(257), ".tif")), None),
    "thermal": (images("{}.png", lambda frame: encode(deep(frame, 2, 7000), ".png")), None),
    "float": (images("{}.tif", lambda frame: encode(grey(frame) / np.float32(255), ".tif")), None),
    "thermal video": (
        video("a.mkv", "ffv1", lambda f: deep(f, 2, 7000), pix_fmt="gray16le"),
        STEADY_MS,
    ),
    "TIFF stack": (stack, None),
}


@pytest.fixture(scope="module")
def small(clip):
    """Frames far enough apart that a wrong order would show, and the ball in each."""
    frames = [np.ascontiguousarray(frame[40:220, :320]) for frame in clip.frames[: 2 * LENGTH : 2]]
    return frames, [Box(x, y - 40, w, h) for x, y, w, h in clip.ball[: 2 * LENGTH : 2]]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_track_and_true_times(process, small, tmp_path, form):
    (write, times_ms), (frames, truth) = FORMS[form], small
    read = list(open_video(write(tmp_path, frames)).frames)
    times = [ms / 1000 for ms in times_ms] if times_ms else [None] * LENGTH
    assert [frame.time_s for frame in read] == pytest.approx(times)
    for frame, clean in zip(read, frames, strict=True):
        seen, expected = (grey(pixels)[:179, :319].ravel() for pixels in (frame.pixels, clean))
        assert np.corrcoef(seen, expected)[0, 1] > 0.97
        assert seen.std() > 0.8 * expected.std()
    with gatrack.Client(process.address) as client:
        session = client.start_session(read[0].pixels, truth[0])
        boxes = [result.box for result in session.track(frame.pixels for frame in read[1:])]
    assert mean_iou(boxes, truth[1:]) > 0.75


def test_a_phone_video_through_the_command(process, small, tmp_path):
    frames, truth = small
    path = video("vidéo d'été.MOV", "libx265", **HDR_PHONE)(tmp_path, frames)
    flags = [f"--box={','.join(map(str, truth[0]))}", "--server", process.address]
    done = gatrack_command("track", path, *flags, "--max-side=200", "--format=jsonl")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [1000 * row["time_s"] for row in rows] == pytest.approx(UNEVEN_MS)
    assert mean_iou([Box(*row["targets"][0]["box"]) for row in rows], truth) > 0.75


def test_a_damaged_video_keeps_its_rows_and_names_the_frame(process, clip, tmp_path):
    path = write_video(tmp_path / "cut.mp4", [frame[::4, ::4] for frame in clip.frames[:20]])
    path.write_bytes(path.read_bytes()[:-400])
    flags = ["--box=18,20,14,14", "--server", process.address, "--output", tmp_path / "a.csv"]
    done = gatrack_command("track", path, *flags)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert (done.returncode, 0 < len(rows) < 20) == (1, True)
    assert f"cut.mp4 is damaged at frame {len(rows)}" in done.stderr
    # Its good part can be read backwards without complaint.
    assert len(list(open_video(path, end=len(rows) - 1, reverse=True).frames)) == len(rows)


@pytest.mark.parametrize(
    ("name", "codec", "share", "words"),
    [("a.mkv", "libx264", 0.1, "frames are missing"), ("a.avi", "mpeg4", 0.002, "picture")],
)
def test_damage_in_the_middle_is_not_passed_over(clip, tmp_path, name, codec, share, words):
    path = write_video(tmp_path / name, [f[::2, ::2] for f in clip.frames], codec, gop_size=8)
    data = bytearray(path.read_bytes())
    middle, length = len(data) // 2, round(share * len(data))
    data[middle : middle + length] = bytes(length)
    path.write_bytes(data)
    with pytest.raises(VideoError, match=f"damaged at frame \\d+: .*{words}"):
        list(open_video(path).frames)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mov", "libx265"), ("a.webm", "libvpx"), ("a.avi", "libx264"), ("a.h264", "libx264")],
)
def test_backwards_gives_the_very_same_frames(clip, tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr("gatrack._sources.video_file._REVERSE_BYTES", 100_000)  # Less than a group.
    path = write_video(tmp_path / name, [f[::4, ::4] for f in clip.frames], codec, gop_size=12)

    def read(**span):
        return [
            (f.index, f.time_s, hash(f.pixels.data.hex())) for f in open_video(path, **span).frames
        ]

    whole = read()
    assert read(reverse=True) == whole[::-1]
    assert read(start=7, end=29) == whole[7:30] == read(start=7, end=29, reverse=True)[::-1]
    for span in {"start": 40}, {"end": 40, "reverse": True}:
        with pytest.raises(VideoError, match="no frame 40; its last is 39"):
            read(**span)


def test_a_size_that_changes_midway_is_kept(clip, tmp_path):
    parts = [write_video(tmp_path / f"{n}.h264", [clip.frames[0][::n, ::n]] * 2) for n in (2, 4)]
    parts[0].write_bytes(b"".join(part.read_bytes() for part in parts))
    assert [frame.pixels.shape for frame in open_video(parts[0]).frames] == [(180, 320, 3)] * 4
