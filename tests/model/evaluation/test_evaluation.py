"""Scores, perturbed starts, staged absences, and the figures on loss."""

import json
import math
from random import Random
from statistics import fmean, stdev

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clips import Clip
from gatrack import Box
from gatrack.errors import DatasetError
from gatrack.geometry import visible_part
from gatrack_model.datasets import Sequence, find_sequences
from gatrack_model.evaluation.absences import KINDS, LENGTH, stage_absences
from gatrack_model.evaluation.losses import Losses
from gatrack_model.evaluation.report import Study, perturbed
from gatrack_model.evaluation.scores import follow, score
from harness import gatrack_command


def test_scores_match_a_hand_calculation(tmp_path):
    box = Box(0, 0, 100, 100)
    sequence = Sequence("s", tmp_path, [box, box, None, box, box])
    found = score(sequence, [box, Box(0, 0, 100, 62), box, None, Box(30, 0, 100, 100)])
    # IoUs of 1, 0.62, none and 0.54 lie above 20, 13, 0 and 11 of the 21 thresholds.
    assert found.success_auc == pytest.approx((20 + 13 + 0 + 11) / 21 / 4)
    assert found.precision == 0.5


class StandsStill:
    def init(self, frame, box):
        self.box = box

    def update(self, frame):
        return self.box


def test_evaluation_starts_at_the_first_box_and_needs_a_box_per_frame(clip, tmp_path):
    truth = clip.write_sequence(tmp_path / "a", 3) / "groundtruth_rect.txt"
    truth.write_text("0,0,0,0\n1,2,3,4\n5,6,7,8")
    assert list(follow(StandsStill(), *find_sequences(tmp_path))) == [None, *[(1, 2, 3, 4)] * 2]
    for count in 2, 4:
        truth.write_text("1,2,3,4\n" * count)
        with pytest.raises(DatasetError, match=f"3 frames, but its ground truth has {count}"):
            find_sequences(tmp_path)[0].check_length()


def write_squares(folder, colour, start, step, length=LENGTH + 5):
    """A sequence of one coloured box that moves over grey noise."""
    (folder / "img").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(90, 110, (120, 160, 1), np.uint8).repeat(3, 2)
    x, y, width, height = start
    boxes = [(x + step * index, y, width, height) for index in range(length)]
    for index, (left, *_) in enumerate(boxes):
        frame = noise.copy()
        frame[y : y + height, left : left + width] = colour
        cv2.imwrite(str(folder / "img" / f"{index}.png"), frame)
    (folder / "groundtruth_rect.txt").write_text("\n".join(str(box)[1:-1] for box in boxes))


def where_is(colour, frame):
    box = Box(*cv2.boundingRect((np.abs(frame - np.array(colour)).max(2) < 60).astype(np.uint8)))
    return box if box.area else None


class KnowsItsColour:
    def init(self, frame, box):
        self.colour = frame[int(box.center.y), int(box.center.x)].tolist()

    def update(self, frame):
        return where_is(self.colour, frame)


@pytest.fixture
def squares(tmp_path):
    write_squares(tmp_path / "blue", (255, 0, 0), (20, 50, 12, 20), 1)
    write_squares(tmp_path / "red", (0, 0, 255), (0, 10, 70, 60), 0)
    return find_sequences(tmp_path)


def test_staged_frames_show_the_target_exactly_where_their_boxes_say(squares):
    blue, red = squares
    for sequence, other, colour in (blue, red, (255, 0, 0)), (red, blue, (0, 0, 255)):
        absences = stage_absences(sequence, other, 3)
        assert [absence.kind for absence in absences] == [*KINDS] * 3
        assert absences == stage_absences(sequence, other, 3)
        for absence in absences:
            shown = [where_is(colour, frame) for frame in absence.frames()]
            if absence.kind == "occluder":
                assert shown[12].width > shown[15].width > shown[17].width
                shown[11:20] = absence.boxes[11:20]
            assert shown == absence.boxes
            before, gone, after = absence.boxes[:20], absence.boxes[20:35], absence.boxes[35:]
            assert all(before[:15]) and not any(gone) and all(after)
            assert before[-1] is None or math.dist(before[-1].center, after[0].center) >= 50


def test_a_study_tells_an_honest_tracker_from_one_that_never_gives_up(squares):
    study = Study(squares, absences=2)
    honest, stubborn = (
        study.run(tracker)["staged_absences"]["all"]
        for tracker in (KnowsItsColour(), StandsStill())
    )
    assert list(honest.values()) == [16, 1, 1, pytest.approx(0, abs=0.01), 16, 1, 1]
    assert list(stubborn.values())[:4] == [16, 0, 0, 0]
    assert stubborn["found_within_30_frames"] < 0.2


def test_a_lone_sequence_has_no_cuts_and_a_short_one_no_absences(squares, tmp_path):
    report = Study(squares[:1], absences=1).run(StandsStill())
    assert list(report["staged_absences"]) == ["cover", "occluder", "exit", "all"]
    write_squares(tmp_path / "short", (255, 0, 0), (20, 50, 12, 20), 1, LENGTH - 1)
    with pytest.raises(DatasetError, match=f"{LENGTH} frames in a row"):
        Study(find_sequences(tmp_path / "short"), absences=1)


def test_losses_match_a_hand_count():
    here, there = Box(0, 0, 10, 10), Box(5, 0, 10, 10)
    truths = [None, here, here] + [None] * 6 + [here] * 3 + [None] * 6 + [here] * 31
    boxes = [None, here, None] + [here] * 4 + [None] * 2 + [None, there, here]
    boxes += [here] * 5 + [None] + [there] * 30 + [here]
    losses = Losses()
    losses.add(truths, boxes)
    assert losses.report() == {
        "absences": 2,
        "noticed_within_5_frames": 1 / 2,
        "absent_frames_flagged": 3 / 12,
        "visible_frames_flagged": 2 / 36,
        "returns": 2,
        "found_within_30_frames": 1 / 2,
        "median_frames_to_recover": 3,
    }


def test_giving_up_early_earns_nothing_and_a_short_return_costs_nothing():
    here, losses = Box(0, 0, 10, 10), Losses()
    losses.add([here] * 20 + [None] * 9 + [here] * 29, [here] + [None] * 57)
    assert (losses.absences, losses.noticed, losses.returns) == (0, 0, 0)


def test_a_study_reads_no_frame_that_it_does_not_need(squares, monkeypatch):
    monkeypatch.setattr(Sequence, "frames", None)
    Study(squares)
    with pytest.raises(TypeError):
        Study(squares, starts=2)


def test_no_perturbed_start_lies_outside_the_frame(tmp_path):
    class Insists(StandsStill):
        def init(self, frame, box):
            self.box = visible_part(box, 160, 120)

    write_squares(tmp_path / "entering", (255, 0, 0), (158, 30, 60, 40), -1, 3)
    assert Study(find_sequences(tmp_path), starts=20).run(Insists())["precision"] < 1


@given(st.builds(Box, *[st.floats(-99, 999)] * 2, *[st.floats(1, 999)] * 2), st.integers(0, 999))
def test_a_perturbed_start_is_near_the_true_one(box, seed):
    assert 0.75 < perturbed(box, Random(seed)).iou(box) < 1


def test_the_interval_is_two_standard_errors_over_starts(squares):
    report = Study(squares, starts=4).run(StandsStill())
    errors = []
    for sequence, row in zip(squares, report["sequences"], strict=True):
        starts = (perturbed(sequence.boxes[0], Random(f"{sequence.name} {n}")) for n in range(4))
        areas = [score(sequence, [box] * len(sequence.boxes)).success_auc for box in starts]
        assert row["success_auc"] == pytest.approx(fmean(areas))
        errors.append(stdev(areas) / 2)
    assert 0 < report["success_interval"] == pytest.approx(2 * math.hypot(*errors) / 2)
    assert fmean(report["success_curve"]) == pytest.approx(report["success_auc"])


def test_the_command_reports_starts_and_absences(process, tmp_path):
    folder = Clip.generate(LENGTH).write_sequence(tmp_path / "ball")
    command = "eval", folder, "--server", process.address, "--starts=2", "--absences=1"
    report = json.loads(gatrack_command(*command, "--json").stdout)
    assert report["success_auc"] > 0.7
    assert report["staged_absences"]["all"]["noticed_within_5_frames"] == 1
    assert report["staged_absences"]["all"]["found_within_30_frames"] == 1
    table = [line.split() for line in gatrack_command(*command).stdout.splitlines()]
    assert table[4] == ["labelled", "cover", "occluder", "exit", "staged"]
    assert table[2][2:4] == [f"{report[key]:.3f}" for key in ("success_auc", "success_interval")]
