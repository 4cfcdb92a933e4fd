import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatrack import Box, Point
from gatrack.geometry import FrameSize, visible_part
from gatrack_model.tracking.crops import PADDING_BGR, Window

places, sizes = st.floats(-500, 1500), st.floats(1, 800)
boxes = st.builds(Box, places, places, sizes, sizes)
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


@given(boxes, st.builds(Point, places, places), sizes, st.floats(0.05, 20))
def test_crop_coordinates_round_trip(box, center, side, aspect):
    window = Window(center, side, 224, aspect=aspect)
    assert window.to_frame(window.to_crop(box)) == pytest.approx(box, abs=1e-6)


@given(st.floats(40, 3000), st.floats(-0.25, 0.25), st.floats(-0.25, 0.25), st.sampled_from([1, 4]))
def test_pixels_land_where_the_coordinates_say(side, dx, dy, aspect):
    size = round(side / 6 / aspect)
    box, frame = Box(301, 200, size, size), np.zeros((720, 1280, 3), np.uint8)
    frame[..., 1] = PADDING_BGR[1]
    frame[200 : 200 + size, 301 : 301 + size, 1] = 255
    window = Window(
        Point(box.center.x + dx * side, box.center.y + dy * side / aspect), side, 224, aspect=aspect
    )
    mass = window.cut(frame)[..., 1].astype(float) - PADDING_BGR[1]
    centroid = [np.average(np.arange(224) + 0.5, weights=mass.sum(axis)) for axis in (0, 1)]
    assert centroid == pytest.approx(window.to_crop(box).center, abs=0.2)


@pytest.mark.parametrize("aspect", [1, 20])
def test_a_large_window_does_not_alias(aspect):
    stripes = np.tile(np.array([0, 255], np.uint8), (1800, 900))[..., None].repeat(3, 2)
    assert Window(Point(900, 900), 1700, 224, aspect=aspect).cut(stripes).std() < 2
