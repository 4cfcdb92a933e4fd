"""Opening the authors' files, refusing others, and converting them."""

import argparse
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from easydict import EasyDict

from checkpoints import state_dict
from gatrack.errors import ConfigurationError, ModelFileError
from gatrack_cli.main import main
from gatrack_model.catalog import find_model, open_model_file
from gatrack_model.formats.designs import SiamGatDesign
from gatrack_model.networks.building import load_network


def opened(path, preset="got10k"):
    file = open_model_file(str(path), preset)
    load_network(file)
    return file


def as_if_saved_on_a_gpu(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            if name.endswith("data.pkl"):
                assert b"X\3\0\0\0cpu" in data
                data = data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
            archive.writestr(name, data)


@pytest.mark.parametrize("family", ["siamgat", "cgacd"])
def test_every_published_layout_gives_the_same_model(checkpoint, tmp_path, family):
    expected, weights, path = opened(checkpoint[family]), state_dict(family), tmp_path / "m.pth"
    assert expected.design.family == family
    trained = {
        "state_dict": {f"module.{name}": tensor for name, tensor in weights.items()},
        "optimizer": {"state": {0: torch.ones(3)}, "param_groups": [{"lr": np.float64(0.01)}]},
        "cfg": EasyDict(train={"epoch": 20, "layers": ["layer3"]}),
    }
    uncounted = {name: tensor for name, tensor in weights.items() if "num_batches" not in name}
    for content, zipped in (weights, True), (uncounted, False), (trained, False), (trained, True):
        torch.save(content, path, _use_new_zipfile_serialization=zipped)
        assert open_model_file(str(path), "otb").digest == expected.digest
    as_if_saved_on_a_gpu(path)
    assert open_model_file(str(path), "otb").digest == expected.digest


def test_a_tensor_that_does_not_fit_is_named(tmp_path):
    weights = dict(state_dict("cgacd"))
    del weights["backbone.bn1.running_var"]
    weights["neck.extra"] = torch.ones(2)
    weights["siamese.loc.adjust.bias"] = torch.ones(5)
    weights["siamese.cls.conv_search.bias"] = torch.full((256,), torch.nan)
    torch.save(weights, tmp_path / "m.pth")
    with pytest.raises(ModelFileError) as refusal:
        opened(tmp_path / "m.pth")
    for words in (
        "backbone.bn1.running_var is missing",
        "neck.extra is not part",
        "adjust.bias has the shape (5,), not (4,)",
        "conv_search.bias holds NaN",
    ):
        assert words in str(refusal.value)


class Toucher:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"state_dict": {}, "cfg": argparse.Namespace()}, "names argparse.Namespace"),
        ({"state_dict": {}, "cfg": Toucher()}, "could run code"),
        (torch.nn.Linear(2, 2), r"names torch\.nn\.modules\.linear\.Linear"),
        (torch.nn.Linear(2, 2).state_dict(), "another model than SiamGAT or CGACD"),
        ({"model": {"car_head.a": torch.ones(1)}}, "'model' is no plain tensor"),
        ({"car_head.a": torch.ones(1).expand(10**6, 10**6)}, "no plain tensor"),
        ({"car_head.a": torch.ones(1, dtype=torch.int8)}, "holds torch.int8"),
        ([torch.ones(1)], "no state dictionary"),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_other_files_are_refused_and_nothing_runs(tmp_path, monkeypatch, content, words, zipped):
    monkeypatch.chdir(tmp_path)
    torch.save(content, "m.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ModelFileError, match=words):
        opened("m.pth")
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        Path("m.pth").write_bytes(pickle.dumps(Toucher(), protocol))
        with pytest.raises(ModelFileError):
            opened("m.pth")
    assert not Path("touched").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_file_is_refused(tmp_path, zipped):
    path = tmp_path / "m.pth"
    torch.save({"car_head.a": torch.ones(999)}, path, _use_new_zipfile_serialization=zipped)
    data = path.read_bytes()
    for length in 0, 1, 2, 9, 60, *range(400, len(data), 99), len(data) - 1:
        path.write_bytes(data[:length])
        with pytest.raises(ModelFileError, match="damaged"):
            opened(path)


def test_siamgat_needs_a_preset_and_our_models_take_none(checkpoint):
    with pytest.raises(ConfigurationError, match=r"--preset otb\|uav123\|got10k\|lasot"):
        find_model(str(checkpoint["siamgat"]))
    with pytest.raises(ConfigurationError, match="unknown preset 'vot'"):
        find_model(str(checkpoint["siamgat"]), "vot")
    for name in "fast", "accurate":
        with pytest.raises(ConfigurationError, match="is for SiamGAT"):
            find_model(name, "otb")


def test_convert_records_the_preset_and_overwrites_nothing(checkpoint, tmp_path):
    output = tmp_path / "m.safetensors"
    command = ["convert", str(checkpoint["siamgat"]), str(output)]
    assert "give --preset" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--preset=UAV123"]).exit_code == 0
    assert "exists" in CliRunner().invoke(main, [*command, "--preset=otb"]).output
    file = opened(output, None)
    assert file.design == SiamGatDesign(preset="uav123")
    assert file.digest == opened(checkpoint["siamgat"]).digest
    assert opened(output, "lasot").design.preset == "lasot"
