import json
import lzma
import re
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from gatrack import Box
from gatrack.errors import ConfigurationError, DatasetError
from gatrack_model.formats.model_file import read_model_file
from gatrack_model.networks.building import load_network
from gatrack_model.training import clips, rollout
from gatrack_model.training.clips import FRAMES, ClipBatches
from gatrack_model.training.heads import heads_of
from gatrack_model.training.recipe import parse_recipe, read_recipe
from gatrack_model.training.repertoire import read_sources
from gatrack_model.training.rollout import Belief, frame_of
from gatrack_model.training.stock import Stock
from gatrack_model.training.task import to_device
from gatrack_model.training.tracks import Sighting
from gatrack_model.training.trainer import Trainer
from harness import gatrack_command
from tools import ROOT
from videos import write_video

CPU = torch.device("cpu")
RECIPE = """
steps = 4
objects_per_step = 1
backbone = ""
[[stills]]
annotations = "labels.json"
images = "."
paste_share = 1
[[sequences]]
folder = "sequences"
"""


@pytest.fixture
def recipe(clip, tmp_path, monkeypatch):
    """A red triangle in COCO's format, and a sequence, in the working directory."""
    monkeypatch.chdir(tmp_path)
    clip.write_sequence(tmp_path / "sequences" / "ball", 8)
    photo = np.full((300, 400, 3), 60, np.uint8)
    cv2.fillPoly(photo, [np.array([(150, 100), (229, 100), (190, 159)])], (0, 0, 255))
    cv2.imwrite("photo.png", photo)
    outline = [150, 100, 230, 100, 190, 160]
    label = {"image_id": 1, "bbox": [150, 100, 80, 60], "segmentation": [outline]}
    labels = {"images": [{"id": 1, "file_name": "photo.png"}], "annotations": [label]}
    Path("labels.json").write_text(json.dumps(labels))
    Path("tiny.toml").write_text(RECIPE)
    return read_recipe(Path("tiny.toml"))


def sights(recipe, folder, count, covered=False):
    """Each frame of one batch, with its window on the subject. Nothing else is drawn."""
    recipe = recipe.model_copy(update={"objects_per_step": count})
    batches = ClipBatches(recipe, read_sources(recipe, folder))
    scenes, scripts, _ = batches[0]
    stock = Stock.load(batches.repertoire(0).sightings, CPU)
    scenes.lighting[:], scenes.blur[:], scenes.opacity[..., 1::2] = torch.eye(3, 4), 0, 0
    scenes.tints[:] = torch.tensor([[1.0], [0], [0]])
    if covered:  # By the subject itself, at three times its size.
        scenes.sightings[..., 3], scenes.opacity[..., 3] = scenes.sightings[..., 2], 1
        scenes.from_world[:, :, 3] = scenes.from_world[:, :, 2] / 3
    for frame in range(FRAMES):
        script = frame_of(scripts, frame)
        script = script._replace(steered=torch.ones_like(script.steered), cues=script.boxes)
        yield script, rollout.look(stock, frame_of(scenes, frame), script, Belief.cued_by(script))


def only_photos(recipe, kind):
    stills = recipe.stills[0].model_copy(update={"share": 0, "paste_share": 0} | {kind: 1})
    return recipe.model_copy(update={"stills": (stills,), "sequences": ()})


@pytest.mark.parametrize("kind", ["share", "paste_share"])
def test_boxes_and_masks_stay_on_the_object_through_a_clip(recipe, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(clips.shots, "cast", lambda *_: clips.shots._plain(0, kind != "share"))
    checked = 0
    for _, sight in sights(only_photos(recipe, kind), tmp_path, 12):
        for crop, box, mask, clear in zip(
            sight.view.crops, sight.truth.boxes, sight.truth.mask, sight.truth.clear, strict=True
        ):
            # Only the triangle is red, so a vacated picture must have none of it left.
            red = crop[..., 2] - crop[..., 0] > 130
            assert (red.view(8, 16, 8, 16).float().mean((1, 3)).flatten() - mask).abs().max() < 0.3
            if clear == 1 and not (crop[..., 1] == 116).any():
                rows, columns = red.nonzero().T
                corners = torch.stack(
                    [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                )
                labelled = torch.cat([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2]).clamp(0, 128)
                assert (corners - labelled).abs().max() < 2 + 0.08 * box[2:].max()
                checked += 1
    assert checked > 25


def test_a_hidden_target_or_a_stranger_is_not_to_be_found(recipe, tmp_path):
    frames = list(sights(recipe, tmp_path, 30))
    is_target = torch.cat([script.is_target for script, _ in frames])
    visible = torch.cat([sight.truth.visible for _, sight in frames])
    assert (visible[is_target].mean() > 0.8, visible[~is_target].max()) == (True, 0)
    hidden = [sight.truth for _, sight in sights(only_photos(recipe, "share"), tmp_path, 6, True)]
    assert max(max(truth.visible.max(), truth.clear.max()) for truth in hidden) == 0


def test_data_that_does_not_fit_is_exchanged_as_a_run_goes_on(recipe, clip, tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "_ROUND_STEPS", 1)
    for number in range(5):
        clip.write_sequence(tmp_path / "sequences" / str(number), 8)
    trainer = Trainer(recipe.model_copy(update={"resident_sightings": 12}), tmp_path, CPU)
    trainer.run()
    rounds = [trainer.task.batches.repertoire(n).sightings for n in range(4)]
    assert max(map(len, rounds)) <= 12
    assert len({each.image.parent for sightings in rounds for each in sightings}) > 2


def test_model_labelled_outlines_are_read_from_their_videos(recipe, clip, tmp_path):
    write_video(tmp_path / "walk.mp4", clip.frames[:6])
    square = [[10, 20, 49, 20, 49, 79, 10, 79]]
    line = {"video": "walk.mp4", "frames": [1, 3, 5]}
    line["objects"] = [{"category": "person", "outlines": [square, square]}]
    table = {"format": "outlines", "annotations": "labels.xz", "folder": ".", "paste_share": 1}
    outlined = parse_recipe({"steps": 1, "sequences": [table]})
    Path("labels.xz").write_bytes(lzma.compress(json.dumps(line).encode()))
    [[track]] = (source.subjects for source in read_sources(outlined, tmp_path / "cache"))
    assert [(track[n].image.name, track[n].box, track[n].category) for n in range(len(track))] == [
        (f"{frame}.jpg", (10, 20, 40, 60), "person") for frame in (1, 3)
    ]
    Path("labels.xz").write_text(json.dumps(line))
    with pytest.raises(DatasetError, match="not in the format outlines"):
        read_sources(outlined, tmp_path / "cache")


@pytest.mark.parametrize("size", [1, 3])
def test_a_head_is_found_upon_shoulders_and_a_raised_arm_is_none(size):
    def person(arm, category="person"):
        mask = np.zeros((200 * size, 100 * size), np.uint8)
        cv2.ellipse(mask, (50 * size, 60 * size), (10 * size, 13 * size), 0, 0, 360, 1, -1)
        mask[72 * size : 190 * size, 28 * size : 72 * size] = 1
        mask[arm * size : 80 * size, 28 * size : 33 * size] = 1
        [outline], _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        return Sighting(Path(), Box(*cv2.boundingRect(mask)), (outline[:, 0] + 0.5,), category)

    [head] = heads_of([person(arm=75), person(arm=10), person(arm=75, category="bottle")])
    assert head.box.iou(Box(40 * size, 47 * size, 20 * size, 26 * size)) > 0.85


def test_a_run_pauses_at_its_deadline(recipe, tmp_path):
    Trainer(recipe, tmp_path, CPU).run(deadline_s=time.monotonic())
    assert Trainer(recipe, tmp_path, CPU).step == 1


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))],
)
def test_training_learns_a_batch(recipe, tmp_path, monkeypatch, device):
    trainer = Trainer(recipe.model_copy(update={"steps": 40}), tmp_path, torch.device(device))
    batch = trainer.task.batches[1]
    monkeypatch.setattr(ClipBatches, "__getitem__", lambda *_: batch)
    trainer.run()
    _, (overlap, followed, *_) = trainer.task(to_device(batch, torch.device(device)))
    assert overlap > 0.55  # It starts at 0.35.
    assert followed > 0.5


def test_a_recipe_can_go_on_from_a_model(recipe, tmp_path, model_file):
    trainer = Trainer(recipe.model_copy(update={"start_from": "fast"}), tmp_path, CPU)
    torch.testing.assert_close(trainer.network.state_dict(), load_network(model_file).state_dict())


def test_a_resumed_run_ends_on_the_same_weights(recipe, tmp_path):
    whole = Trainer(recipe, tmp_path / "whole", CPU)
    whole.run()
    Trainer(recipe, tmp_path / "paused", CPU).run(until_step=2)
    (killed_save := tmp_path / "paused" / ".gatrack-checkpoint.pt-1.partial").mkdir()
    resumed = Trainer(recipe, tmp_path / "paused", CPU)
    assert (resumed.step, killed_save.exists()) == (2, False)
    resumed.run()
    expected = whole.network.state_dict()
    torch.testing.assert_close(resumed.network.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(ConfigurationError, match="differs in seed"):
        Trainer(recipe.model_copy(update={"seed": 1}), tmp_path / "paused", CPU)
    older = {"recipe": recipe.model_dump(mode="json"), "network": {"older.weight": 0}}
    fewer_trained = torch.load(checkpoint := tmp_path / "paused" / "checkpoint.pt")
    fewer_trained["optimisers"][1]["param_groups"][1]["params"].pop()
    for state in older, fewer_trained:
        torch.save(state, checkpoint)
        with pytest.raises(ConfigurationError, match="another release"):
            Trainer(recipe, tmp_path / "paused", CPU)


@pytest.mark.parametrize(("frozen", "first"), [(7, "stages.3.1"), (1, "stages.1.0")])
def test_the_backbone_learns_from_its_first_block_that_is_not_frozen(
    recipe, tmp_path, frozen, first
):
    changes = {"frozen_blocks": frozen, "start_from": "fast"}
    trainer = Trainer(recipe.model_copy(update=changes), tmp_path, CPU)
    weights = dict(trainer.network.backbone.named_parameters())
    before = {name: weight.clone() for name, weight in weights.items()}
    trainer.run(until_step=1)
    assert min(name for name in weights if not weights[name].equal(before[name])).startswith(first)


def test_changed_labels_are_not_taken_for_the_run_that_is_done(recipe, tmp_path):
    Trainer(recipe, tmp_path / "run", CPU).run(until_step=1)
    labels = tmp_path / "sequences" / "ball" / "groundtruth_rect.txt"
    labels.write_text(f"1,1,50,50\n{labels.read_text().split(maxsplit=1)[1]}")
    with pytest.raises(ConfigurationError, match="labels have changed"):
        Trainer(recipe, tmp_path / "run", CPU)


def test_a_bad_picture_or_gradient_is_skipped(recipe, tmp_path, caplog):
    (tmp_path / "sequences" / "ball" / "img" / "3.jpg").write_bytes(b"")
    trainer = Trainer(recipe.model_copy(update={"objects_per_step": 4}), tmp_path, CPU)
    spoiler = trainer.network.output.bias.register_hook(lambda gradient: gradient * torch.nan)
    trainer.run(until_step=1)
    spoiler.remove()
    trainer.run()
    assert all(weight.isfinite().all() for weight in trainer.network.parameters())
    assert "step 1 is skipped" in caplog.text
    assert "3.jpg is not a whole, readable image; it is skipped" in caplog.text


def test_start_from_names_the_design_that_it_needs(recipe, checkpoint, tmp_path):
    theirs = recipe.model_copy(update={"start_from": str(checkpoint["siamgat"])})
    with pytest.raises(ConfigurationError, match=r'needs family = "siamgat" under \[network\]'):
        Trainer(theirs, tmp_path, CPU)
    with pytest.raises(ValueError, match="give the preset"):
        parse_recipe({"start_from": "m.pth", "network": {"family": "siamgat"}})


def test_the_command_writes_a_model_that_is_served(recipe, serve, clip):
    done = gatrack_command("train", "tiny.toml", "--threads=1")
    assert done.stdout.strip() == "runs/tiny/model.safetensors", done.stderr
    assert "4/4" in done.stderr
    file = read_model_file(done.stdout.strip())
    assert file.provenance["steps_done"] == 4
    client = serve(model=done.stdout.strip()).client
    assert client.info().model_digest == file.digest
    # Four steps teach it nothing, unlike the shipped model.
    assert client.start_session(clip.jpegs[0], clip.ball[0]).update(clip.jpegs[1]).box is None


def test_held_out_sequences_are_scored_as_eval_would_and_change_no_weight(recipe, clip, tmp_path):
    refused = gatrack_command("train", "tiny.toml", "--score-every=3")
    assert (refused.returncode, "exclude" in refused.stderr) == (2, True)
    clip.write_sequence(tmp_path / "sequences" / "aside", 12)
    Path("tiny.toml").write_text(f'start_from = "fast"{RECIPE}exclude = ["aside"]')
    done = gatrack_command("train", "tiny.toml", "--threads=1", "--score-every=3")
    scores = dict(re.findall(r"after step (\d+): success AUC ([\d.]+)", done.stderr))
    assert [*scores] == ["0", "3", "4"], done.stderr
    for step, model in ("0", "fast"), ("4", done.stdout.strip()):
        report = gatrack_command("eval", "sequences/aside", "--json", f"--model={model}").stdout
        assert scores[step] == f"{json.loads(report)['success_auc']:.3f}"
    plain = gatrack_command("train", "tiny.toml", "--threads=1", "--output=plain")
    assert len({read_model_file(run.stdout.strip()).digest for run in (done, plain)}) == 1


def test_faults_in_a_recipe_or_its_data_are_named(recipe, tmp_path):
    for text, words in [
        ("stepz = 3\n" + RECIPE, "stepz"),
        (RECIPE.replace("steps = 4", "steps = 0"), "steps: Input should be greater than 0"),
        ("steps = 3", "at least one"),
        ("steps = ", "cannot read"),
        (RECIPE.replace("labels.json", "tiny.toml"), "not COCO-format"),
        (RECIPE.replace('images = "."', 'images = "absent"'), "photo.png, which is missing"),
        (RECIPE.replace("paste_share", "share = 0\nhead_share"), "no person whose head"),
        (RECIPE + 'exclude = ["bal"]', "cannot exclude 'bal'"),
    ]:
        Path("bad.toml").write_text(text)
        with pytest.raises((ConfigurationError, DatasetError), match=words):
            read_sources(read_recipe(Path("bad.toml")), tmp_path)


def test_the_shipped_weights_come_from_the_committed_recipe(model_file):
    recipe = read_recipe(ROOT / "recipes" / "fast.toml")
    assert parse_recipe(model_file.provenance["recipe"]) == recipe
    assert model_file.provenance["steps_done"] == recipe.steps
    assert read_model_file(str(ROOT / recipe.start_from)).design == recipe.network
