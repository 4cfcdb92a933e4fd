"""`max_side`, with every client."""

import numpy as np
import PIL.Image
import pytest

import gatrack
from clips import mean_iou
from gatrack import Frame, MoveTarget, SetTarget


@pytest.mark.parametrize("connect", ["sync", "async", "local"], indirect=True)
def test_frames_travel_small_and_boxes_come_back_in_the_original_pixels(connect, clip):
    client = connect(max_side=301)
    with client.start_session(clip.frames[0], clip.ball[0]) as session:
        frames = clip.jpegs[1], PIL.Image.fromarray(clip.frames[2][..., ::-1]), clip.frames[3]
        boxes = [result.box for result in session.track(frames)]
        with pytest.raises(gatrack.InvalidFrameError, match="641x360"):
            session.update(np.zeros((360, 641, 3), np.uint8))
        with pytest.raises(gatrack.InvalidFrameError, match="not a whole"):
            session.update(b"")
        edits = [MoveTarget("0", clip.ball[30].center), SetTarget("fish", clip.fish[30])]
        targets = session.update(Frame(clip.jpegs[30], edits=edits)).targets
    assert session.first_result.box == pytest.approx(clip.ball[0])
    assert mean_iou([*boxes, targets["0"].box], [*clip.ball[1:4], clip.ball[30]]) > 0.75
    assert targets["fish"].box == pytest.approx(clip.fish[30])


@pytest.mark.parametrize("max_side", [None, 320])
@pytest.mark.parametrize("connect", ["sync", "async", "local"], indirect=True)
def test_velocity_and_the_expected_box_are_in_the_original_pixels(connect, clip, max_side):
    frames = [np.roll(clip.frames[0], (2 * n, 6 * n), (0, 1)) for n in range(16)]
    x, y, width, height = clip.ball[0]
    with connect(max_side=max_side).start_session(frames[0], clip.ball[0]) as session:
        *_, last = session.track(frames[1:])
        *_, hidden = session.track([np.zeros_like(frames[0])] * 5)
    assert (session.first_result.velocity, last.expected_box, hidden.box) == ((0, 0), None, None)
    assert hidden.velocity == last.velocity == pytest.approx((6, 2), abs=0.7)
    assert hidden.expected_box.iou(gatrack.Box(x + 120, y + 40, width, height)) > 0.7


def test_the_server_gets_the_small_frames(connect, clip):
    session = (client := connect(max_side=301)).start_session(clip.frames[0])
    info = client.get_session(session.id)
    assert (info.width, info.height) == (301, 169)


def test_masks_go_and_come_at_the_original_size(serve, small_sam, clip):
    mask = np.zeros((360, 640), bool)
    mask[100:180, 200:320] = True
    with gatrack.Client(serve(model=str(small_sam)).server.address, max_side=320) as client:
        session = client.start_session(clip.frames[0], mask, masks=True)
        assert np.array_equal(session.first_result.mask, mask)
        assert session.first_result.box == (200, 100, 120, 80)
