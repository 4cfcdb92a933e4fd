"""Run lengths, pasting masks into frames, and marks on the command line."""

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco

import gatrack
from gatrack import Box, Frame, Point, Points, RunLengths, SetTarget
from gatrack.errors import FileError
from gatrack.geometry import FrameSize
from gatrack_cli.commands.marks import parse_points, read_masks
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.marks import Mark

masks = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7))


@given(masks)
def test_run_lengths_agree_with_coco_s_own_tools(mask):
    runs, theirs = RunLengths.encode(mask), coco.encode(np.asfortranarray(mask, np.uint8))
    assert coco.frPyObjects(runs.to_coco(), *mask.shape) == theirs
    assert np.array_equal(runs.decode(), mask)
    assert runs.area == mask.sum()
    assert tuple(runs.box or [0] * 4) == tuple(coco.toBbox(theirs))


@given(masks, *[st.integers(0, 2)] * 4)
def test_a_patch_is_encoded_and_decoded_without_its_frame(patch, left, top, right, bottom):
    whole = np.pad(patch, ((top, bottom), (left, right)))
    runs = RunLengths.encode_patch(patch, left, top, *whole.shape[::-1])
    assert runs == RunLengths.encode(whole)
    assert np.array_equal(runs.decode(left, left + patch.shape[1])[top : top + len(patch)], patch)


@given(st.floats(100, 500), st.floats(-20, 20), st.floats(-20, 20))
def test_a_mask_keeps_its_place_through_a_crop_and_back(side, dx, dy):
    rows, columns = np.mgrid[:360, :640]
    disc = RunLengths.encode(np.hypot(columns - 400, rows - 90) < 25)
    window = Window(Point(400 + dx, 90 + dy), side, 320)
    cropped = Mark(disc.box, mask=disc).prompt(window, FrameSize(640, 360)).mask
    logits = cropped.reshape(80, 4, 80, 4).mean((1, 3)) - 0.5
    pasted = window.paste(logits, Box(350, 0, 100, 200), 640, 360)
    assert np.argwhere(pasted.decode()).mean(0) == pytest.approx((90, 400), abs=0.5)
    assert pasted.area == pytest.approx(disc.area, rel=0.06)


def test_fast_refuses_points_and_masks_and_names_the_model_that_takes_them(served, clip):
    mask = np.ones((360, 640), bool)
    with pytest.raises(gatrack.UnsupportedError, match="return masks; use --model accurate"):
        served.client.start_session(clip.jpegs[0], clip.ball[0], masks=True)
    with served.client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        for mark in Point(5, 5), Points([(5, 5)]), mask:
            with pytest.raises(gatrack.UnsupportedError, match="use --model accurate"):
                served.client.start_session(clip.jpegs[0], mark)
            with pytest.raises(gatrack.UnsupportedError, match="use --model accurate"):
                session.update(Frame(clip.jpegs[1], edits=[SetTarget("new", mark)]))
        assert session.update(clip.jpegs[1]).mask is None


def test_points_on_the_command_line():
    assert parse_points("1,2") == Points([(1, 2)], [])
    assert parse_points("1, 2 / NOT:3,4.5 /5 6") == Points([(1, 2), (5, 6)], [(3, 4.5)])
    with pytest.raises(ValueError, match="not X,Y"):
        parse_points("1,2,3,4")


LABELS = np.array([[0, 1, 1], [2, 0, 0]], np.uint8)


def indexed(indexes, palette):
    image = PIL.Image.fromarray(indexes)
    image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    "image",
    [
        PIL.Image.fromarray(LABELS),
        indexed(LABELS, [9, 9, 9, 200, 0, 0, 0, 200, 0]),
        indexed((LABELS + 2) % 3, [255, 255, 255, 0, 200, 0, 0, 0, 0]),
        PIL.Image.fromarray(LABELS.astype(np.uint16) * 300),
        PIL.Image.fromarray(np.uint8([(0, 0, 0), (0, 0, 9), (9, 0, 0)])[LABELS]),
        PIL.Image.fromarray(np.uint8([(9, 9, 9, 0), (0, 0, 0, 255), (9, 0, 0, 99)])[LABELS]),
    ],
    ids=lambda image: image.mode,
)
def test_a_mask_picture_in_any_mode(tmp_path, image):
    image.save(tmp_path / "mask.png")
    assert np.array_equal(list(read_masks(tmp_path / "mask.png")), [LABELS == 1, LABELS == 2])


@pytest.mark.parametrize(("greys", "words"), [(1, "is empty"), (200, "199 colours")])
def test_an_unclear_mask_picture_is_refused(tmp_path, greys, words):
    PIL.Image.fromarray(np.arange(greys, dtype=np.uint8)[None]).save(tmp_path / "mask.png")
    with pytest.raises(FileError, match=words):
        read_masks(tmp_path / "mask.png")
