"""The benchmarks and scripts, which mypy does not check."""

import importlib
import json
import lzma

import pytest

from gatrack_model.training.recipe import SequencesSource
from gatrack_model.training.sources import held_out, read_tracks
from tools import ROOT

PROGRAMS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")])


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_a_program_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    assert importlib.import_module(path.stem).__file__ == str(path)


@pytest.mark.parametrize("inside", ["img", "."])
def test_a_pack_holds_an_excluded_sequence_whole(clip, tmp_path, monkeypatch, inside):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    for name in "kept", "0":
        (images := tmp_path / "data" / name / inside).mkdir(parents=True)
        for number in range(5):
            (images / f"{number}.jpg").write_bytes(clip.jpegs[number])
        lines = (",".join(map(str, box)) for box in clip.ball[:5])
        (tmp_path / "data" / name / "groundtruth_rect.txt").write_text("\n".join(lines))
    source = SequencesSource(folder=tmp_path / "data", exclude=("0",))
    packed = importlib.import_module("pack_training").pack_sequences(source, tmp_path / "pack", 2)
    [aside] = held_out(packed)
    assert (aside.boxes, len([*aside.frames()])) == (clip.ball[:5], 5)


def test_a_pack_s_outlines_leave_out_what_is_excluded(clip, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    seen = {"category": "ball", "outlines": [[[0, 0, 40, 0, 40, 40]]]}
    lines = []
    for name in "kept", "aside":
        clip.write_sequence(tmp_path / name, 1)
        lines.append(json.dumps({"video": f"{name}/img", "frames": [0], "objects": [seen]}))
    (labels := tmp_path / "labels.xz").write_bytes(lzma.compress("\n".join(lines).encode()))
    table = {"format": "outlines", "annotations": labels, "folder": tmp_path, "exclude": ["aside"]}
    pack = importlib.import_module("pack_training").pack_outlines
    assert len(read_tracks(pack(SequencesSource(**table), tmp_path / "pack", 1), tmp_path)) == 1
