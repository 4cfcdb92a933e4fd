"""HOTA, IDF1 and MOTA, and `gatrack eval` from detections."""

import json
import runpy

import motmetrics
import numpy as np
import pytest

from gatrack import Box
from gatrack.errors import DatasetError
from gatrack_model.datasets.mot import find_crowds
from gatrack_model.evaluation.identities import count, figures
from harness import gatrack_command
from tools import ROOT


def truth_of(folder, lines):
    (folder / "img1").mkdir(parents=True)
    np.savetxt(folder / "gt.txt", lines, delimiter=",")
    return find_crowds(folder)[0].truth()


def counted(folder, lines, tracked):
    """Both are as in their files."""
    return count(truth_of(folder, lines), np.reshape(tracked, (-1, 6)) - (1, 0, 1, 1, 0, 0))


def muddle(seed, classes=(1,) * 8, room=60):
    """Labels of people who jostle, and tracks that are loose, broken, swapped and false."""
    rng, lines, tracked = np.random.RandomState(seed), [], []
    boxes, names = np.hstack([rng.uniform(0, room, (8, 2)), [(20, 40)] * 8]), np.arange(1, 9)
    for frame in range(1, 41):
        boxes[:, :2] += rng.normal(0, 2, (8, 2))
        names = np.roll(names + 8 * (rng.rand(8) < 0.03), frame % 17 == 0)
        for person, (box, name, kind) in enumerate(zip(boxes, names, classes, strict=True), 1):
            lines += [(frame, person, *box, kind == 1, kind, 1)] * (rng.rand() < 0.9)
            tracked += [(frame, name, *box + rng.normal(0, 2.5, 4))] * (rng.rand() < 0.85)
    return np.array(lines), np.array(tracked)


def test_the_figures_match_a_hand_count(tmp_path):
    lines = [(frame, 1, 10, 10, 20, 40) for frame in range(1, 11)]
    halves = [(frame, 1 + (frame > 5), *box) for frame, _, *box in lines]
    expected = {"hota": 0.5**0.5, "det_a": 1, "ass_a": 0.5, "idf1": 0.5, "mota": 0.9, "switches": 1}
    assert figures([counted(tmp_path / "a", lines, halves)]) == pytest.approx(expected)
    assert figures([counted(tmp_path / "b", lines, [])]) == dict.fromkeys(expected, 0)


def test_the_figures_are_trackeval_s(tmp_path):
    """The values are from trackeval 1.3.0, on these two videos as MOT17 and as MOT20."""
    for benchmark, expected in {
        "MOT17": [0.2310663335, 0.3628632421, 0.1487469935, 0.2729885057, -0.0471014493, 41],
        "MOT20": [0.2452119733, 0.410859131, 0.1479729635, 0.29375, 0.1557971014, 41],
    }.items():
        videos = [
            counted(tmp_path / f"{benchmark}-{seed}", *muddle(seed, (1, 1, 1, 1, 3, 6, 7, 12)))
            for seed in range(2)
        ]
        assert list(figures(videos).values()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_idf1_and_mota_are_motmetrics(tmp_path, seed):
    """It keeps a match across a gap, as TrackEval does not, so here nobody has a rival."""
    lines, tracked = muddle(seed, room=5000)
    tracked = tracked[np.random.default_rng(seed).permutation(len(tracked))]
    events = motmetrics.MOTAccumulator(auto_id=True)
    for frame in range(1, 41):
        people, tracks = lines[lines[:, 0] == frame], tracked[tracked[:, 0] == frame]
        overlaps = np.array([[Box(*a[2:6]).iou(Box(*b[2:])) for b in tracks] for a in people])
        events.update(people[:, 1], tracks[:, 1], np.where(overlaps >= 0.5, 1 - overlaps, np.nan))
    theirs = motmetrics.metrics.create().compute(events, metrics=["idf1", "mota"]).iloc[0]
    ours = figures([counted(tmp_path, lines, tracked)])
    assert ours["idf1"] == pytest.approx(theirs.idf1)
    assert ours["mota"] == pytest.approx(theirs.mota)


@pytest.mark.parametrize(
    ("lines", "words"),
    [([(1, 1, 5, 5, 9, 9, 1, 3, 1)], "whose class"), ([(1, 4, 5, 5, 9, 9)] * 2, "id 4 twice")],
)
def test_labels_that_cannot_be_scored_are_refused(tmp_path, lines, words):
    with pytest.raises(DatasetError, match=words):
        truth_of(tmp_path, lines)


def test_a_generated_crowd_keeps_its_identities_from_rare_detections(process, tmp_path):
    scenes = runpy.run_path(ROOT / "benchmarks" / "crowd_scenes.py")
    scene = scenes["Scene"](size=(480, 270), frames=50, people=6, height=60, pillar=0.4)
    command = "eval", scenes["write_scene"](tmp_path / "street", scene).parent
    done = gatrack_command(*command, "--detect-every=5", "--json", "--server", process.address)
    report = json.loads(done.stdout)
    assert report["hota"] > 0.75
    assert [(row["name"], row["frames"]) for row in report["videos"]] == [("street", 50)]

    (tmp_path / "street" / "det.txt").write_text("")
    table = gatrack_command(*command, "--server", process.address).stdout.splitlines()
    assert table[0].split()[2:] == ["HOTA", "DetA", "AssA", "IDF1", "MOTA", "switches"]
    assert table[-1].split() == ["all", "50", *["0.000"] * 5, "0"]
    assert "cannot go with" in gatrack_command(*command, "--marks", "--detect-every=5").stderr
