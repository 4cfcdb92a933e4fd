"""The five invariants with SiamGAT and CGACD, on random weights."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import test_invariants as invariants
from hypothesis import given
from hypothesis import strategies as st
from test_invariants import gate  # noqa: F401

import gatrack
from gatrack import Box, Point
from gatrack_model.networks.published.cgacd import Cgacd
from gatrack_model.networks.published.siamgat import SiamGat
from gatrack_model.tracking import steering
from gatrack_model.tracking.motion import FrameSize, Motion
from harness import eventually

MARKS = [Box(70, 80, 60, 58), Box(300, 200, 150, 20), Box(600, 5, 9, 70)]


@pytest.fixture(params=["siamgat", "cgacd"])
def serve(request, serve, checkpoint):
    model = str(checkpoint[request.param])
    return lambda **settings: serve(model=model, preset="got10k", **settings)


def test_templates_of_any_size_share_a_batch_and_nothing_else(served, clip):
    def second_box(mark):
        with served.client.start_session(clip.jpegs[0], mark) as session:
            return session.update(clip.jpegs[1]).box

    info = served.client.info()
    assert (info.reports_loss, info.masks, info.point_starts) == (False, False, False)
    alone = list(map(second_box, MARKS))
    with served.client.start_session(clip.jpegs[0], MARKS) as session:
        together = [target.box for target in session.update(clip.jpegs[1]).targets.values()]
    assert (served.metric("batch_size_count"), served.metric("batch_size_sum")) == (4, 6)
    with ThreadPoolExecutor(3) as threads:
        np.testing.assert_allclose(
            [together, list(threads.map(second_box, MARKS))], [alone] * 2, 0, 0.01
        )
    eventually(lambda: served.metric("free_slots") == 1024)
    assert served.metric("frame_memory_bytes") == 0


def test_bad_frames_and_edits_change_nothing(served, clip):
    invariants.test_2_a_bad_frame_is_answered_in_its_place_and_changes_nothing(served, clip)
    invariants.test_3_one_bad_edit_undoes_the_good_ones(served, clip)


def test_a_frame_commits_for_all_targets_or_none(gate, serve, clip):  # noqa: F811
    invariants.test_3_a_frame_cut_off_between_batches_commits_for_no_target(
        gate, serve, clip, "superseded"
    )


def test_coordinates_are_those_of_the_upright_frame(served, clip):
    def boxes(first, second):
        with served.client.start_session(first, MARKS[0]) as session:
            hint = gatrack.Frame(second, edits=[gatrack.MoveTarget("0", Point(9, 9))])
            return session.first_result.box, session.update(hint).box

    upright = boxes(*clip.frames[:2])
    assert upright[0] == MARKS[0]
    assert boxes(*(invariants.stored_sideways(f, "PNG") for f in clip.frames[:2])) == upright


def test_a_huge_window_is_cut_without_a_copy(clip, monkeypatch):
    frame = clip.frames[0].repeat(2, 0).repeat(2, 1)
    window = SiamGat.steering.first_window(Box(0, 0, 1280, 720), FrameSize(1280, 720))
    copied = window.cut(frame)
    monkeypatch.setattr(steering, "_MAX_COPIED_SIDE", 0)
    assert np.abs(window.cut(frame).astype(int) - copied).max() <= 4
    monkeypatch.undo()
    strip = np.zeros((8, 30_000, 3), np.uint8)
    window = SiamGat.steering.first_window(Box(0, 0, 30_000, 8), FrameSize(30_000, 8))
    tracemalloc.start()
    window.cut(strip)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2_000_000


@given(
    st.lists(st.builds(Box, *[st.floats(width=32)] * 4), max_size=8),
    st.sampled_from([SiamGat.steering, Cgacd.steering]),
)
def test_whatever_the_network_says_the_target_keeps_a_box_on_the_frame(detections, rules):
    frame, size = np.zeros((40, 60, 3), np.uint8), FrameSize(60, 40)
    motion = Motion(Box(5, 5, 20, 20))
    for found in detections:
        pursuit = rules.pursuit(motion, size)
        assert next(pursuit).window.cut(frame).shape == (rules.crop_size, rules.crop_size, 3)
        with pytest.raises(StopIteration) as end:
            pursuit.send((found, 0.5))
        motion = end.value.value
        assert not motion.lost
        assert rules.reported(motion, size).intersection(size.box)
