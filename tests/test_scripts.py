"""The benchmarks and scripts, which mypy does not check."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

from gatrack_model.formats.model_file import read_model_file, write_model_file
from gatrack_model.training.recipe import SequencesSource
from gatrack_model.training.sources import held_out
from tools import ROOT

PROGRAMS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")])


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_a_program_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    assert importlib.import_module(path.stem).__file__ == str(path)


def test_the_mean_of_models_is_a_model_that_names_them(model_file, tmp_path):
    tripled = {name: 3 * weight for name, weight in model_file.weights.items()}
    write_model_file(other := tmp_path / "other", model_file.design, tripled, {})
    command = [sys.executable, ROOT / "scripts/average_models.py", "--output", tmp_path / "mean"]
    older = subprocess.run(
        [*command, ROOT / "tests/fixtures/model-v3.safetensors"], capture_output=True
    )
    assert b"must be files of version" in older.stderr
    subprocess.run([*command, "fast", other], check=True)
    mean = read_model_file(str(tmp_path / "mean"))
    assert all(np.allclose(mean.weights[n], 2 * w) for n, w in model_file.weights.items())
    digests = [each["digest"] for each in mean.provenance["mean_of"]]
    assert digests == [model_file.digest, read_model_file(str(other)).digest]


@pytest.mark.parametrize("inside", ["img", "."])
def test_a_pack_holds_an_excluded_sequence_whole(clip, tmp_path, monkeypatch, inside):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    for name in "kept", "aside":
        (images := tmp_path / "data" / name / inside).mkdir(parents=True)
        for number in range(5):
            (images / f"{number}.jpg").write_bytes(clip.jpegs[number])
        lines = (",".join(map(str, box)) for box in clip.ball[:5])
        (tmp_path / "data" / name / "groundtruth_rect.txt").write_text("\n".join(lines))
    source = SequencesSource(folder=tmp_path / "data", exclude=("aside",))
    packed = importlib.import_module("pack_training").pack_sequences(source, tmp_path / "pack", 2)
    [aside] = held_out(packed)
    assert (aside.boxes, len([*aside.frames()])) == (clip.ball[:5], 5)
