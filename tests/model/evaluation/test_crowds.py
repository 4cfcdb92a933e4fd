"""Followed and wrong, on sequences and on MOTChallenge folders."""

import json

import pytest

from gatrack import Box, RemoveTarget
from gatrack.errors import DatasetError
from gatrack_model.datasets import find_sequences
from gatrack_model.datasets.mot import find_crowds
from gatrack_model.evaluation.crowds import score_crowds
from gatrack_model.evaluation.report import Study
from harness import gatrack_command


def write_crowd(folder, jpegs, rows):
    (folder / "img1").mkdir(parents=True)
    (folder / "gt").mkdir()
    for number, jpeg in enumerate(jpegs, 1):
        (folder / "img1" / f"{number:06}.jpg").write_bytes(jpeg)
    (folder / "gt" / "gt.txt").write_text("\n".join(",".join(map(str, row)) for row in rows))
    return folder


class StandStill:
    """Its score falls with every frame."""

    def __init__(self):
        self.boxes, self.score = {}, 1

    def advance(self, frame, edits):
        self.score -= 0.01
        for edit in edits:
            if isinstance(edit, RemoveTarget):
                del self.boxes[edit.id]
            else:
                self.boxes[edit.id] = edit.mark
        return {name: (box, self.score) for name, box in self.boxes.items()}

    def close(self):
        self.boxes = None


@pytest.mark.parametrize("shared", [False, True])
def test_a_crowd_s_figures_match_a_hand_count(clip, tmp_path, shared):
    # Person 1 is too hidden to mark in 2 frames, stands for 21, is hidden for 3, then jumps for 5.
    shown = [0.7] * 2 + [1] * 21 + [0.2] * 3 + [1] * 5
    rows = [(n, 1, 10 + 100 * (n > 26), 10, 20, 40, 1, 1, v) for n, v in enumerate(shown, 1)]
    rows += [(n, 2, 300, 10, 20, 40, 1, 1, 1) for n in range(1, 71)]
    rows += [(n, 3, 400, 10, 20, 40, 0, 7, 1) for n in range(1, 71)]  # Not scored.
    rows += [(n, 4, 500, 10, 20, 40, 1, 1, 1) for n in range(1, 21)]  # A glimpse.
    rows += [(n, 5, -5, 90, 20, 40, 1, 1, 1) for n in range(1, 71)]  # Never whole.
    crowds = find_crowds(write_crowd(tmp_path / "street", clip.jpegs[:1] * 70, rows).parent)
    report = score_crowds(crowds, StandStill, shared=shared)
    assert report["targets"] == [
        {"name": "street/1", "frames": 58, "followed": 20 / 25, "wrong": 35 / 58, "score_auroc": 1},
        {"name": "street/2", "frames": 69, "followed": 1, "wrong": 0, "score_auroc": None},
    ]
    assert (report["followed"], report["wrong"]) == pytest.approx((0.9, 35 / 116))
    assert 0.5 < report["score_auroc"] < 1


def test_a_sequence_s_figures_count_the_frames_after_its_mark(clip, tmp_path):
    class Scripted:
        def init(self, frame, box):
            self.boxes = iter([box, None, box, box, Box(8, 0, 10, 10)])

        def update(self, frame):
            return next(self.boxes)

    here, gone, there = "0,0,10,10", "0,0,0,0", "50,0,10,10"
    labels = gone, here, here, here, gone, there, here
    (clip.write_sequence(tmp_path / "a", 7) / "groundtruth_rect.txt").write_text("\n".join(labels))
    report = Study(find_sequences(tmp_path)).run(Scripted())
    assert (report["followed"], report["wrong"]) == (1 / 4, 2 / 5)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([(1, 1, 5, 5, 9)], "each line is frame,id"),
        ([(0, 1, 5, 5, 9, 9)], "counted from 1"),
        ([(1, 1, 5, 5, 9, "x")], "each line is frame,id"),
        ([(1, 1, 5, 5, 9, 9, 0, 1, 1)], "no line whose flag"),
        ([(1, 1, 5, 5, 9, 9)], "nobody who shows"),
        ([(n, 1, 5, 5, 9, 9) for n in range(1, 30)], "2 frames, but labels up to frame 29"),
    ],
)
def test_bad_labels_are_named(clip, tmp_path, rows, words):
    with pytest.raises(DatasetError, match=words):
        score_crowds(find_crowds(write_crowd(tmp_path, clip.jpegs[:2], rows)), StandStill)


def test_sequences_beside_crowds_are_not_dropped_in_silence(clip, tmp_path):
    write_crowd(tmp_path / "street", clip.jpegs[:2], [(1, 1, 5, 5, 9, 9)])
    clip.write_sequence(tmp_path / "ball", 2)
    with pytest.raises(DatasetError, match=r"mixes MOTChallenge folders, such as street"):
        find_crowds(tmp_path)


def test_the_command_scores_a_crowd_apart_and_in_one_session(process, clip, tmp_path):
    tracks = enumerate((clip.ball[:25], clip.fish[:25]), 1)
    rows = [
        (n, id, *box, 1, -1, -1, -1) for id, t in tracks for n, box in enumerate(t, 1) if n >= id
    ]
    command = "eval", write_crowd(tmp_path, clip.jpegs[:25], rows), "--server", process.address
    report = json.loads(gatrack_command(*command, "--shared", "--starts=2", "--json").stdout)
    assert (report["followed"], report["wrong"], len(report["targets"])) == (1, 0, 2)
    assert gatrack_command(*command).stdout.split()[-4:] == ["mean", "47", "1.000", "0.000"]
    assert "not for MOTChallenge" in gatrack_command(*command, "--absences=1").stderr
