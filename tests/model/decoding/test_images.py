"""A frame is decoded once, and a JPEG at a reduced size gives the crops that the whole would."""

import io
import subprocess
import sys

import cv2
import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clips import encode, without
from gatrack import Point
from gatrack.errors import InvalidFrameError, ServerFullError
from gatrack.geometry import FrameSize
from gatrack_model.decoding.images import decode
from gatrack_model.tracking.crops import Window

SIZE = FrameSize(640, 360)
CROP = 48
windows = st.builds(
    Window,
    st.builds(Point, st.floats(-50, 700), st.floats(-90, 450)),
    st.floats(10, 900),
    st.just(CROP),
)
SAVED = [
    {},
    {"subsampling": "4:4:4"},
    {"subsampling": "4:2:2", "optimize": True},
    {"restart_marker_rows": 1},
    {"progressive": True},
    {"mode": "L"},
    {"mode": "CMYK"},
    {"keep_rgb": True},
]


def saved(pixels, mode="RGB", **options):
    Image.fromarray(pixels[..., ::-1]).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@given(windows, windows, st.sampled_from(SAVED), st.sampled_from([SIZE, (636, 356), (631, 353)]))
def test_crops_agree_with_the_whole_frame_s(clip, expected, surprise, options, size):
    frame = saved(cv2.resize(clip.frames[3], size), **options)
    whole = cv2.imdecode(np.frombuffer(frame, np.uint8), cv2.IMREAD_COLOR)
    picture = decode(frame, 10**6, FrameSize(*size), expected.reduction)
    assert picture.size == size
    for window in expected, Window(surprise.center, max(expected.side, surprise.side), CROP):
        error = np.abs(picture.cut([window])[0].astype(int) - window.cut(whole))
        # Colour is not smoothed, and reduced pixels average other groups than a halving does.
        assert error.mean() < (1.5 if expected.reduction == 1 else 3)


def test_a_jpeg_is_reduced_as_far_as_its_size_divides(clip):
    for size, asked, given_ in (SIZE, 4, 4), (SIZE, 16, 8), ((636, 354), 4, 2), ((631, 354), 4, 1):
        picture = decode(saved(cv2.resize(clip.frames[0], size)), 10**6, FrameSize(*size), asked)
        assert picture.pixels.shape == (size[1] // given_, size[0] // given_, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_reduced_frame_too(clip, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    frame = saved(clip.frames[0], exif=exif)
    upright = cv2.imdecode(np.frombuffer(frame, np.uint8), cv2.IMREAD_COLOR)
    halved = cv2.resize(upright, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    picture = decode(frame, 10**6, FrameSize(*upright.shape[1::-1]), 2)
    assert np.abs(picture.pixels.astype(int) - halved).mean() < 2


@pytest.mark.parametrize("reduction", [1, 4])
def test_a_truncated_or_damaged_file_is_refused(clip, reduction):
    data = bytearray(good := saved(clip.frames[0]))
    # A scan that ends at coefficient 0 draws a warning, and a DC code of 255 bits an error.
    data[data.index(b"\xff\xda") + 12] = 0
    data[data.index(b"\xff\xc4") + 21] = 255
    for bad in good[:-2000], bytes(data):
        with pytest.raises(InvalidFrameError, match="truncated or damaged"):
            decode(bad, 10**6, SIZE, reduction)


@given(st.floats(0.1, 0.8), st.booleans(), st.sampled_from([1, 2]))
def test_a_jpeg_with_a_hole_or_a_false_end_is_refused(clip, place, has_tail, reduction):
    good = clip.jpegs[0]
    at = round(place * len(good))
    with pytest.raises(InvalidFrameError, match="truncated or damaged"):
        decode(good[:at] + (good[at + 1400 :] if has_tail else b"\xff\xd9"), 10**6, SIZE, reduction)


def test_a_webcam_s_padding_or_missing_end_marker_is_no_damage(clip):
    good = decode(clip.jpegs[0], 10**6).pixels.astype(int)
    unended = clip.jpegs[0][:-2]
    for padded in unended + bytes(40) + b"\xff\xd9", clip.jpegs[0] + bytes(999), unended:
        assert np.abs(decode(padded, 10**6).pixels - good).mean() < 1.5


def test_a_deep_png_is_stretched_to_8_bits():
    counts = np.linspace(7000, 7600, 640).astype(np.uint16)[None].repeat(360, 0)
    assert len(np.unique(decode(encode(counts, ".png"), 10**6).pixels)) == 256


def test_a_failed_allocation_is_not_called_damage(tmp_path):
    for suffix in ".jpg", ".png":
        (tmp_path / suffix).write_bytes(encode(np.zeros((6000, 6000), np.uint8), suffix))
    program = """
import resource, sys, psutil
from gatrack_model.decoding.images import decode
files = [open(name, "rb").read() for name in sys.argv[1:]]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 20_000_000, -1))
for data in files:
    try:
        decode(data, 10**8)
    except Exception as error:
        print(type(error).__name__)
"""
    output = subprocess.check_output([sys.executable, "-c", program, *tmp_path.iterdir()])
    assert output.split() == [ServerFullError.__name__.encode()] * 2


def test_the_frame_that_loses_a_target_is_decoded_once(served, clip, monkeypatch):
    calls, plain = [], simplejpeg.decode_jpeg
    with served.client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        monkeypatch.setattr(
            simplejpeg, "decode_jpeg", lambda *a, **k: calls.append(1) or plain(*a, **k)
        )
        assert session.update(encode(without(clip.frames[1], clip.ball[1]))).state == "lost"
    assert served.metric("batch_size_count") > len(calls) == 1
