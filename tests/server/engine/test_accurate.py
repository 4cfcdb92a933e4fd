"""`accurate` through a server. The tests marked `download` use the real weights."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import PIL.Image
import pytest
from pycocotools.coco import COCO

import gatrack
from clips import encode, without
from gatrack import Box, Frame, Point, Points, RunLengths, SetTarget
from harness import ServerProcess, gatrack_command


def disc(box):
    rows, columns = np.mgrid[:360, :640] + 0.5
    return np.hypot(columns - box.center.x, rows - box.center.y) < box.width / 2


def mask_iou(mask, other):
    return (mask & other).sum() / (mask | other).sum()


def test_bad_marks_are_named_and_change_nothing(serve, small_sam, clip):
    client = serve(model=str(small_sam)).client
    speckled = RunLengths(640, 360, (0,) * 2_000_000 + (0, 640 * 360))
    with client.start_session(clip.jpegs[0], clip.ball[0], masks=True) as session:
        for mark, words in [
            (Point(641, 5), r"point \(641, 5\) lies outside the 640x360 frame"),
            (Points([(5, 5)], [(np.nan, 5)]), "lies outside"),
            (Points([], [(5, 5)]), "at least one positive point"),
            (Points([(5, 5)] * 65), "65 points; the limit is 64"),
            (Points((5, 5)), r"must be \(x, y\)"),
            (np.zeros((360, 640), bool), "mask is empty"),
            (np.ones((640, 360), bool), "mask is 360x640, but the frame is 640x360"),
            (np.ones((360, 640), np.uint8), "must be boolean"),
            (np.ones((360, 640, 1), bool), r"not \(360, 640, 1\)"),
            (RunLengths(640, 360, (5, 5)), "add up to 10 pixels"),
            (RunLengths(640, 360, (-5, 5)), "whole numbers"),
            (speckled, "the limit is 2,000,000"),
        ]:
            with pytest.raises(gatrack.InvalidInputError, match=words):
                client.start_session(clip.jpegs[0], mark)
            edits = [SetTarget("good", clip.fish[1]), SetTarget("bad", mark)]
            with pytest.raises(gatrack.InvalidInputError, match=words):
                session.update(Frame(clip.jpegs[1], edits=edits))
        assert client.get_session(session.id).last_result == session.first_result


def test_the_slots_are_as_many_as_the_memory_holds(serve, small_sam):
    limits = serve(model=str(small_sam), session_memory_mb=12, half_precision=False).client.info()
    # Six frames of 400 nodes, with two layers' keys of 256 floats and values of 64: 5.5 MB.
    assert (limits.limits.max_targets, limits.limits.max_targets_per_session) == (2, 2)


def test_without_network_or_cache_the_error_says_what_to_download(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = gatrack_command("serve", "--model=accurate", "--port=0", env=environment)
    assert "https://huggingface.co/facebook/sam2.1-hiera-tiny" in done.stderr
    assert "give that folder as --model" in done.stderr


def test_serving_fast_imports_nothing_of_accurate():
    code = (
        "import sys, gatrack_cli.commands.connect as c\n"
        "with c.connect(None, None, None) as client: client.info()\n"
        "print([m for m in sys.modules if m.startswith(('transformers', 'huggingface_hub'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.fixture(scope="module")
def server():
    with ServerProcess.start("--model=accurate", "--threads=2") as process:
        yield process


@pytest.fixture
def client(server):
    with gatrack.Client(server.address) as client:
        yield client


@pytest.mark.download
def test_a_box_a_click_and_a_mask_each_lead_to_the_object_s_mask(client, clip):
    box, center = clip.ball[0], clip.ball[0].center
    around = [(center.x + dx, center.y + dy) for dx, dy in ((-15, 8), (15, 8), (0, -15))]
    marks = [box, center, Points(around, [(20, 20)]), disc(box)]
    with client.start_session(clip.frames[0], marks, masks=True) as session:
        results = [session.first_result, *session.track(clip.frames[1:3])]
    assert np.array_equal(results[0].targets["3"].mask, disc(box))
    for result, truth in zip(results, clip.ball, strict=False):
        for target in result.targets.values():
            assert mask_iou(target.mask, disc(truth)) > 0.88, target
            assert target.box.iou(target.run_lengths.box) > 0.93


@pytest.mark.download
def test_the_async_client_takes_clicks_and_returns_masks(server, clip):
    async def follow():
        async with gatrack.AsyncClient(server.address) as client:
            session = await client.start_session(clip.frames[0], clip.ball[0].center, masks=True)
            return await session.update(clip.frames[1])

    assert mask_iou(asyncio.run(follow()).mask, disc(clip.ball[1])) > 0.88


@pytest.mark.download
def test_a_target_is_lost_and_found_afar_but_not_in_a_look_alike(client, clip):
    recoloured = clip.frames[2].copy()
    recoloured[disc(clip.ball[2])] = recoloured[disc(clip.ball[2])][:, ::-1] // (1, 2, 3)
    moved = np.roll(clip.frames[2], 420, axis=1)
    with client.start_session(clip.frames[0], clip.ball[0], masks=True) as session:
        for frame in without(clip.frames[1], clip.ball[1]), recoloured, recoloured:
            result = session.update(frame)
            assert (result.state, result.box, result.mask) == ("lost", None, None)
        found = next(filter(None, (session.update(moved).box for _ in range(15))))
    assert found.iou(clip.ball[2]._replace(x=clip.ball[2].x + 420)) > 0.85


@pytest.mark.download
def test_a_mask_that_the_crop_cuts_off_gets_a_wider_one(client, clip):
    with client.start_session(clip.frames[0], clip.ball[0]) as session:
        box = session.update(np.roll(clip.frames[0], 95, axis=1)).box
    assert box.iou(clip.ball[0]._replace(x=clip.ball[0].x + 95)) > 0.85


@pytest.mark.download
def test_a_target_thinner_than_a_mask_s_cell_has_a_mask(client, clip):
    frame = clip.frames[0].copy()
    frame[10:350, 300:304] = (0, 0, 255)
    with client.start_session(frame, (300, 10, 4, 340), masks=True) as session:
        assert session.first_result.mask[10:350, 300:304].mean() > 0.4


@pytest.mark.download
def test_sessions_that_share_batches_agree_with_solo_runs(server, client, clip):
    def follow(marks):
        with client.start_session(clip.jpegs[0], marks, masks=True) as session:
            results = list(session.track(clip.jpegs[1:3]))
        assert [result.frame_id for result in results] == [1, 2]
        return [target.mask for target in results[-1].targets.values()]

    [ball], [fish] = follow(clip.ball[0]), follow(clip.fish[0])
    before = server.metrics()
    with ThreadPoolExecutor(3) as threads:
        shared = threads.map(follow, [clip.ball[0], [clip.fish[0], clip.ball[0]], clip.fish[0]])
    masks = [mask for session in shared for mask in session]
    assert min(map(mask_iou, masks, [ball, fish, ball, fish])) > 0.97
    count = ("gatrack_batch_size_count",)
    assert server.metrics()[count] - before[count] < 6  # Fewer batches than frames.


@pytest.mark.download
def test_clicks_and_masks_are_in_the_upright_frame(client, clip):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    stored = cv2.imencodeWithMetadata(
        ".jpg",
        np.rot90(clip.frames[0]),
        [cv2.IMAGE_METADATA_EXIF],
        [np.frombuffer(exif.tobytes()[6:], np.uint8)],
    )[1]
    with client.start_session(stored, clip.ball[0].center, masks=True) as session:
        assert mask_iou(session.first_result.mask, disc(clip.ball[0])) > 0.88


@pytest.mark.download
def test_track_writes_and_draws_masks(server, clip, tmp_path):
    def track(*flags):
        return gatrack_command("track", "img", "--server", server.address, *flags, cwd=tmp_path)

    clip.write_sequence(tmp_path, 2)
    truth = disc(clip.ball[1])
    click = ",".join(map(str, clip.ball[0].center))
    assert track("--point", click, "--masks=m.JSON", "--render=r.mp4").returncode == 0
    labels = COCO(tmp_path / "m.JSON")
    [annotation] = labels.imgToAnns[1]
    assert mask_iou(labels.annToMask(annotation) > 0, truth) > 0.88
    assert Box(*annotation["bbox"]).iou(clip.ball[1]) > 0.85
    assert [image["id"] for image in json.loads((tmp_path / "m.JSON").read_text())["images"]] == [
        0,
        1,
    ]
    *_, drawn = gatrack.open_video(tmp_path / "r.mp4").frames
    tinted = clip.frames[1][truth].mean(0) / 2 + (40, 127, 40)
    assert drawn.pixels[truth].mean(0) == pytest.approx(tinted, abs=12)

    (tmp_path / "start.png").write_bytes(encode(disc(clip.ball[0]).astype(np.uint8) * 255, ".png"))
    box = ",".join(map(str, clip.fish[0]))
    assert track("--start-mask=start.png", "--box", box, "--masks=pngs").returncode == 0
    with PIL.Image.open(tmp_path / "pngs" / "00001.png") as image:
        assert (image.mode, set(np.unique(image))) == ("P", {0, 1, 2})
        assert mask_iou(np.asarray(image) == 2, truth) > 0.88
    assert "new or empty folder" in track("--box", box, "--masks=pngs").stderr
