"""What the shipped model does, through a server."""

import json

import cv2
import numpy as np
import pytest

from clips import DEV_DATA, mean_iou, without
from gatrack import Box, Frame, MoveTarget, Point, State
from harness import gatrack_command

FLOORS = {
    "otb/Car4": 0.82,
    "otb/Toy": 0.68,
    "otb/David": 0.69,
    "otb/Diving": 0.5,
    "uav123/boat5": 0.8,
}


def test_a_target_that_goes_is_lost_and_is_found_elsewhere(served, clip):
    with served.client.start_session(clip.frames[0], clip.ball[0]) as session:
        gone = list(session.track(without(clip.frames[i], clip.ball[i]) for i in range(1, 6)))
        back = list(session.track([np.roll(clip.frames[6], 330, axis=1)] * 30))
    assert [(result.state, result.box) for result in gone] == [(State.LOST, None)] * 5
    assert back[-1].box.iou(clip.ball[6]._replace(x=clip.ball[6].x + 330)) > 0.7


def test_a_look_alike_of_another_colour_is_not_taken_for_a_lost_target(served, clip):
    x, y, width, height = clip.fish[2]
    impostor = clip.frames[2].copy()
    impostor[y : y + height, x : x + width] = np.roll(impostor[y : y + height, x : x + width], 1, 2)
    with served.client.start_session(clip.frames[0], clip.fish[0]) as session:
        session.update(without(clip.frames[1], clip.fish[1]))
        assert [result.box for result in session.track([impostor] * 15)] == [None] * 15
        assert list(session.track([clip.frames[2]] * 5))[-1].box.iou(clip.fish[2]) > 0.7


@pytest.mark.parametrize("gain", [0.5, 1.25])
def test_a_target_is_found_again_after_the_exposure_has_changed(served, clip, gain):
    with served.client.start_session(clip.frames[0], clip.ball[0]) as session:
        assert session.update(np.zeros_like(clip.frames[1])).box is None
        *_, last = session.track([cv2.convertScaleAbs(clip.frames[2], alpha=gain)] * 5)
    assert last.box.iou(clip.ball[2]) > 0.7


def test_a_target_that_jumps_out_of_its_window_is_found_in_the_same_frame(served, clip):
    jump = round(2.7 * clip.ball[1].width)
    with served.client.start_session(clip.frames[0], clip.ball[0]) as session:
        box = session.update(np.roll(clip.frames[1], jump, axis=1)).box
    assert box.iou(clip.ball[1]._replace(x=clip.ball[1].x + jump)) > 0.7


def test_a_hint_leads_straight_to_a_lost_target(served, clip):
    expected = clip.ball[2]._replace(x=clip.ball[2].x + 330)
    with served.client.start_session(clip.frames[0], clip.ball[0]) as session:
        assert session.update(without(clip.frames[1], clip.ball[1])).box is None
        hinted = Frame(
            np.roll(clip.frames[2], 330, axis=1), edits=[MoveTarget("0", expected.center)]
        )
        assert session.update(hinted).box.iou(expected) > 0.7


def test_a_target_partly_outside_the_frame(served, clip):
    left = clip.ball[0].x + 20
    truth = [box._replace(x=box.x - left).intersection(Box(0, 0, 999, 999)) for box in clip.ball]
    frames = [frame[:, left:] for frame in clip.frames[:12]]
    with served.client.start_session(frames[0], clip.ball[0]._replace(x=-20)) as session:
        assert session.first_result.box == truth[0]
        assert mean_iou([result.box for result in session.track(frames[1:])], truth[1:12]) > 0.6


def test_a_target_marked_half_outside_gets_its_whole_box_once_it_is_in(served, clip):
    x, y, width, height = clip.ball[0]
    lefts = [max(x + width // 2 - 4 * n, 0) for n in range(45)]
    frames = [clip.frames[0][:, left : left + 150] for left in lefts]
    with served.client.start_session(frames[0], (x - lefts[0], y, width, height)) as session:
        *_, last = session.track(frames[1:])
    assert last.box.iou(clip.ball[0]) > 0.75


@pytest.mark.parametrize("size", [(200, 10), (400, 8), (8, 240)])
def test_a_long_thin_target(served, clip, size):
    truth = [Box(20 + 2 * n, 40 + n // 2, *size) for n in range(25)]
    frames = [clip.frames[0].copy() for _ in truth]
    for frame, (x, y, width, height) in zip(frames, truth, strict=True):
        frame[y : y + height, x : x + width] = 20, 200, 230
    with served.client.start_session(frames[0], truth[0]) as session:
        assert mean_iou([result.box for result in session.track(frames[1:])], truth[1:]) > 0.6


@pytest.mark.parametrize("zoom", [1 / 3, 3])
def test_a_target_that_returns_nearer_or_further_away_is_found(served, clip, zoom):
    def magnified(times):
        matrix = cv2.getRotationMatrix2D(clip.fish[0].center, 0, times)
        matrix[:, 2] += np.subtract((320, 180), clip.fish[0].center)
        box = Box.from_center(Point(320, 180), *np.multiply(clip.fish[0][2:], times))
        return cv2.warpAffine(
            clip.frames[0], matrix, (640, 360), borderMode=cv2.BORDER_REPLICATE
        ), box

    (first, mark), (later, box) = magnified(1), magnified(zoom)
    with served.client.start_session(first, mark) as session:
        *_, last = session.track([0 * first] * 5 + [later] * 20)
    assert last.box.iou(box) > 0.6


@pytest.mark.parametrize("grey_first", [False, True])
def test_a_target_is_found_after_a_switch_between_colour_and_grey(served, clip, grey_first):
    greys = [cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in clip.frames[:12]]
    before, after = (greys, clip.frames) if grey_first else (clip.frames, greys)
    with served.client.start_session(before[0], clip.ball[0]) as session:
        *_, last = session.track([*before[1:4], 0 * before[0], *after[5:12]])
    assert last.box.iou(clip.ball[11]) > 0.7


def test_a_target_of_four_pixels(served, clip):
    frames = [clip.frames[0].copy() for _ in range(12)]
    for index, frame in enumerate(frames):
        frame[40 + index : 44 + index, 300 + 2 * index : 304 + 2 * index] = (0, 0, 255)
    with served.client.start_session(frames[0], (300, 40, 4, 4)) as session:
        *_, last = session.track(frames[1:])
    assert last.box.center == pytest.approx((324, 53), abs=1.5)


def test_a_target_that_fills_the_frame(served, clip):
    whole = Box(0, 0, 640, 360)
    with served.client.start_session(clip.frames[0], whole) as session:
        assert min(result.box.iou(whole) for result in session.track(clip.frames[1:12])) > 0.75


@pytest.mark.skipif(not DEV_DATA.is_dir(), reason="set DEV_DATA to the folder of otb/ and uav123/")
@pytest.mark.parametrize(("sequence", "floor"), FLOORS.items())
def test_the_accuracy_floor_on_real_footage(process, sequence, floor):
    done = gatrack_command("eval", DEV_DATA / sequence, "--server", process.address, "--json")
    assert json.loads(done.stdout)["success_auc"] >= floor
