"""A JPEG that is decoded in part gives the crops that the whole one would."""

import io
import weakref

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gatrack import Point
from gatrack.errors import InvalidFrameError
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.motion import FrameSize
from gatrack_server.decoding import decode
from gatrack_server.engine import engine

SIZE = FrameSize(640, 360)
CROP = 48
NEAR_THE_TOP = Window(Point(100, 40), 60, CROP)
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
    return pb.Frame(encoded=file.getvalue())


@given(windows, windows, st.sampled_from(SAVED), st.sampled_from([SIZE, (636, 356), (631, 353)]))
def test_crops_agree_with_the_whole_frame_s(clip, expected, surprise, options, size):
    frame = saved(cv2.resize(clip.frames[3], size), **options)
    whole = cv2.imdecode(np.frombuffer(frame.encoded, np.uint8), cv2.IMREAD_COLOR)
    picture = decode(frame, 10**6, FrameSize(*size), [expected])
    assert picture.size == size
    for window in expected, Window(surprise.center, max(expected.side, surprise.side), CROP):
        error = np.abs(picture.cut(window).astype(int) - window.cut(whole))
        # Reduced pixels average other groups of pixels than the halving of a region does.
        assert error.max() <= 1 if expected.reduction == 1 else error.mean() < 3


def test_only_what_the_windows_need_is_decoded(clip, capfd):
    frame, wide = saved(clip.frames[0]), Window(Point(300, 20), 200, CROP)
    assert decode(frame, 10**6, SIZE, [NEAR_THE_TOP]).pixels.shape == (96, 640, 3)
    assert decode(frame, 10**6, SIZE, [wide]).pixels.shape == (40, 160, 3)
    assert decode(frame, 10**6, SIZE, [wide, NEAR_THE_TOP]).pixels.shape == (160, 640, 3)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_square_frame_too(clip, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    frame = saved(clip.frames[0][:, :360], exif=exif)
    upright = cv2.imdecode(np.frombuffer(frame.encoded, np.uint8), cv2.IMREAD_COLOR)
    picture = decode(frame, 10**6, FrameSize(360, 360), [NEAR_THE_TOP])
    assert np.array_equal(picture.cut(NEAR_THE_TOP), NEAR_THE_TOP.cut(upright))


def test_a_truncated_file_is_refused_even_if_the_target_s_rows_arrived(clip):
    data = saved(clip.frames[0]).encoded
    with pytest.raises(InvalidFrameError, match="truncated"):
        decode(pb.Frame(encoded=data[:-2000]), 10**6, SIZE, [NEAR_THE_TOP])


def test_a_damaged_file_never_shows_the_frame_that_was_decoded_before(clip):
    good = saved(clip.frames[0])
    data = bytearray(good.encoded)
    # A scan that ends at coefficient 0 draws a warning, and a DC code of 255 bits an error.
    data[data.index(b"\xff\xda") + 12] = 0
    data[data.index(b"\xff\xc4") + 21] = 255
    decode(good, 10**6, SIZE, [NEAR_THE_TOP])
    with pytest.raises(InvalidFrameError, match="damaged"):
        decode(pb.Frame(encoded=bytes(data)), 10**6, SIZE, [NEAR_THE_TOP])


def test_a_frame_that_waits_for_the_device_holds_no_pixels(served, clip, monkeypatch):
    pictures, held, runner = [], [], served.server.engine._device.runner
    step = runner.model.step

    def decode_and_note(*arguments):
        picture = decode(*arguments)
        pictures.append(weakref.ref(picture))
        return picture

    def note_and_step(*inputs):
        held.append(pictures[-1]() is not None)
        return step(*inputs)

    monkeypatch.setattr(engine, "decode", decode_and_note)
    monkeypatch.setattr(runner.model, "step", note_and_step)
    with served.client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        assert session.update(clip.jpegs[1]).box.iou(clip.ball[1]) > 0.7
    assert held == [False]
