"""The benchmarks and scripts, which mypy does not check."""

import importlib

import pytest

from gatrack_model.training.recipe import SequencesSource
from gatrack_model.training.sources import held_out
from tools import ROOT

PROGRAMS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")])


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_a_program_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    assert importlib.import_module(path.stem).__file__ == str(path)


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
