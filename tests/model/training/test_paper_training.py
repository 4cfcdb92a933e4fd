"""The papers' recipes, their datasets and ablations, and training in several processes."""

import json
import os
import sys

import cv2
import numpy as np
import psutil
import pytest
import torch

from gatrack import Box
from gatrack.errors import ConfigurationError, DatasetError
from gatrack_model.formats.designs import FastDesign
from gatrack_model.formats.model_file import read_model_file
from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks.fast import steps
from gatrack_model.networks.fast.ablations import build_fast
from gatrack_model.networks.published.model import cell_positions
from gatrack_model.training.distributed import World
from gatrack_model.training.pairs import PairBatches
from gatrack_model.training.paper_tasks import true_distances
from gatrack_model.training.recipe import SequencesSource, parse_recipe, read_recipe
from gatrack_model.training.sources import read_tracks
from gatrack_model.training.trainer import Trainer
from harness import eventually
from tools import ROOT

CPU = torch.device("cpu")
RECIPES = ROOT / "recipes"
RED = Box(150, 100, 80, 40)


def write_picture(path, box=RED, size=(300, 400)):
    picture = np.full((*size, 3), 40, np.uint8)
    left, top, right, bottom = map(round, box.xyxy)
    picture[top:bottom, left:right] = (0, 0, 255)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".jpg", picture)[1])


def write_imagenet(root, name, track_id=""):
    write_picture(root / "Data" / f"{name}.JPEG")
    (file := root / "Annotations" / f"{name}.xml").parent.mkdir(parents=True, exist_ok=True)
    file.write_text(
        f"<annotation><object>{track_id}<bndbox><xmax>230</xmax><xmin>150</xmin>"
        "<ymax>140</ymax><ymin>100</ymin></bndbox></object></annotation>"
    )


def dataset(kind, root):
    """A red box in the dataset's own layout, as a recipe's tables, and its tracks' lengths."""
    if kind == "coco":
        write_picture(root / "a.jpg")
        labels = {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "annotations": [{"image_id": 1, "bbox": RED}],
        }
        (root / "a.json").write_text(json.dumps(labels))
        return {"stills": [{"annotations": root / "a.json", "images": root}]}, None
    source = {"format": kind, "annotations": root / "Annotations", "folder": root / "Data"}
    if kind == "imagenet-vid":
        for name in "a/v1/000000", "a/v1/000001", "a/v2/000000":
            write_imagenet(root, name, "<trackid>0</trackid>")
        return {"sequences": [source]}, [2, 1]
    if kind == "imagenet-det":
        for name in "n01/a", "n01/b":
            write_imagenet(root, name)
        return {"sequences": [source]}, [1, 1]
    if kind == "crops":
        zoom = 127 / (140 * 100) ** 0.5
        for frame in "000007", "000008":
            box = Box.from_center(Box(0, 0, 511, 511).center, 80 * zoom, 40 * zoom)
            write_picture(root / "Data" / "v" / f"{frame}.01.x.jpg", box, (511, 511))
        frames = {"000008": RED.xyxy, "000007": [80, 40], "000009": {"bbox": [8, 4], "valid": 0}}
        (root / "Annotations").write_text(json.dumps({"v": {"01": frames}}))
        return {"sequences": [source]}, [2]
    folder, images, flags = {
        "got10k": (
            "GOT-10k_Train_000001",
            ".",
            {"absence.label": "0\n1\n0", "cover.label": "8\n0\n8"},
        ),
        "lasot": ("cat/cat-1", "img", {"full_occlusion.txt": "0,1,0", "out_of_view.txt": "0,0,0"}),
    }[kind]
    for frame, box in enumerate([RED, Box(0, 0, 0, 0), RED], 1):
        write_picture(root / folder / images / f"{frame:08}.jpg", box)
    for name, text in (
        flags
        | {"groundtruth.txt": "150,100,80,40\n" * 3, "meta_info.ini": "resolution: (400, 300)"}
    ).items():
        (root / folder / name).write_text(text)
    return {"sequences": [{"folder": root}]}, [2]


def recipe_for(root, network, kind="imagenet-vid", **keys):
    table = {"steps": 2, "objects_per_step": 2, "backbone": "", "network": network}
    return parse_recipe(table | dataset(kind, root / "data")[0] | keys)


@pytest.mark.parametrize(
    "kind", ["coco", "imagenet-vid", "imagenet-det", "crops", "got10k", "lasot"]
)
def test_a_pair_s_boxes_lie_on_the_object_of_each_dataset(kind, tmp_path):
    recipe = recipe_for(tmp_path, {"family": "siamgat"}, kind, objects_per_step=12)
    for source in recipe.sequences:
        assert list(map(len, read_tracks(source, tmp_path))) == dataset(kind, tmp_path / "data")[1]
    batch = PairBatches(recipe, 287, tmp_path)[0]
    for crops, boxes in (batch.templates, batch.template_boxes), (batch.searches, batch.boxes):
        for crop, box in zip(crops, boxes, strict=True):
            rows, columns = (crop[..., 2] > 150).nonzero().T
            red = columns.min() - 0.5, rows.min() - 0.5, columns.max() + 0.5, rows.max() + 0.5
            np.testing.assert_allclose(red, box, atol=2.5)


def test_pairs_are_unrelated_as_often_as_asked_and_the_same_for_any_world_size(tmp_path):
    recipe = recipe_for(tmp_path, {"family": "cgacd"}, objects_per_step=60, unrelated_share=1)
    whole = PairBatches(recipe, 255, tmp_path)[1]
    # Of two objects, the second is drawn again half of the time.
    assert 18 < whole.related.sum() < 42
    _, remoteness = true_distances(cell_positions(31, CPU), whole)
    assert torch.equal((remoteness <= 0.5).any((1, 2)), whole.related)
    part = PairBatches(recipe, 255, tmp_path, World(1, 7))[1]
    torch.testing.assert_close(tuple(part), tuple(tensor[1::7] for tensor in whole))


def test_faults_in_a_dataset_or_a_design_are_named(tmp_path):
    [source] = dataset("imagenet-det", tmp_path)[0]["sequences"]
    for changes, words in [
        ({"format": "imagenet-vid"}, "no trackid"),
        ({"folder": tmp_path}, "JPEG, which is missing"),
        ({"annotations": tmp_path / "Data"}, "holds no boxes"),
        ({"format": "crops", "annotations": tmp_path / "Annotations/n01/a.xml"}, "is not JSON"),
    ]:
        with pytest.raises(DatasetError, match=words):
            read_tracks(SequencesSource(**source | changes), tmp_path)
    for network, words in [
        ('family = "siamrpn"', "not one of fast, siamgat, cgacd"),
        ('backbone = "alexnet"', "fast has no option 'backbone'"),
        ('matching = "correlation"', "template_area"),
    ]:
        (tmp_path / "r.toml").write_text(f"steps = 1\n[network]\n{network}")
        with pytest.raises(ConfigurationError, match=words):
            read_recipe(tmp_path / "r.toml")


def test_the_schedule_is_the_paper_s(tmp_path):
    assert {read_recipe(path).network.family for path in RECIPES.rglob("*.toml")} == {
        "fast",
        "siamgat",
        "cgacd",
    }
    task = Trainer(recipe_for(tmp_path, {"family": "siamgat"}), tmp_path, CPU).task
    rates, learning = [], []
    for epoch in range(20):
        rates.append(0.01 * task.schedule((epoch + 0.5) / 20))
        named = task.network.backbone.named_parameters()
        learning.append({name[:5] for name, weight in named if weight.requires_grad})
    assert [rates[n] for n in (0, 5, 19)] == pytest.approx([0.005, 0.01, 0.0005])
    assert learning == [{"chann"}] * 10 + [{"chann", "Mixed"}] * 10


@pytest.mark.parametrize(
    "network",
    [
        {"template_area": "fixed"},
        {"template_area": "fixed", "matching": "correlation"},
        {"family": "siamgat", "preset": "otb"},
        {"family": "siamgat", "backbone": "alexnet", "template_area": "fixed"},
        {
            "family": "siamgat",
            "backbone": "alexnet",
            "template_area": "fixed",
            "matching": "correlation",
        },
        {"family": "cgacd"},
        {"family": "cgacd", "second_stage": "none"},
        {"family": "cgacd", "second_stage": "regression", "attention": "none"},
        {"family": "cgacd", "attention": "spatial"},
        {"family": "cgacd", "attention": "channel"},
    ],
    ids=lambda network: "-".join(network.values()),
)
def test_each_design_trains_and_its_file_is_served(network, tmp_path, serve, clip):
    keys = {"unrelated_share": 0, "backbone_learning_rate": 0} if "family" in network else {}
    recipe = recipe_for(tmp_path, network, steps=1, objects_per_step=1, **keys)
    trainer = Trainer(recipe, tmp_path, CPU)
    trainer.run()
    unreached = [
        n for n, p in trainer.network.named_parameters() if p.requires_grad and p.grad is None
    ]
    assert not keys or not unreached
    path = str(trainer.write_model())
    assert read_model_file(path).design == recipe.network
    client = serve(model=path, max_batch=1).client
    with client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        result = session.update(clip.jpegs[1])
    # One step teaches nothing, which only `fast` can admit.
    assert 0 < result.score <= 1 if keys else result.box is None


def test_a_fixed_area_takes_no_notice_of_the_box_s_shape():
    crops = torch.randint(256, (1, 128, 128, 3), generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[64.0, 64, 100, 30], [64, 64, 30, 100]])
    for area, alike in ("target", False), ("fixed", True):
        network = build_fast(FastDesign(template_area=area))
        wide, tall = (
            steps.start(network, FastThresholds(), crops.byte(), box[None])[0] for box in boxes
        )
        assert torch.equal(wide, tall) == alike


@pytest.mark.parametrize(
    "network",
    ["", pytest.param('family = "siamgat"\nbackbone = "alexnet"', marks=pytest.mark.slow)],
    ids=["fast", "siamgat"],
)
def test_two_processes_resume_after_a_kill_on_the_same_weights(network, clip, tmp_path):
    clip.write_sequence(tmp_path / "ball", 8)
    (tmp_path / "r.toml").write_text(
        f'steps = 6\nobjects_per_step = 2\nbackbone = ""\n[network]\n{network}\n'
        '[[sequences]]\nfolder = "ball"'
    )

    def torchrun(output):
        launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        train = ["train", "r.toml", f"--output={output}", "--device=cpu", "--workers=0"]
        command = [sys.executable, "-m", *launch, "-m", "gatrack_cli", *train, "--save-every=0"]
        return psutil.Popen(command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    with torchrun("killed") as run:
        eventually((tmp_path / "killed" / "checkpoint.pt").exists, 120)
        for process in *run.children(recursive=True), run:
            process.kill()
    assert 0 < torch.load(tmp_path / "killed" / "checkpoint.pt")["step"] < 6
    assert [torchrun(output).wait() for output in ("killed", "whole")] == [0, 0]
    resumed, whole = (
        read_model_file(str(tmp_path / name / "model.safetensors")) for name in ("killed", "whole")
    )
    assert (resumed.digest, resumed.provenance["processes"]) == (whole.digest, 2)
