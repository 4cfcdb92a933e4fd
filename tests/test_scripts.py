"""The benchmarks and scripts, which mypy does not check."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

from gatrack_model.formats.model_file import read_model_file, write_model_file
from tools import ROOT

PROGRAMS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")])


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_a_program_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    assert importlib.import_module(path.stem).__file__ == str(path)


def test_the_mean_of_models_is_a_model_that_names_them(model_file, tmp_path):
    tripled = {name: 3 * weight for name, weight in model_file.weights.items()}
    write_model_file(other := tmp_path / "other", model_file.design, tripled, {})
    script = ROOT / "scripts/average_models.py"
    subprocess.run([sys.executable, script, "fast", other, tmp_path / "mean"], check=True)
    mean = read_model_file(str(tmp_path / "mean"))
    assert all(np.allclose(mean.weights[n], 2 * w) for n, w in model_file.weights.items())
    digests = [each["digest"] for each in mean.provenance["mean_of"]]
    assert digests == [model_file.digest, read_model_file(str(other)).digest]
