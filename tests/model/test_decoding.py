"""A frame is decoded once, and a JPEG at a reduced size gives the crops that the whole would."""

import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clips import encode, without
from gatrack import Point
from gatrack.errors import InvalidFrameError
from gatrack.geometry import FrameSize
from gatrack_model.decoding import decode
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
        # Reduced pixels average other groups of pixels than the halving of a region does.
        assert error.max() == 0 if expected.reduction == 1 else error.mean() < 3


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


def test_the_frame_that_loses_a_target_is_decoded_once(served, clip, monkeypatch):
    calls, imdecode = [], cv2.imdecode
    with served.client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        monkeypatch.setattr(cv2, "imdecode", lambda *given: calls.append(1) or imdecode(*given))
        assert session.update(encode(without(clip.frames[1], clip.ball[1]))).state == "lost"
    assert served.metric("batch_size_count") > len(calls) == 1
