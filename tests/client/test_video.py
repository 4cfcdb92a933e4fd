"""Videos and image folders, as people really have them."""

import io
import struct
import zlib
from fractions import Fraction

import cv2
import numpy as np
import PIL.Image
import pytest

from clips import encode
from gatrack import VideoError, open_video
from gatrack.video import read_image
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
    "names",
    [
        ("F1.png", "f2.PNG", "f10.png"),
        ("0.25.png", "0.5.png", "10.png"),
        ("frame_1.0.png", "frame_1.05.png", "frame_1.1.png"),
        ("t0.25s.png", "t0.5s.png", "t0.75s.png"),
        ("t1s.png", "t1,05s.png", "t1,1s.png"),
        ("12.30.01.25.png", "12.30.01.5.png", "12.30.01.75.png"),
        ("clip_1.9.png", "clip_1.10.png", "clip_1.11.png"),
        ("1.9.png", "1.10.png", "2.1.png"),
        ("clip_1.7.png", "clip_1.9.png", "clip_1.11.png"),
        ("cam1.001.png", "cam1.999.png", "cam1.1000.png"),
        ("cam1.05.png", "cam1.55.png", "cam1.105.png"),
        ("t1.05.png", "t1.125.png", "t1.25.png"),
        ("t1.133333.png", "t1.16.png", "t1.9.png"),
    ],
)
def test_a_folder_is_read_in_counting_order(tmp_path, names):
    write_images(tmp_path, {"._f1.png": 9, "Thumbs.db": 9} | {n: i for i, n in enumerate(names)})
    assert [frame.pixels[0, 0, 0] for frame in open_video(tmp_path).frames] == [0, 1, 2]


@pytest.mark.parametrize("numbers", [(3, 8, 14, 27), (3, 7, 12, 48, 133)])
def test_names_that_may_be_times_or_counts_are_refused(tmp_path, numbers):
    write_images(tmp_path, {f"a_1.{number}.png": 0 for number in numbers})
    with pytest.raises(VideoError, match="order of the images"):
        open_video(tmp_path)


def test_frames_mixed_with_their_masks_are_refused(tmp_path):
    write_images(tmp_path, {"0.jpg": 0, "0.png": 0})
    with pytest.raises(VideoError, match="holds both 0"):
        open_video(tmp_path)


def noise(dtype, channels, top=255):
    return (np.random.default_rng(0).random((16, 24, channels)) * top).astype(dtype)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tif"])
def test_an_image_is_read_as_opencv_reads_it_and_a_cut_one_is_refused(tmp_path, suffix, channels):
    pixels, path = noise("u1", channels), tmp_path / f"0{suffix}"
    pixels[..., 3:] = 255
    path.write_bytes(whole := encode(pixels, suffix))
    read = read_image(path)
    assert np.array_equal(read, cv2.imread(str(path)))
    assert read.flags.writeable
    path.write_bytes(whole[: len(whole) * 3 // 4])
    with pytest.raises(VideoError, match="not a whole, readable image"):
        read_image(path)


def test_a_jpeg_with_harmless_flaws_is_read(tmp_path):
    PIL.Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "JPEG", exif=b"Exif\0\0junk")
    (tmp_path / "0.jpg").write_bytes(file.getvalue()[:-2] + bytes(30) + b"\xff\xd9")
    assert read_image(tmp_path / "0.jpg")[0, 0] == pytest.approx([0, 0, 255], abs=2)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_every_exif_orientation_is_read_as_opencv_reads_it(tmp_path, suffix):
    image, path = PIL.Image.fromarray(noise("u1", 3)), tmp_path / f"0{suffix}"
    for orientation in range(1, 9):
        (exif := PIL.Image.Exif())[0x0112] = orientation
        image.save(path, exif=exif)
        assert np.array_equal(read_image(path), cv2.imdecode(np.fromfile(path, "u1"), 1))


def stretched(pages):
    smooth = [cv2.medianBlur(page.astype(np.float32), 3) for page in pages]
    grey_or_colour = np.interp(pages, (np.min(smooth), np.max(smooth)), (0, 255))
    return np.broadcast_to(grey_or_colour, (*np.shape(pages)[:3], 3))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", ["png", "u2", "i2", "f4", "f8"])
def test_deep_images_keep_their_low_bits(tmp_path, dtype, channels):
    pages = [noise(dtype.replace("png", "u2"), channels, top) for top in (300, 500, 400)]
    if dtype == "png":
        for number, page in enumerate(pages):
            cv2.imwrite(str((path := tmp_path) / f"{number}.png"), page)
    else:
        cv2.imwritemulti(str(path := tmp_path / "stack.tif"), pages)
    read = [frame.pixels for frame in open_video(path, reverse=True).frames]
    assert np.abs(read[::-1] - stretched(pages)).max() < 0.51


def test_compressed_big_endian_floats_are_not_scrambled(tmp_path):
    data = zlib.compress((page := noise(">f4", 1)).tobytes())
    tags = {256: 24, 257: 16, 258: 32, 259: 8, 262: 1, 273: 8, 279: len(data), 339: 3}
    entries = b"".join(struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = b"MM\0*" + struct.pack(">I", 8 + len(data))
    (tmp_path / "0.tif").write_bytes(header + data + b"\0\10" + entries + bytes(4))
    [frame] = open_video(tmp_path).frames
    assert np.abs(frame.pixels - stretched([page])).max() < 0.51


def test_deep_colours_in_planes_are_refused_and_not_scrambled(tmp_path):
    tags = {256: 2, 257: 2, 259: 1, 262: 2, 273: 14, 277: 3, 279: 24, 284: 2}
    entries = {tag: struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items()}
    entries[258] = struct.pack("<HHII", 258, 3, 3, 8)
    start = b"II*\0" + struct.pack("<I3H", 38, 16, 16, 16) + bytes(24) + b"\x09\0"
    (tmp_path / "0.tif").write_bytes(start + b"".join(map(entries.get, sorted(entries))) + bytes(4))
    with pytest.raises(VideoError, match="in planes"):
        next(open_video(tmp_path).frames)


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
