"""Model files, ground truth, and sequences."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import gatrack
from clips import mean_iou
from gatrack.errors import DatasetError, ModelFileError
from gatrack_model.backends.onnx_runtime import GRAPHS
from gatrack_model.datasets import find_sequences
from gatrack_model.formats import model_file as files
from gatrack_model.formats.ground_truth import parse_ground_truth, read_ground_truth
from gatrack_model.networks.building import load_network, weights_of
from tools import ROOT


def test_the_shipped_model_is_small_and_names_no_local_paths(model_file):
    assert sum(weight.nbytes for weight in model_file.weights.values()) < 8_000_000
    assert [b".py" in graph.read_bytes() for graph in GRAPHS.iterdir()] == [False] * 3


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:-99_999] + bytes([data[-99_999] ^ 1]) + data[-99_998:], "checksum"),
        (lambda data: data.replace(b'version\\": 5', b'version\\": 7'), "format version 7"),
    ],
)
def test_a_damaged_model_file_is_refused(model_file, tmp_path, damage, words):
    path = tmp_path / "model.safetensors"
    files.write_model_file(path, model_file.design, model_file.weights, {})
    assert files.read_model_file(str(path)).digest == model_file.digest
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelFileError, match=words):
        files.read_model_file(str(path))


def test_a_file_of_another_model_is_refused(model_file, tmp_path):
    path = tmp_path / "other.safetensors"
    save_file({"weight": np.zeros(3)}, path, {"format": json.dumps("pt")})
    with pytest.raises(ModelFileError, match="not a gatrack model"):
        files.read_model_file(str(path))
    files.write_model_file(
        path, model_file.design, model_file.weights | {"output.bias": np.zeros(9)}, {}
    )
    for load in gatrack.LocalClient, lambda path: load_network(files.read_model_file(str(path))):
        with pytest.raises(gatrack.GatrackError, match=r"output\.bias"):
            load(path)


def test_a_file_s_thresholds_rule_its_tracking(model_file, clip, tmp_path):
    def state(**changes):
        thresholds = replace(model_file.thresholds, **changes)
        path, design = tmp_path / "model.safetensors", model_file.design
        files.write_model_file(path, design, model_file.weights, {}, thresholds)
        with gatrack.LocalClient(path) as client:
            return client.start_session(clip.frames[0], clip.ball[0]).update(clip.frames[1]).state

    assert state() == "tracking"
    assert state(lose_below=1, regain_nearby_above=1) == "lost"
    for changes, words in [
        ({"lose_below": "high"}, "lose_below is 'high'"),
        ({"adapt_above": float("nan")}, "adapt_above is nan"),
        ({"searches_per_frame": 0.5}, "not a whole number"),
        ({"sweep_pitch": 0}, "must be above 0"),
    ]:
        with pytest.raises(gatrack.ConfigurationError, match=words):
            state(**changes)


@pytest.mark.parametrize(("version", "lose_below"), [(3, 0.1), (4, 0.125)])
def test_a_stored_model_file_opens_and_tracks(clip, version, lose_below):
    """Every later release must pass this with these very files."""
    path = ROOT / "tests" / "fixtures" / f"model-v{version}.safetensors"
    file = files.read_model_file(str(path))
    assert (file.format_version, file.thresholds.lose_below) == (version, lose_below)
    with gatrack.LocalClient(path) as client:
        session = client.start_session(clip.frames[0], clip.ball[0])
        assert mean_iou([r.box for r in session.track(clip.frames[1:9])], clip.ball[1:9]) > 0.75


def test_a_model_file_of_version_1_opens_whole_and_tracks(serve, clip, tmp_path):
    path = ROOT / "tests" / "fixtures" / "model-v1.safetensors"
    file = files.read_model_file(str(path))
    assert file.format_version == 1
    loaded = load_network(file).state_dict()
    for name, weight in load_file(path).items():
        if not name.startswith(("onnx/", "positions")):
            np.testing.assert_array_equal(loaded[name], weight)

    def track():
        session = serve(model=str(path)).client.start_session(clip.jpegs[0], clip.ball[0])
        return [result.box for result in session.track(clip.jpegs[1:15])]

    boxes = track()
    assert mean_iou(boxes, clip.ball[1:15]) > 0.75
    # For training, the parts that it lacks are drawn afresh, and must have no say.
    path = tmp_path / "filled.safetensors"
    files.write_model_file(path, file.design, weights_of(load_network(file)), {}, file.thresholds)
    assert mean_iou(track(), boxes) > 0.999


@given(
    st.lists(st.tuples(*[st.integers(1, 9999).map(lambda n: n / 10)] * 4), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (", ", "."), ("\t", "."), (" ", "."), (";", ","), ("\t", ",")]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", "Car 4 boxes\n", "X,Y,Width,Height\n", "# 1,2,3,4\n"]),
)
def test_ground_truth_in_any_spelling(boxes, marks, newline, title):
    separator, decimal = marks
    lines = (separator.join(str(value).replace(".", decimal) for value in box) for box in boxes)
    assert parse_ground_truth(title + newline.join(lines), "file") == boxes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_absences_and_polygons(tmp_path, encoding):
    path = tmp_path / "groundtruth.txt"
    absent = "NA,NA,NA,NA\n0,0,0,0\nNaN,NaN,NaN,NaN\n"
    path.write_text(f"{absent}1,2,3,4\n5,1,9,5,5,9,1,5\n5,1 9,5 5,9 1,5\n", encoding)
    assert read_ground_truth(path) == [*[None] * 3, (1, 2, 3, 4), *[(1, 1, 8, 8)] * 2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1,2,3,4\n1,2,3", "line 2"),
        ("1,2,3,x\n1,2,3,4", "line 1"),
        ("0,1,2,3,4", "expected x,y,w,h"),
        ("1,2,-3,4", "negative"),
        ("x1,y1,x2,y2\n1,2,3,4", "columns must be"),
        ("h,w,y,x\n1,2,3,4", "columns must be"),
        ("cx,cy,w,h\n1,2,3,4", "columns must be"),
        ("x_center,y_center,width,height\n1,2,3,4", "columns must be"),
        ("# x1,y1,x2,y2\n1,2,3,4", "columns must be"),
        ("1,2,3,4\n#REF!,2,3,4", "line 2"),
        ("\n", "no boxes"),
    ],
)
def test_unclear_ground_truth_is_refused(text, words):
    with pytest.raises(DatasetError, match=words):
        parse_ground_truth(text, "file")


def test_numbered_ground_truths_are_sequences_and_strays_are_named(clip, tmp_path, caplog):
    truth = clip.write_sequence(tmp_path / "Pair", 3) / "groundtruth_rect.txt"
    for number, text in enumerate(["", truth.read_text(), truth.read_text()], 1):
        truth.with_suffix(f".{number}.txt").write_text(text)
    truth.unlink()
    (tmp_path / "stray").mkdir()
    assert [sequence.name for sequence in find_sequences(tmp_path)] == ["Pair-2", "Pair-3"]
    assert "stray is left out" in caplog.text
