"""The five invariants with SiamGAT and CGACD, on random weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import test_invariants as invariants

import gatrack
from gatrack import Box, Point
from gatrack_model.catalog import find_model
from gatrack_model.tracking.values import COLUMNS, Prior
from harness import eventually
from tracking import opened, started

MARKS = [Box(70, 80, 60, 58), Box(300, 200, 150, 20), Box(600, 5, 9, 70)]


@pytest.fixture(params=["siamgat", pytest.param("cgacd", marks=pytest.mark.slow)])
def serve(request, serve, checkpoint):
    model = str(checkpoint[request.param])
    usual = {"model": model, "preset": "got10k", "max_batch": len(MARKS)}
    return lambda **settings: serve(**usual | settings)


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


def test_a_frame_commits_for_all_targets_or_none(gate, serve, clip):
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


def test_siamgat_is_told_its_crop_s_zoom(checkpoint, clip):
    backend = opened(find_model(str(checkpoint["siamgat"]), "got10k"))
    driven = started(backend, [Box(70, 80, 20, 20)], clip.frames[0])
    step = next(driven.job(clip.frames[1]))

    def size_with(field):
        priors = step.priors.copy()
        priors[:, COLUMNS[field]] *= 0.01
        return backend.step(step._replace(priors=priors)).boxes[0, 2:4].tolist()

    assert Prior(*step.priors[0]).zoom == pytest.approx(287 / driven.windows[-1].side, rel=0.01)
    assert size_with("spread") == size_with("adapting") != size_with("zoom")
