"""The algorithm, with scripted answers in place of a network."""

import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatrack import Box, InvalidBoxError, MoveTarget, Point, RemoveTarget, SetTarget
from gatrack.geometry import FrameSize
from gatrack_model.tracking import published
from tracking import ACCURATE, CGACD, FAST, SIAMGAT, SIZE, scripted

places, sizes = st.floats(-100, 400), st.floats(1, 300)
rows = st.tuples(places, places, sizes, sizes, st.floats(0, 1))
odd_rows = st.tuples(
    *[st.floats(width=32, allow_nan=False, allow_infinity=False)] * 4, st.floats(0, 1)
)
can_lose = st.sampled_from([FAST, ACCURATE])
BLACK = np.zeros((360, 640, 3), np.uint8)
NOTHING = (60, 60, 50, 50, 0)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@given(st.builds(Box, *[st.floats()] * 4) | st.builds(Box, places, places, sizes, sizes), can_lose)
def test_any_box_is_refused_or_can_be_searched_for(box, model):
    try:
        driven = scripted(model, [box], itertools.repeat(NOTHING))
    except InvalidBoxError:
        return
    step = next(driven.job(BLACK))
    assert np.isfinite(step.priors).all()
    assert np.shape(step.crops) == (1, model.crop_size, model.crop_size, 3)


@given(st.lists(rows | odd_rows, min_size=1, max_size=30), can_lose)
def test_whatever_the_network_says_a_box_is_in_the_frame_and_costs_few_crops(answers, model):
    driven = scripted(model, [(600, 10, 40, 30)], itertools.cycle(answers))
    for _ in range(12):
        update = driven.track()
        [target] = update.results.values()
        assert 0 <= target.score <= 1
        assert (target.box is None) == (target.state == "lost") == (not update.staged)
        assert target.box is None or target.box.intersection(SIZE.box) == pytest.approx(target.box)
        assert 1 <= len(driven.windows) <= {FAST: 4, ACCURATE: 2}[model]


@given(st.lists(odd_rows, min_size=1, max_size=8), st.sampled_from([SIAMGAT, CGACD]))
def test_whatever_a_published_network_says_its_target_keeps_a_box_on_the_frame(answers, model):
    frame, size = BLACK[:40, :60], FrameSize(60, 40)
    driven = scripted(model, [(5, 5, 20, 20)], iter(answers), size)
    for _ in answers:
        assert driven.track(frame).results["0"].box.intersection(size.box)
        assert [np.shape(step.crops)[:2] for step in driven.requests] == [(1, model.crop_size)]


@given(
    st.lists(st.lists(rows, min_size=1, max_size=6), min_size=2, max_size=5),
    st.sampled_from([FAST, ACCURATE, SIAMGAT]),
)
def test_targets_of_one_frame_are_tracked_as_each_would_be_alone(answers, model):
    boxes = [(40 + 110 * n, 60 * n, 30 + 9 * n, 50) for n in range(len(answers))]
    scripts = list(map(itertools.cycle, answers))
    if model.reports_loss:  # Whatever they find, they may be on one object.
        model = replace(model, thresholds=replace(model.thresholds, merge_overlap=2))
    together = scripted(model, boxes, lambda step: [next(scripts[slot]) for slot in step.slots])
    alone = [scripted(model, [b], itertools.cycle(a)) for b, a in zip(boxes, answers, strict=True)]
    for _ in range(8):
        expected = [replace(one.track().results["0"], id=str(n)) for n, one in enumerate(alone)]
        assert list(together.track().results.values()) == expected


@given(st.floats(0, 610), st.floats(0, 330), st.floats(20, 30), can_lose)
def test_a_lost_target_is_searched_for_over_the_whole_frame(x, y, size, model):
    driven = scripted(model, [(x, y, size, size)], itertools.repeat(NOTHING))
    seen = np.zeros((360, 640), bool)
    for _ in range(170):
        driven.track()
        for (left, top), side in ((window.corner, window.side) for window in driven.windows):
            seen[
                max(0, round(top)) : round(top + side), max(0, round(left)) : round(left + side)
            ] = 1
    assert seen.all()


@pytest.mark.parametrize("close_score", [0.99, 0.4])
def test_what_a_wide_window_shows_counts_only_once_a_close_one_agrees(close_score):
    answers = NOTHING, (30, 30, 20, 20, 0.99), (64, 64, 52, 52, close_score)
    driven = scripted(FAST, [(300, 150, 20, 20)], iter(answers))
    [target] = driven.track().results.values()
    usual, wide, close = driven.windows
    assert wide.side > 2 * usual.side == pytest.approx(2 * close.side, rel=0.2)
    assert close.center == pytest.approx(wide.to_frame(Box(20, 20, 20, 20)).center)
    assert target.box.center == pytest.approx(close.center) if close_score > 0.5 else not target.box


def frames_kept(scores, box=(300, 150, 40, 40)):
    """For how many of these scores a target that stands still keeps its box."""
    kept = 0

    def still(step):
        return [(*step.priors[0, :4], scores[kept])]

    driven = scripted(FAST, [box], still)
    while kept < len(scores) and driven.track().results["0"].box:
        kept += 1
    return kept


def test_a_brief_fall_in_the_score_is_borne_and_a_lasting_one_loses_the_target():
    assert frames_kept(([0.3] * 3 + [1] * 8) * 5) == 55
    assert frames_kept([0.85] * 60) == 60
    assert [frames_kept([1] * 9 + [score] * 30) - 9 for score in (0.2, 0.45, 0.65)] == [3, 5, 13]


def test_a_target_that_is_half_outside_the_frame_is_given_up_sooner():
    assert frames_kept([0.45] * 9, (620, 150, 40, 40)) == 1
    assert frames_kept([0.85] * 60, (620, 150, 40, 40)) == 60


def test_a_target_that_is_found_again_starts_without_doubt():
    score = [0.45]
    driven = scripted(FAST, [(300, 150, 40, 40)], lambda step: [(*step.priors[0, :4], *score)])
    seen = []
    for score[0] in [0.45] * 7 + [0.76] + [0.45] * 6:
        seen.append(driven.track().results["0"].box is not None)
    assert seen == [True] * 5 + [False] * 2 + [True] * 6 + [False]


@pytest.mark.parametrize(("left", "crops"), [(300, 2), (600, 1)])
def test_a_mask_that_its_window_cuts_off_is_cropped_again_unless_the_frame_ends(left, crops):
    driven = scripted(ACCURATE, [(left, 150, 40, 40)], itertools.repeat((240, 160, 160, 80, 0.9)))
    driven.track()
    assert len(driven.windows) == crops
    assert driven.windows[-1].side > driven.windows[0].side or crops == 1


@given(st.floats(200, 300), st.floats(20, 60), st.sampled_from([(319, 2), (318, 1)]))
def test_a_mask_one_pixel_from_its_window_s_edge_is_cut_off_at_any_zoom(left, size, case):
    right, crops = case
    answers = itertools.repeat((right - 50, 160, 100, 80, 0.9))
    (driven := scripted(ACCURATE, [(left, 150, size, size)], answers)).track()
    assert len(driven.windows) == crops


def test_edits_apply_in_order_and_nothing_changes_before_a_commit():
    driven = scripted(FAST, [(9, 9, 20, 20)] * 3, itertools.repeat((64, 64, 56, 56, 0.9)))
    before = repr(driven.tracker.tracks)
    edits = [RemoveTarget("0"), MoveTarget("2", Point(900, 100)), SetTarget("0", Box(1, 2, 30, 40))]
    job = driven.job(edits=edits)
    job.send(driven.answer(next(job)))
    assert (driven.tracker.ids, repr(driven.tracker.tracks)) == (("0", "1", "2"), before)

    update = driven.track(edits=edits)
    assert (driven.tracker.ids, update.staged, [*update.marked]) == (
        ("1", "2", "0"),
        ["1", "2"],
        ["0"],
    )
    assert [window.center for window in driven.windows] == [(16, 22), (19, 19), (640, 100)]
    assert update.results["0"].box == (1, 2, 30, 40)


def test_a_huge_window_is_cut_without_a_copy(clip, monkeypatch):
    def template(frame):
        size = FrameSize(*frame.shape[1::-1])
        return scripted(SIAMGAT, [size.box], None, size, frame).requests[0].crops[0]

    frame = clip.frames[0].repeat(2, 0).repeat(2, 1)
    copied = template(frame)
    monkeypatch.setattr(published, "_MAX_COPIED_SIDE", 0)
    assert np.abs(template(frame).astype(int) - copied).max() <= 4
    monkeypatch.undo()
    strip = np.zeros((8, 30_000, 3), np.uint8)
    tracemalloc.start()
    template(strip)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2_000_000
