"""Videos and image folders, as people really have them."""

from fractions import Fraction

import cv2
import numpy as np
import pytest

from clips import encode
from gatrack import VideoError, open_video
from videos import write_video

FORMATS = [
    ("mp4", "libx264"),
    ("mp4", "mpeg4"),
    ("mkv", "libx264"),
    ("webm", "libvpx"),
    ("avi", "mpeg4"),
    ("avi", "libx264"),
]


def write_images(folder, numbers_by_name):
    for name, number in numbers_by_name.items():
        (folder / name).write_bytes(encode(np.full((4, 4), number, np.uint8), ".png"))


@pytest.mark.parametrize(
    "names", [("F1.png", "f2.PNG", "f10.png"), ("0.25.png", "0.5.png", "10.png")]
)
def test_a_folder_is_read_in_counting_order(tmp_path, names):
    write_images(tmp_path, {"._f1.png": 9, "Thumbs.db": 9} | {n: i for i, n in enumerate(names)})
    assert [frame.pixels[0, 0, 0] for frame in open_video(tmp_path).frames] == [0, 1, 2]


def test_frames_mixed_with_their_masks_are_refused(tmp_path):
    write_images(tmp_path, {"0.jpg": 0, "0.png": 0})
    with pytest.raises(VideoError, match="holds both 0"):
        open_video(tmp_path)


def looks_like(pixels, expected):
    return pixels.shape == expected.shape and np.abs(pixels.astype(int) - expected).mean() < 6


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_rotated_video_is_read_as_opencv_displays_it(clip, tmp_path, degrees):
    stored = [np.rot90(clip.frames[0], -degrees // 90)]
    path = write_video(tmp_path / "phone.mp4", stored, turn=[degrees])
    [frame] = open_video(path).frames
    assert looks_like(frame.pixels, clip.frames[0])
    assert looks_like(frame.pixels, cv2.VideoCapture(str(path)).read()[1])


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_mirrored_video_is_turned_and_then_flipped(clip, tmp_path, degrees, axis):
    stored = [np.rot90(np.flip(clip.frames[0], axis), -degrees // 90)]
    path = write_video(tmp_path / "selfie.mp4", stored, turn=[degrees, axis == 1, axis == 0])
    assert looks_like(next(open_video(path).frames).pixels, clip.frames[0])


def test_narrow_pixels_are_widened(clip, tmp_path):
    stored = [cv2.resize(clip.frames[0], (480, 360), interpolation=cv2.INTER_AREA)]
    path = write_video(tmp_path / "camcorder.mp4", stored, sample_aspect_ratio=Fraction(4, 3))
    assert looks_like(next(open_video(path).frames).pixels, clip.frames[0])


def test_a_title_in_another_encoding_does_no_harm(clip, tmp_path):
    path = write_video(tmp_path / "old.mp4", clip.frames[:2], title="cafe!!")
    path.write_bytes(path.read_bytes().replace(b"cafe!!", b"caf\xe9!!"))
    assert len(list(open_video(path).frames)) == 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_that_outlasts_the_pictures_is_no_fault(clip, tmp_path, suffix):
    path = write_video(tmp_path / f"talk.{suffix}", clip.frames[:3], sound_s=2)
    assert len(list(open_video(path).frames)) == 3


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_a_whole_video_keeps_time_and_a_cut_one_is_an_error(clip, tmp_path, suffix, codec):
    path = write_video(tmp_path / f"cut.{suffix}", [f[::2, ::2] for f in clip.frames], codec)
    times = [frame.time_s for frame in open_video(path).frames]
    assert times == pytest.approx([index / 25 for index in range(40)])
    whole = path.read_bytes()
    for share in 0.7, 0.85:
        path.write_bytes(whole[: round(share * len(whole))])
        with pytest.raises(VideoError, match="at frame"):
            list(open_video(path).frames)
