"""The parts of `accurate` that need no trained weights. The CUDA ones need no server either."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Sam2VideoInferenceSession

from clips import DEV_DATA
from gatrack import Box, Point
from gatrack.errors import InvalidBoxError, ModelFileError
from gatrack_model.backends.backend import joined, part
from gatrack_model.catalog import find_model
from gatrack_model.networks.accurate import memory, outlines
from gatrack_model.networks.accurate.model import CROP_SIZE, _choose
from gatrack_model.networks.accurate.sam import Masks, Memory, Sam, load_library_model, pick
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.marks import Click, Mark
from tracking import ACCURATE, on_gpu, opened, started

CPU, LIMITS = torch.device("cpu"), ACCURATE.thresholds


@pytest.fixture(params=["small_sam", pytest.param("real_sam", marks=pytest.mark.download)])
def folder(request):
    return request.getfixturevalue(request.param)


@torch.no_grad()
def test_steps_agree_with_the_library_s_own_video_inference(folder, clip):
    crops = [torch.from_numpy(frame[None, :CROP_SIZE, :CROP_SIZE].copy()) for frame in clip.frames]
    library = load_library_model(folder, CROP_SIZE)
    sam = Sam(load_library_model(folder, CROP_SIZE), (0, 1, 2, 3), CPU, torch.float32)
    session = Sam2VideoInferenceSession(dtype=torch.float32)
    corners, labels = torch.tensor(clip.ball[0].xyxy).view(1, 2, 2).float(), torch.tensor([[2, 3]])
    clicks = {"point_coords": corners[None] - 0.5, "point_labels": labels[None]}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, clicks)
    session.obj_with_new_inputs = [1]

    def padded(parts, count):
        """The marked frame, the others from the latest back, and slots that must not count."""
        junk = [torch.full_like(parts[0], 3)] * (count - len(parts))
        return torch.stack([parts[0], *parts[:0:-1], *junk], 1)

    keys, values, pointers = [], [], []
    for index, crop in enumerate(crops[:4]):
        features = sam.encode(crop)
        if index == 0:
            found = sam.prompt(features, corners, labels, several=False)
        else:
            ages, valid = torch.tensor([[index, *range(1, 16)]]), torch.arange(16)[None] < index
            frames = padded(keys, 4), padded(values, 4), valid[:, :4]
            found = sam.search(features, Memory(*frames, padded(pointers, 16), ages, valid))
        best = found.quality.argmax(1)
        logits = pick(found.logits, best)
        pixels = ((crop.flip(-1) - sam.mean) / sam.deviation).permute(0, 3, 1, 2)
        expected = library(session, frame=pixels[0]).pred_masks[0]
        # The library rounds its memory to bfloat16.
        assert (logits - expected).abs().max() < 0.01 * expected.std()

        mask = outlines.enlarge(logits, CROP_SIZE)
        key, value = sam.remember(features, mask.sigmoid() if index else (mask > 0).float())
        keys, values = [*keys, key], [*values, value]
        pointers.append(pick(found.pointers, best))


def stepped(folder, clip, device, half_precision, **options):
    """Three targets' masks and scores on their third frame, from one batch and from three."""
    options |= {"half_precision": half_precision, "max_targets": 3, "max_batch": 4}
    backend = opened(find_model(str(folder)), device, **options)
    driven = started(backend, [clip.ball[0], clip.fish[0], (300, 20, 200, 300)], clip.frames[0])
    backend.step(next(driven.job(clip.frames[1])))
    backend.commit([0, 1, 2])
    step = next(driven.job(clip.frames[2]))
    return backend.step(step), joined([backend.step(part(step, slice(n, n + 1))) for n in range(3)])


def assert_alike(found, other, tolerance):
    np.testing.assert_allclose(found.boxes[:, 4], other.boxes[:, 4], atol=tolerance)
    for mask, theirs in zip(found.masks, other.masks, strict=True):
        assert ((mask > 0) != (theirs > 0)).sum() <= tolerance * (theirs > 0).sum()


@pytest.mark.parametrize(
    ("device", "graphs"),
    [("cpu", True), on_gpu("cuda", False, id="cuda"), on_gpu("cuda", True, id="cuda-graphs")],
)
def test_a_step_is_the_same_whatever_shares_its_batch(small_sam, clip, device, graphs):
    together, alone = stepped(small_sam, clip, device, False, cuda_graphs=graphs)
    assert any((mask > 0).any() for mask in alone.masks)
    assert_alike(together, alone, 0.002)


@pytest.mark.download
@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda", id="cuda")])
def test_the_default_precision_keeps_the_masks_in_any_batch(real_sam, clip, device):
    exact, _ = stepped(real_sam, clip, device, False)
    for found in stepped(real_sam, clip, device, True if device == "cuda" else None):
        assert_alike(part(found, slice(2)), part(exact, slice(2)), 0.03)


def test_the_memory_keeps_the_latest_frame_spaced_ones_and_a_contested_one():
    def frame(number):
        return [torch.full((1, *shape), float(number)) for shape in ((1, 1, 1), (1, 1), (1,))]

    state = memory.first_state(*frame(0))
    for number in range(1, 24):
        flags = number < 23, number < 22, number in (10, 11)
        state |= memory.admit(state, *frame(number), memory.Verdict(*torch.tensor(flags)[:, None]))
        if number == 1:
            valid = memory.recall(state, torch.tensor([True])).frames_valid
            assert valid.tolist() == [[True, False, True, False, False, False]]
            *_, ages, dated = memory.recall(state, torch.tensor([True]))
            assert ages[dated].tolist() == [2, 1]
    kept = memory.recall(state, torch.tensor([False]))
    assert kept.keys.flatten().tolist() == [0, 10, 22, 20, 15, 10]
    assert kept.pointers.flatten().tolist() == [0, *range(21, 6, -1)]
    assert kept.frames_valid.tolist() == [[True, True, False, True, True, True]]


def test_a_part_keeps_its_size_where_a_whole_takes_the_better_mask():
    logits = torch.full((2, 3, 80, 80), -10.0)
    logits[:, 0, 30:65, 30:50] = logits[:, 1, 30:50, 30:50] = 10
    found = Masks(logits, torch.tensor([[0.9, 0.5, 0.95]] * 2), None, None)
    priors = torch.tensor([[160.0, 160, 80, 80, 1]] * 2)
    assert _choose(found, priors, torch.tensor([[True], [False]]), LIMITS)[0].tolist() == [1, 0]


@pytest.mark.download
@pytest.mark.skipif(not DEV_DATA.is_dir(), reason="set DEV_DATA to the folder of otb/ and uav123/")
@pytest.mark.parametrize(("name", "is_head"), [("otb/Deer", True), ("uav123/boat5", False)])
def test_a_head_is_known_for_a_part(real_sam, name, is_head):
    from gatrack_model.datasets import find_sequences

    [sequence] = find_sequences(DEV_DATA / name)
    frame, box = next(sequence.frames()), sequence.boxes[0]
    backend = opened(find_model(str(real_sam)))
    started(backend, [box], frame)
    assert backend.read({"": 0}).result()[""]["is_part"] == is_head


def test_a_mask_that_leaves_a_click_out_is_noticed():
    logits = np.full((80, 80), -10, np.float32)
    logits[30:50, 10:30] = 10
    view = Window(Point(400, 400), 160, 320)
    clicks = Click(Point(360, 400), True), Click(Point(384, 400), True), Click(Point(0, 0), False)
    Mark(clicks=clicks).check_clicks("a", view, logits)
    with pytest.raises(InvalidBoxError, match=r"\(400, 360\) is left out"):
        Mark(clicks=(Click(Point(400, 360), True),)).check_clicks("a", view, logits)


@given(*[st.floats(10, 140)] * 2, *[st.floats(12, 170)] * 2)
def test_a_mask_cut_to_a_box_has_that_box(x, y, width, height):
    box = torch.tensor([Box(x, y, width, height).xyxy])
    cut = outlines.within(torch.full((1, 80, 80), 10.0), box, 320)
    assert outlines.enclose(cut, 320)[0].tolist() == pytest.approx(box[0].tolist(), abs=1)


def test_a_split_target_keeps_its_halves_and_loses_specks_and_far_pieces():
    logits = torch.full((1, 80, 80), -10.0)
    logits[0, 30:50, 30:38] = logits[0, 30:50, 42:50] = 10
    logits[0, 52, 40] = logits[0, 2:16, 62:78] = 10
    expected = torch.tensor([[120.0, 120, 200, 200]])
    kept = outlines.without_strays(logits, expected, 320, LIMITS.min_piece_share)
    assert outlines.enclose(kept, 320).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", None, r"has no model\.safetensors"),
        ("model.safetensors", b"junk", "is damaged"),
        ("model.safetensors", b"\2\0\0\0\0\0\0\0{}", "lacks"),
        ("config.json", b"{", "damaged"),
        ("config.json", b'{"model_type": "bert"}', "'bert' model"),
    ],
)
def test_a_bad_folder_is_refused(small_sam, tmp_path, name, content, words):
    for file in small_sam.iterdir():
        if (data := content if file.name == name else file.read_bytes()) is not None:
            (tmp_path / file.name).write_bytes(data)
    with pytest.raises(ModelFileError, match=words):
        opened(find_model(str(tmp_path)))


def test_a_lost_target_s_crop_changes_no_memory(small_sam, clip):
    backend = opened(find_model(str(small_sam)), half_precision=False)
    driven, memories = started(backend, clip.ball[:1], clip.frames[0]), []
    for lost in True, False:
        memories.append(backend.read({"": 0}).result()[""])
        driven.tracker.tracks["lost"] = lost
        backend.step(next(driven.job(clip.frames[1])))
        backend.commit([0])
    np.testing.assert_equal(*memories)
    assert not np.array_equal(backend.read({"": 0}).result()[""]["keys"], memories[0]["keys"])
