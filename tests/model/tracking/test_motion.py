"""Velocity, the expected box, and targets that meet, with scripted answers."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatrack import Box, MoveTarget, Point, SetTarget
from gatrack_model.tracking.motion import COASTING_FRAMES
from tracking import ACCURATE, FAST, SIZE, scripted

can_lose = st.sampled_from([FAST, ACCURATE])


def seeing(model, marks):
    """A tracker whose network finds, for each slot, the box and score in `truths`."""
    truths = {}

    def answer(step):
        for slot, window in zip(step.slots, driven.windows[-len(step.slots) :], strict=True):
            box, score = truths[slot]
            box = window.to_crop(box.intersection(SIZE.box) or box)
            inside = min(box.center) > 0 and max(box.center) < model.crop_size
            yield *box.center, *box[2:], score * inside

    driven = scripted(model, marks, lambda step: list(answer(step)))

    def track(*found, edits=()):
        truths.update(enumerate(found))
        return list(driven.track(edits=edits).results.values())

    track.driven = driven
    return track


@given(st.floats(-4, 4), st.floats(-2, 2), can_lose)
def test_a_lost_target_is_expected_on_its_way_for_a_while(dx, dy, model):
    path = [Box(300 + dx * n, 160 + dy * n, 30, 40) for n in range(27 + COASTING_FRAMES)]
    track = seeing(model, path[:1])
    for box in path[1:26]:
        [target] = track((box, 0.99))
    assert (target.velocity, target.expected_box) == (pytest.approx((dx, dy), abs=0.01), None)
    for box in path[26:-1]:
        [target] = track((box, 0))
        assert (target.box, target.expected_box) == (None, pytest.approx(box, abs=0.3))
    [target] = track((path[-1], 0))
    assert (target.velocity, target.expected_box) == ((0, 0), None)


def test_a_target_that_comes_out_where_expected_is_found_at_once_and_keeps_its_velocity():
    path = [Box(50 + 8 * n, 160, 20, 40) for n in range(41)]
    track = seeing(FAST, path[:1])
    for frame, box in enumerate(path[1:], 1):
        [target] = track((box, 0 if 20 < frame < 40 else 0.99))
    assert len(track.driven.windows) == 1
    assert (target.box, target.velocity) == (
        pytest.approx(path[-1]),
        pytest.approx((8, 0), abs=0.1),
    )


@pytest.mark.parametrize(
    ("away", "score", "is_found"), [(20, 0.85, True), (90, 0.85, False), (90, 0.99, True)]
)
def test_the_further_from_its_last_place_the_surer_a_lost_target_must_be(away, score, is_found):
    track = seeing(FAST, [box := Box(300, 160, 40, 40)])
    track((box, 0))
    results = [track((box._replace(x=box.x + away), score))[0] for _ in range(8)]
    assert any(target.box for target in results) == is_found


def test_neither_a_hint_nor_a_return_from_afar_counts_as_motion():
    here, there = Box(50, 50, 30, 30), Box(500, 250, 30, 30)
    track = seeing(FAST, [here])
    [target] = track((there, 0.99), edits=[MoveTarget("0", there.center)])
    assert (target.box, target.velocity) == (pytest.approx(there), pytest.approx((0, 0)))
    results = (track((here, 0.99))[0] for _ in range(60))
    assert next(target for target in results if target.box).velocity == (0, 0)


def test_a_target_that_leaves_the_frame_keeps_its_size():
    track = seeing(FAST, [Box(560, 100, 30, 60)])
    for x in range(563, 636, 3):
        [target] = track((Box(x, 100, 30, 60), 0.99))
        assert target.box == pytest.approx(Box(x, 100, 30, 60).intersection(SIZE.box), abs=0.5)
    [target] = track((Box(700, 100, 30, 60), 0))
    assert target.expected_box[2:] == pytest.approx((30, 60), abs=0.5)


def test_a_target_that_dashes_out_through_a_corner_keeps_most_of_its_size():
    track = seeing(FAST, [box := Box(535, 255, 100, 100)])
    for _ in range(4):
        track((box := box._replace(x=box.x + 22, y=box.y + 22), 0.99))
    [target] = track((box._replace(x=700), 0))
    assert min(target.expected_box[2:]) > 80


def test_a_target_that_recedes_in_a_corner_gets_smaller():
    track = seeing(FAST, [Box(2, 2, 300, 300)])
    for side in *range(295, 99, -5), *[100] * 5:
        [target] = track((Box(2, 2, side, side), 0.99))
    assert target.box.iou(Box(2, 2, 100, 100)) > 0.9
    assert track.driven.windows[0].side < 280


def test_hints_that_cancel_the_camera_s_turns_leave_the_target_s_own_velocity():
    box = Box(300, 100, 40, 40)
    track = seeing(FAST, [box])
    for turn in [70, -90] * 12:
        hint = MoveTarget("0", Point(box.center.x + turn, box.center.y))
        [target] = track((box := box._replace(x=box.x + turn + 3), 0.99), edits=[hint])
    assert target.velocity == pytest.approx((3, 0), abs=0.05)


def test_a_mark_on_a_moving_target_is_its_companion():
    track, moved = seeing(FAST, [Box(100, 100, 50, 50)]), Box(140, 100, 50, 50)
    assert all(target.box for target in track((moved, 0.9), edits=[SetTarget("1", moved)]))


def test_a_long_loss_costs_less_and_less():
    driven, costs = scripted(FAST, [(9, 9, 20, 20)], itertools.repeat((60, 60, 50, 50, 0))), []
    for _ in range(500):
        driven.track()
        costs.append(len(driven.windows))
    assert [np.mean(costs[at : at + 20]) for at in (0, 100, 480)] == [2, 1, 0.5]


@given(st.floats(1, 600), st.floats(1, 350))
def test_a_window_leaves_room_around_any_shape(width, height):
    driven = scripted(FAST, [box := Box.from_center(Point(320, 180), width, height)], None)
    seen = driven.windows[0].to_crop(box)
    assert max(seen[2:]) < 0.92 * FAST.crop_size
    assert min(seen[2:]) > 5


@given(can_lose, st.permutations([0.9, 0.99]))
def test_targets_marked_apart_never_sit_on_one_object(model, scores):
    left, right = Box(300, 100, 40, 80), Box(335, 100, 40, 80)
    track, between = seeing(model, [left, right]), left._replace(x=318)
    for _ in range(5):
        targets = track(*((between, score) for score in scores))
        assert [target.box is not None for target in targets] == [s == 0.99 for s in scores]
    # The one that stayed keeps the object, even if the other is surer of it.
    targets = track(*((between, score) for score in scores[::-1]))
    assert [target.box is not None for target in targets] == [s == 0.99 for s in scores]
    assert all(target.box for target in track((left, 0.99), (right, 0.99)))


@given(can_lose, st.sampled_from([Box(300, 100, 40, 80), Box(305, 100, 30, 30)]), st.booleans())
def test_marks_that_overlap_stay_independent_until_one_is_marked_elsewhere(model, part, at_once):
    whole = Box(300, 100, 40, 80)
    track = seeing(model, [whole, part] if at_once else [whole])
    if not at_once:
        track((whole, 0.99), edits=[SetTarget("1", part)])
    for _ in range(12):
        assert all(target.box for target in track((whole, 0.99), (whole, 0.9)))
    track((whole, 0.99), (whole, 0.9), edits=[SetTarget("0", whole._replace(x=335))])
    assert [target.box is None for target in track((whole, 0.99), (whole, 0.9))] == [False, True]
