import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatrack import Box, InvalidBoxError, Point
from gatrack.geometry import visible_part
from gatrack_model.networks.accurate.model import RULES as ACCURATE
from gatrack_model.networks.fast.model import RULES as FAST
from gatrack_model.tracking.crops import PADDING_BGR, Window
from gatrack_model.tracking.motion import FrameSize, Motion

places, sizes = st.floats(-500, 1500), st.floats(1, 800)
boxes = st.builds(Box, places, places, sizes, sizes)
any_rules = st.sampled_from([FAST, ACCURATE])
FRAME = FrameSize(640, 360)


def test_known_values():
    assert Box.from_xyxy(10, 20, 40, 60) == (10, 20, 30, 40)
    assert Box(0, 0, 10, 10).iou(Box(5, 0, 10, 10)) == pytest.approx(1 / 3)
    assert Box(0, 0, 10, 10).iou(Box(10, 0, 10, 10)) == 0
    assert visible_part(Box(-10, 350, 30, 30), *FRAME) == (0, 350, 20, 10)


@given(boxes, boxes)
def test_iou_is_symmetric_and_bounded(a, b):
    assert 0 <= a.iou(b) == b.iou(a) <= 1
    assert a.iou(a) == pytest.approx(1)


@given(boxes, st.builds(Point, places, places), sizes)
def test_crop_coordinates_round_trip(box, center, side):
    window = Window(center, side, 224)
    assert window.to_frame(window.to_crop(box)) == pytest.approx(box, abs=1e-6)


@given(st.floats(40, 3000), st.floats(-0.25, 0.25), st.floats(-0.25, 0.25))
def test_pixels_land_where_the_coordinates_say(side, dx, dy):
    size = round(side / 6)
    box, frame = Box(301, 200, size, size), np.zeros((720, 1280, 3), np.uint8)
    frame[..., 1] = PADDING_BGR[1]
    frame[200 : 200 + size, 301 : 301 + size, 1] = 255
    window = Window(Point(box.center.x + dx * side, box.center.y + dy * side), side, 224)
    mass = window.cut(frame)[..., 1].astype(float) - PADDING_BGR[1]
    centroid = [np.average(np.arange(224) + 0.5, weights=mass.sum(axis)) for axis in (0, 1)]
    assert centroid == pytest.approx(window.to_crop(box).center, abs=0.2)


def test_a_large_window_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8), (1800, 900))[..., None].repeat(3, 2)
    assert Window(Point(900, 900), 1700, 224).cut(stripes).std() < 2


@given(st.builds(Box, *[st.floats()] * 4) | boxes, any_rules)
def test_any_box_is_refused_or_can_be_searched_for(box, rules):
    try:
        motion = Motion(visible_part(box, *FRAME))
    except InvalidBoxError:
        return
    search = motion.search(FRAME, rules)
    assert all(map(math.isfinite, search.prior))
    assert search.window.cut(np.zeros((360, 640, 3), np.uint8)).shape == (rules.crop_size,) * 2 + (
        3,
    )


@given(st.lists(st.tuples(boxes, st.floats(0, 1) | st.just(math.nan)), max_size=30), any_rules)
def test_whatever_the_network_says_a_reported_box_is_inside_the_frame(detections, rules):
    motion = Motion(Box(600, 10, 40, 30))
    for found, score in detections:
        motion = motion.after(motion.search(FRAME, rules), found, score, FRAME, rules)
        assert 0 <= motion.score <= 1
        box = motion.visible_box(FRAME)
        assert (box is None) == motion.lost
        assert box is None or box.intersection(Box(0, 0, *FRAME)) == pytest.approx(box)


@given(st.floats(0, 610), st.floats(0, 330), st.floats(20, 30), any_rules)
def test_a_lost_target_is_searched_for_over_the_whole_frame(x, y, size, rules):
    motion, seen = Motion(Box(x, y, size, size)), np.zeros((360, 640), bool)
    for _ in range(170):
        search = motion.search(FRAME, rules)
        (left, top), side = search.window.corner, search.window.side
        seen[max(0, round(top)) : round(top + side), max(0, round(left)) : round(left + side)] = 1
        motion = motion.after(search, Box(90, 90, 50, 50), 0.0, FRAME, rules)
    assert seen.all()


@given(st.lists(st.tuples(boxes, st.floats(0, 1)), min_size=40, max_size=40), any_rules)
def test_a_frame_costs_a_target_a_fixed_number_of_looks_at_most(detections, rules):
    motion, answers = Motion(Box(600, 10, 40, 30)), iter(detections)
    for _ in range(10):
        pursuit = motion.pursuit(FRAME, rules)
        next(pursuit)
        with pytest.raises(StopIteration) as end:
            for _ in range({FAST: 4, ACCURATE: 2}[rules]):
                pursuit.send(next(answers))
        motion = end.value.value


def test_what_a_wide_look_finds_counts_only_once_a_close_one_agrees():
    motion, trace = Motion(Box(300, 150, 20, 20), lost=True, misses=1), Box(20, 20, 20, 20)
    for close_score in 0.9, 0.4:
        pursuit = motion.pursuit(FRAME, replace(FAST, searches_per_frame=1))
        wide, close = next(pursuit).window, pursuit.send((trace, 0.99)).window
        assert wide.side > 2 * close.side
        assert close.center == pytest.approx(wide.to_frame(trace).center)
        with pytest.raises(StopIteration) as end:
            pursuit.send((Box(70, 70, 52, 52), close_score))
        assert end.value.value.lost == (close_score < 0.5)
