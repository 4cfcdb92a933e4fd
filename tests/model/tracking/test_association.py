"""Targets that detections start, with a network that sees only what the test tells it to."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatrack import (
    Box,
    Detection,
    InvalidInputError,
    MoveTarget,
    RemoveTarget,
    SetTarget,
    UnsupportedError,
)
from gatrack._frames import Lifetimes
from gatrack_model.tracking.values import Found, Start
from tracking import ACCURATE, FAST, SIAMGAT, SIZE, Driven

A, B = Box(100, 100, 40, 80), Box(300, 100, 40, 80)


def session(score=0.0, model=FAST, **options):
    """Every search finds the expected box, with the score of `driven.score(slot)`."""

    def answer(request):
        if isinstance(request, Start):
            count = len(request.crops)
            return Found(np.ones((count, 5)), [], [{"template": 0, "experience": 0}] * count)
        assert len(set(request.slots)) == len(request.slots)
        scores = np.array([driven.score(slot) for slot in request.slots])
        return Found(np.column_stack([request.priors[:, :4], scores]), [], [])

    driven = Driven(model, answer, **options)
    driven.score = lambda slot: score
    return driven


def shown(update):
    return {name: target.box for name, target in update.results.items() if target.box}


def moved(box, by):
    return box._replace(x=box.x + by)


def test_a_target_is_started_hidden_found_again_and_ended():
    driven = session(lifetimes=Lifetimes(forget_after_frames=20))
    assert driven.detect(Detection(A, 0.9, "cat")).started == ("1",)
    for step in range(1, 15):
        driven.detect(Detection(moved(A, 3 * step), 0.9, "cat"))
    assert [driven.detect().results["1"].state for _ in range(15)] == ["lost"] * 15
    assert not driven.requests
    update = driven.detect(Detection(moved(A, 90), 0.8, "cat"))
    assert (shown(update), update.results["1"].label) == ({"1": moved(A, 90)}, "cat")
    assert [driven.detect().ended for _ in range(22)] == [()] * 20 + [("1",), ()]
    assert driven.detect(Detection(moved(A, 90), 0.9, "cat")).started == ("2",)


def test_two_that_cross_keep_their_ids():
    driven = session()
    for step in range(50):
        boxes = moved(A, 4 * step), moved(B, -4 * step)
        update = driven.detect(*map(Detection, boxes))
    assert shown(update) == {"1": pytest.approx(boxes[0], 0.1), "2": pytest.approx(boxes[1], 0.1)}


def test_appearance_finds_a_target_that_has_not_kept_its_course():
    driven = session()
    driven.detect(Detection(A), Detection(moved(A, 120)))
    for _ in range(40):
        driven.detect()
    driven.score = lambda slot: 0.99 * (slot == 1)
    assert shown(driven.detect(Detection(moved(A, 100)))) == {"1": moved(A, 100)}


def test_a_newcomer_is_not_taken_for_one_that_has_left_there():
    driven = session()
    for x in range(40, -24, -4):
        driven.detect(Detection(A._replace(x=x)))
    driven.detect()
    assert driven.detect(Detection(A._replace(x=-22))).started == ("2",)


def test_the_last_sliver_of_a_leaving_target_has_a_box_in_the_frame():
    driven = session()
    for x in (*range(100, -37, -4), -37, -37.5, -37.8):
        assert driven.detect(Detection(A._replace(x=x), 0.7)).results["1"].box.width > 0


@pytest.mark.parametrize("frames_before", [1, 3])
@pytest.mark.parametrize(("likeness", "score", "name"), [(0.97, 1, "2"), (0.999, 0.7, "1")])
def test_only_appearance_carries_an_id_over_a_cut(frames_before, likeness, score, name):
    driven, rng = session(likeness), np.random.default_rng(0)
    dark, light = (rng.integers(low, low + 100, (360, 640, 3), np.uint8) for low in (0, 150))
    for _ in range(frames_before):
        driven.track(dark, (), [Detection(A, score)])
    assert shown(driven.track(light, (), [Detection(A, score)])) == {name: A}


def test_a_target_that_the_detector_has_missed_is_searched_for_where_it_is_moved():
    driven = session(0.99)
    driven.detect(Detection(A))
    assert not shown(driven.detect())
    assert shown(driven.track(None, [MoveTarget("1", B.center)])) == {"1": pytest.approx(B)}


def test_no_id_comes_again_after_a_caller_s_long_number():
    driven = session()
    [name] = driven.track(None, [SetTarget("9" * 15, B)], [Detection(A)]).started
    assert driven.track(None, [RemoveTarget(name)], [Detection(A)]).started == (str(int(name) + 1),)


def test_a_larger_object_is_not_taken_for_a_hidden_one():
    driven = session()
    for found in [Detection(A)], [Detection(A)], []:
        driven.detect(*found)
    assert driven.detect(Detection(Box(95, 80, 50, 125))).started == ("2",)


def test_a_weak_detection_continues_a_target_but_starts_none():
    driven = session()
    assert not driven.detect(Detection(A, 0.3)).results
    driven.detect(Detection(A, 0.9))
    assert shown(driven.detect(Detection(A, 0.3), Detection(B, 0.3))) == {"1": A}


def test_labels_never_mix():
    driven = session(0.99)
    driven.detect(Detection(A, label="cat"))
    update = driven.detect(Detection(A, label="dog"))
    assert [(t.label, t.state) for t in update.results.values()] == [
        ("cat", "lost"),
        ("dog", "tracking"),
    ]


def test_the_network_carries_a_target_only_until_the_detector_keeps_missing_it():
    driven = session(0.99)
    for _ in range(9):
        driven.detect(Detection(A))
    assert all(shown(driven.track()) for _ in range(100))
    assert [bool(shown(driven.detect())) for _ in range(7)] == [True] * 5 + [False] * 2


def test_a_clear_detection_renews_the_template_and_keeps_the_experience():
    driven = session(0.99)
    marked = [driven.detect(Detection(A)).marked for _ in range(11)]
    assert [list(each["1"]) for each in marked[1:] if each] == [["template"]] * 2


def test_a_caller_s_targets_take_detections_but_are_never_ended():
    driven = session(0.99, lifetimes=Lifetimes(forget_after_frames=1))
    edits = [SetTarget("2", A), SetTarget("7", moved(B, 200))]
    assert driven.track(None, edits, [Detection(A), Detection(B)]).started == ("8",)
    driven.track(None, [RemoveTarget("7"), RemoveTarget("8")])
    assert driven.detect(Detection(A, label="cat"), Detection(B)).started == ("9",)
    driven.score = lambda slot: 0
    assert [name for _ in range(50) for name in driven.detect().ended] == ["9"]
    assert driven.tracker.ids == ("2",)
    assert driven.requests


def test_past_the_limit_the_established_targets_stay():
    driven = session(max_targets=2)
    driven.detect(Detection(A, 0.7))
    others = [Detection(moved(B, 60 * n), 0.8 + n / 100) for n in range(4)]
    update = driven.detect(Detection(A, 0.7), *others)
    assert (shown(update), update.unstarted) == ({"1": A, "2": others[-1].box}, 3)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ([Detection((1, 1, np.nan, 5))], "detection 1: .* not finite"),
        ([Detection((1, 1, 0, 5))], "empty"),
        ([Detection((900, 1, 5, 5))], "outside"),
        ([Detection(A, 87)], "score is 87"),
        ([Detection(A, label="x" * 200)], "label"),
        ([Detection(A)] * 5000, "limit is 1,000"),
    ],
)
def test_a_bad_detection_is_named(bad, named):
    with pytest.raises(InvalidInputError, match=named):
        session().detect(Detection(B), *bad)


def test_a_model_that_never_loses_a_target_takes_no_detections():
    with pytest.raises(UnsupportedError, match="never loses"):
        session(model=SIAMGAT).detect()


boxes = st.builds(Box, st.floats(-20, 200), st.floats(-20, 80), *[st.floats(25, 1e4)] * 2)
detections = st.lists(st.builds(Detection, boxes, st.floats(0, 1), st.sampled_from("ab")))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    st.lists(st.tuples(st.none() | detections, st.sampled_from([0, 0.8, 1])), max_size=12),
    st.sampled_from([FAST, ACCURATE]),
)
def test_whatever_is_detected_the_ids_add_up_and_boxes_are_in_the_frame(frames, model):
    driven, ever = session(model=model, max_targets=6, lifetimes=Lifetimes(2)), []
    for found, score in frames:
        before, driven.score = set(driven.tracker.ids), lambda slot, score=score: score
        update = driven.track(None, (), found)
        ever += update.started
        assert update.results.keys() == (before | {*update.started}) - {*update.ended}
        assert len(update.results) <= 6
        assert len(set(ever)) == len(ever)
        for box in shown(update).values():
            assert box.intersection(SIZE.box) == pytest.approx(box)
