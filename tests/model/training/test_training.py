import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from gatrack.errors import ConfigurationError, DatasetError
from gatrack_model.formats.model_file import read_model_file
from gatrack_model.networks.building import load_network
from gatrack_model.training import augment
from gatrack_model.training.objective import loss_and_overlap, predict
from gatrack_model.training.recipe import parse_recipe, read_recipe
from gatrack_model.training.sampler import Batches
from gatrack_model.training.trainer import Trainer
from harness import gatrack_command
from tools import ROOT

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


@pytest.mark.parametrize("kind", ["share", "paste_share"])
def test_labels_stay_on_the_object_through_augmentation(recipe, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(augment, "degrade", lambda rng, crop, *_: crop)
    monkeypatch.setattr(Batches, "_obstruct", lambda self, rng, crop, box, index: box)
    stills = recipe.stills[0].model_copy(update={"share": 0, "paste_share": 0} | {kind: 1})
    batches = Batches(recipe.model_copy(update={"stills": (stills,), "sequences": ()}), tmp_path)
    for step in range(20):
        crops, boxes, _, presence, _ = (part[0] for part in batches[step])
        for crop, (x, y, width, height), present in zip(crops, boxes, presence, strict=True):
            if present:
                top, left = max(0, int(y - height / 2)), max(0, int(x - width / 2))
                inside = crop[top : int(y + height / 2), left : int(x + width / 2)]
                assert min(width, height) > 8
                assert (inside[..., 2] > 200).float().mean() > 0.2


def test_a_view_labelled_absent_does_not_show_the_object(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(augment, "degrade", lambda rng, crop, *_: crop)
    monkeypatch.setattr(Batches, "_texture", lambda self, rng, crop, box: np.zeros_like(crop))
    stills = recipe.stills[0].model_copy(update={"paste_share": 0})
    update = {"stills": (stills,), "sequences": (), "objects_per_step": 100}
    batch = Batches(recipe.model_copy(update=update), tmp_path)[3]
    absent = batch.crops[~batch.present]
    assert (~batch.present[:, 1]).any() and len(absent) > 25
    # The whole triangle has about 1,500 pixels, and a tip may show past a round patch.
    assert (absent[..., 2] > 200).sum((1, 2)).max() < 100


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))],
)
def test_training_learns_a_batch(recipe, tmp_path, monkeypatch, device):
    batch = Batches(recipe, tmp_path)[0]
    monkeypatch.setattr(Batches, "__getitem__", lambda *_: batch)
    trainer = Trainer(recipe.model_copy(update={"steps": 50}), tmp_path, torch.device(device))
    trainer.run()
    network = trainer.network.cpu()
    _, overlaps = loss_and_overlap(predict(network, batch), network.positions)
    assert overlaps.min() > 0.7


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
    torch.save(older, tmp_path / "paused" / "checkpoint.pt")
    with pytest.raises(ConfigurationError, match="another release"):
        Trainer(recipe, tmp_path / "paused", CPU)


def test_changed_labels_are_not_taken_for_the_run_that_is_done(recipe, tmp_path):
    Trainer(recipe, tmp_path / "run", CPU).run(until_step=1)
    labels = tmp_path / "sequences" / "ball" / "groundtruth_rect.txt"
    labels.write_text(f"1,1,50,50\n{labels.read_text().split(maxsplit=1)[1]}")
    with pytest.raises(ConfigurationError, match="labels have changed"):
        Trainer(recipe, tmp_path / "run", CPU)


def test_a_bad_picture_or_gradient_is_skipped(recipe, tmp_path, caplog):
    trainer = Trainer(recipe.model_copy(update={"objects_per_step": 4}), tmp_path, CPU)
    (tmp_path / "sequences" / "ball" / "img" / "3.jpg").write_bytes(b"")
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


def test_faults_in_a_recipe_or_its_data_are_named(recipe, tmp_path):
    for text, words in [
        ("stepz = 3\n" + RECIPE, "stepz"),
        (RECIPE.replace("steps = 4", "steps = 0"), "steps: Input should be greater than 0"),
        ("steps = 3", "at least one"),
        ("steps = ", "cannot read"),
        (RECIPE.replace("labels.json", "tiny.toml"), "not COCO-format"),
        (RECIPE.replace('images = "."', 'images = "absent"'), "photo.png, which is missing"),
        (RECIPE + 'exclude = ["bal"]', "cannot exclude 'bal'"),
    ]:
        Path("bad.toml").write_text(text)
        with pytest.raises((ConfigurationError, DatasetError), match=words):
            Batches(read_recipe(Path("bad.toml")), tmp_path)


def test_the_shipped_weights_come_from_the_committed_recipe(model_file):
    recipe = read_recipe(ROOT / "recipes" / "fast.toml")
    assert parse_recipe(model_file.provenance["recipe"]) == recipe
    assert model_file.provenance["steps_done"] == recipe.steps
    base = read_model_file(str(ROOT / recipe.start_from)).provenance["recipe"]
    assert parse_recipe(base) == read_recipe(ROOT / "recipes" / "fast-base.toml")
