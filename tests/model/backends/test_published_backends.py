"""SiamGAT and CGACD on each device. This needs only the model's packages, and no server."""

import numpy as np
import pytest
from test_backends import CPU, CUDA, SIZE, needs_gpu, numbers

from gatrack import Box
from gatrack_model.catalog import find_model
from gatrack_model.tracking.marks import Mark
from gatrack_server.runner import Runner, StartJob, StepJob


@pytest.mark.parametrize("family", ["siamgat", "cgacd"])
@pytest.mark.parametrize(
    ("device", "fixed_shapes"),
    [
        (CPU, True),
        pytest.param(CUDA, False, marks=needs_gpu, id="cuda"),
        pytest.param(CUDA, True, marks=needs_gpu, id="cuda-graphs"),
    ],
)
def test_a_padded_batch_gives_the_boxes_of_single_steps(
    checkpoint, clip, family, device, fixed_shapes
):
    source, found = find_model(str(checkpoint[family]), "otb"), []
    for place, options, size in (CPU, {}, 1), (device, {"fixed_shapes": fixed_shapes}, 3):
        runner, jobs = Runner(source.load(place, 1, None), 3, size + 1, **options), []
        rules = runner.model.rules
        for slot, box in enumerate([clip.ball[0], clip.fish[0], Box(9, 9, 12, 200)]):
            window = rules.first_window(box, SIZE)
            crop = window.cut(clip.frames[0])
            [first] = runner.start([StartJob(crop, Mark(box).prompt(window, SIZE))])
            runner.write({slot: first.changes})
            search = next(rules.pursuit(rules.first_motion(box, crop), SIZE))
            jobs.append(StepJob(search.window.cut(clip.frames[1]), search.prior, slot))
        found.append([d for n in range(0, 3, size) for d in runner.step(jobs[n : n + size])])
    np.testing.assert_allclose(*map(numbers, found), atol=0.05)
