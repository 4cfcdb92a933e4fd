"""Detections through each client, with the shipped model."""

import numpy as np
import pytest

import gatrack
from clips import without
from gatrack import Detection, Frame
from harness import eventually
from tools import Valkey

every_client = pytest.mark.parametrize("connect", ["sync", "async", "local"], indirect=True)


def seen(clip, n):
    return [Detection(clip.ball[n], 0.9, "ball"), Detection(clip.fish[n], 0.8, "fish")]


@every_client
@pytest.mark.parametrize("max_side", [None, 480])
def test_a_rare_detector_gives_stable_ids_and_boxes_between(connect, clip, max_side):
    frames = [
        Frame(jpeg, detections=None if n % 10 else seen(clip, n))
        for n, jpeg in enumerate(clip.jpegs)
    ]
    with connect(max_side=max_side).start_session(frames[0]) as session:
        results = [session.first_result, *session.track(frames[1:])]
    assert [result.started for result in results] == [("1", "2")] + [()] * 39
    for result, *truths in zip(results, clip.ball, clip.fish, strict=True):
        for target, label, truth in zip(
            result.targets.values(), ("ball", "fish"), truths, strict=True
        ):
            assert (target.label, target.box.iou(truth) > 0.6) == (label, True)


@every_client
def test_a_target_that_goes_is_lost_and_then_ends(connect, clip):
    first = Frame(clip.jpegs[0], detections=seen(clip, 0)[:1])
    gone = Frame(without(clip.frames[1], clip.ball[1]), detections=[])
    with connect().start_session(first, forget_after_frames=3, min_start_score=0.9) as session:
        results = list(session.track([gone] * 4))
        assert [result.state for result in results[:3]] == ["lost"] * 3
        assert (results[3].targets, results[3].ended) == ({}, ("1",))
        assert session.update(Frame(clip.jpegs[0], detections=seen(clip, 0))).started == ("2",)


@every_client
@pytest.mark.parametrize("max_side", [None, 320])
def test_a_box_is_cut_at_the_frame_s_edge_and_also_given_whole(connect, clip, max_side):
    first = Frame(
        clip.jpegs[0], detections=[Detection((620, 9, 40, 50)), Detection((9, 9, 40, 50))]
    )
    cut, inside = connect(max_side=max_side).start_session(first).first_result.targets.values()
    assert (cut.box, cut.whole_box, inside.whole_box) == ((620, 9, 20, 50), (620, 9, 40, 50), None)


@every_client
def test_a_bad_detection_fails_only_its_frame(connect, clip):
    with connect().start_session(Frame(clip.jpegs[0], detections=seen(clip, 0))) as session:
        for bad in (
            Detection((0, 0, np.inf, 4)),
            Detection((1, 2, 3)),
            Detection(clip.ball[0], None),
            7,
        ):
            with pytest.raises(gatrack.InvalidInputError, match="detection 1"):
                session.update(Frame(clip.jpegs[1], detections=[Detection((9, 9, 30, 30)), bad]))
        assert list(session.update(clip.jpegs[1]).targets) == ["1", "2"]
    with pytest.raises(gatrack.InvalidInputError, match="forget_after_frames"):
        connect().start_session(clip.jpegs[0], forget_after_frames=-1)


@every_client
def test_a_full_server_leaves_detections_unstarted(connect, clip):
    grid = [Detection((60 * x, 60 * y, 40, 40)) for x in range(5) for y in range(4)]
    client = connect()
    client.start_session(clip.jpegs[0], [clip.ball[0], clip.fish[0]])
    result = client.start_session(clip.jpegs[0]).update(Frame(clip.jpegs[0], detections=grid))
    assert (len(result.started), result.unstarted) == (14, 6)


@pytest.mark.parametrize("local", [False, True])
def test_room_that_another_session_takes_meanwhile_fails_no_frame(serve, gate, clip, local):
    settings = {"max_targets": 4, "threads": 2}
    row = [Detection((60 * x, 0, 40, 40), 0.9 - x / 100) for x in range(3)]
    with gatrack.LocalClient(**settings) if local else serve(**settings).client as client:
        session = client.start_session(clip.jpegs[0], clip.ball[0])
        gate.close_after(0)
        results = session.track([Frame(clip.jpegs[1], detections=row), clip.jpegs[2]])
        assert gate.reached.wait(60)
        client.start_session(clip.jpegs[0], [clip.ball[0], clip.fish[0]])
        gate.opened.set()
        first, second = results
    assert (first.started, first.unstarted, first.targets["1"].box) == (("1",), 2, row[0].box)
    assert list(second.targets) == ["0", "1"]


@every_client
def test_a_live_session_drops_no_frame_with_detections(connect, clip):
    frames, given = (
        [Frame(clip.jpegs[n], n, None, (), [] if n == 2 else None) for n in range(6)],
        [],
    )
    with connect().start_session(frames[0], live=True) as session:
        results = session.track(given.append(frame) or frame for frame in frames[1:])
        eventually(lambda: len(given) == 5)
        assert 2 in [result.frame_id for result in results]


def test_labels_and_ids_outlive_a_stream(serve, clip):
    with Valkey() as store:
        one, other = (serve(store=store.url) for _ in range(2))
        first = Frame(clip.jpegs[0], detections=seen(clip, 0))
        session = one.client.start_session(first, forget_after_frames=1)
        session.update(Frame(clip.jpegs[1], edits=[gatrack.RemoveTarget("2")]))
        session.detach()
        with other.client.attach(session.id) as session:
            result = session.update(Frame(clip.jpegs[2], detections=seen(clip, 2)))
            assert {n: t.label for n, t in result.targets.items()} == {"1": "ball", "3": "fish"}
            results = session.track([Frame(clip.frames[0] * 0, detections=[])] * 2)
            assert [result.ended for result in results] == [(), ("1", "3")]


def test_masks_follow_detections(small_sam, clip):
    with gatrack.LocalClient(small_sam) as client:
        frames = [Frame(clip.jpegs[n], detections=seen(clip, n)[:1]) for n in range(2)]
        with client.start_session(frames[0], masks=True) as session:
            assert session.update(frames[1]).mask.any()
