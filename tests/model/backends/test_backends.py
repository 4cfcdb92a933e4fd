"""The runner on each device. These need only the model's packages, and no server."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clips import mean_iou
from gatrack_model.networks.fast import state
from gatrack_model.networks.fast.identity import Identity
from gatrack_model.networks.fast.model import RULES, in_pytorch, load_model, load_network
from gatrack_model.networks.fast.network import Recent, Template
from gatrack_model.tracking.marks import Mark
from gatrack_model.tracking.motion import FrameSize, Motion, Prior
from gatrack_server.runner import Runner, StartJob, StepJob, padded_sizes

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
SIZE = FrameSize(640, 360)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def started(model, clip, **options):
    """A runner with the ball in slots 0, 2, 4 and the fish in 1, 3, and a step for each."""
    runner, jobs = Runner(model, slots=5, max_batch=5, **options), []
    for slot in range(5):
        motion = Motion((clip.ball, clip.fish)[slot % 2][0])
        window, search = motion.window(SIZE, RULES), motion.search(SIZE, RULES)
        prompt = Mark(motion.box).prompt(window, SIZE)
        [first] = runner.start([StartJob(window.cut(clip.frames[0]), prompt)])
        runner.write({slot: first.changes})
        jobs.append(StepJob(search.window.cut(clip.frames[1 + slot]), search.prior, slot))
    return runner, jobs


def configured(model_file, clip, device, half_precision=False, **options):
    return started(load_model(model_file, device, 1, half_precision), clip, **options)


def numbers(detections):
    """Boxes in crop pixels, and scores in percent."""
    return np.array([(*found.box, 100 * found.score) for found in detections])


def alone_on_cpu(model_file, clip):
    runner, jobs = started(load_model(model_file, CPU), clip)
    return numbers(runner.step([job])[0] for job in jobs)


CONFIGURATIONS = [
    pytest.param(CPU, {}, 0.01, id="cpu"),
    pytest.param(CPU, {"fixed_shapes": True}, 0.01, id="cpu-padded"),
    pytest.param(CUDA, {}, 0.05, id="cuda", marks=needs_gpu),
    pytest.param(CUDA, {"fixed_shapes": True}, 0.05, id="cuda-graphs", marks=needs_gpu),
    pytest.param(CUDA, {"half_precision": True}, 1, id="cuda-half", marks=needs_gpu),
    pytest.param(
        CUDA, {"half_precision": True, "fixed_shapes": True}, 1, id="cuda-both", marks=needs_gpu
    ),
]


@pytest.mark.parametrize(("device", "options", "tolerance"), CONFIGURATIONS)
def test_a_step_is_the_same_whatever_shares_its_batch(model_file, clip, device, options, tolerance):
    expected = alone_on_cpu(model_file, clip)
    runner, jobs = configured(model_file, clip, device, **options)
    for order in [4, 3, 2, 1, 0], [1, 0, 3], [2], [0, 4]:
        found = numbers(runner.step([jobs[index] for index in order]))
        np.testing.assert_allclose(found, expected[order], atol=tolerance)


@pytest.mark.parametrize(("device", "options", "_"), CONFIGURATIONS)
def test_a_step_changes_the_cache_only_when_written(model_file, clip, device, options, _):
    runner, jobs = configured(model_file, clip, device, **options)
    before = [runner.read(slot) for slot in range(5)]
    changes = runner.step(jobs[:3])[0].changes
    staged = {name: part.to(CPU, torch.float32, copy=True) for name, part in changes.items()}
    runner.step(jobs[1:4])
    assert all(part.untyped_storage().nbytes() == part.nbytes for part in changes.values())
    torch.testing.assert_close([runner.read(slot) for slot in range(5)], before, rtol=0, atol=0)

    runner.write({0: changes})
    torch.testing.assert_close(runner.read(0), before[0] | staged, rtol=0, atol=0)
    assert any(not torch.equal(part, before[0][name]) for name, part in staged.items())


@pytest.mark.parametrize(("device", "options", "_"), CONFIGURATIONS)
def test_a_whole_track_follows_the_target(model_file, clip, device, options, _):
    runner, _ = configured(model_file, clip, device, **options)
    motion, boxes = Motion(clip.ball[0]), []
    for frame in clip.frames[1:]:
        search = motion.search(SIZE, RULES)
        [found] = runner.step([StepJob(search.window.cut(frame), search.prior, 0)])
        runner.write({0: found.changes})
        motion = motion.after(search, found.box, found.score, SIZE, RULES)
        boxes.append(motion.visible_box(SIZE))
    assert mean_iou(boxes, clip.ball[1:]) > 0.75


def test_the_cpu_runtime_agrees_with_the_pytorch_network_that_cuda_runs(model_file, clip):
    """If this fails after a change to the network or its steps, run scripts/export_graphs.py."""
    rng, outputs = np.random.default_rng(0), []
    priors = [Prior(*rng.uniform(20, 170, 4), n % 2, n % 3 > 0, 0, 0, 9, 9, 1) for n in range(15)]
    for model in load_model(model_file, CPU), in_pytorch(load_network(model_file), CPU, False):
        runner, jobs = started(model, clip)
        # Seen in the wrong crop, a target has many weak candidates, among which the prior decides.
        jobs += [job._replace(slot=(job.slot + 1) % 4) for job in jobs] * 2
        steps = (job._replace(prior=prior) for job, prior in zip(jobs, priors, strict=True))
        found = [runner.step([job])[0] for job in steps]
        outputs.append((numbers(found), [each.changes for each in found]))
    torch.testing.assert_close(*outputs, rtol=0, atol=0.01)


def test_the_layouts_name_the_parts_in_the_order_that_they_are_packed():
    assert tuple(state.TEMPLATE) == Template._fields
    assert tuple(state.EXPERIENCE) == Recent._fields + Identity._fields


def test_half_precision_keeps_the_boxes(model_file, clip):
    model = in_pytorch(load_network(model_file), CPU, half_precision=True)
    runner, jobs = started(model, clip, fixed_shapes=True)
    expected = alone_on_cpu(model_file, clip)[:3]
    np.testing.assert_allclose(numbers(runner.step(jobs[:3])), expected, atol=1)


def test_padding_rows_read_the_scratch_slot(model_file, clip, monkeypatch):
    model, states = load_model(model_file, CPU), []
    runner, jobs = started(model, clip, fixed_shapes=True)
    step = model.step
    monkeypatch.setattr(model, "step", lambda *inputs: states.append(inputs[-1]) or step(*inputs))
    runner.step(jobs)
    assert len(runner.step(jobs[:3])) == 3
    for name, part in states[-1].items():
        assert len(part) == 4
        assert torch.equal(part[3], runner.read(5)[name])


@given(st.integers(1, 300))
def test_every_batch_has_a_padded_size_under_twice_its_own(max_batch):
    sizes = padded_sizes(max_batch)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == max_batch
    assert all(any(n <= size < 2 * n for size in sizes) for n in range(1, max_batch + 1))
