"""Each backend, on each device."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clips import mean_iou
from gatrack import ConfigurationError, ServerFullError
from gatrack._settings import TrackingSettings
from gatrack_model.backends import devices
from gatrack_model.backends.backend import DeviceLostError, SlotPool, joined, parked, part
from gatrack_model.backends.onnx_runtime import GRAPHS
from gatrack_model.backends.pytorch import TorchBackend, padded_sizes
from gatrack_model.backends.tuning import open_fastest
from gatrack_model.catalog import ModelSource, find_model
from gatrack_model.formats import nodes
from gatrack_model.networks.building import load_network
from gatrack_model.networks.fast.model import FastModel
from gatrack_model.networks.fast.network import Recent, Template
from gatrack_model.tracking.values import Prior
from tracking import on_gpu, opened, started

SLOTS = {str(slot): slot for slot in range(5)}


def backend_of(file, kind, **options):
    """`kind` is onnx, or the device that PyTorch runs it on."""
    source, options = ModelSource.of(file), {"max_targets": 5, "max_batch": 5} | options
    if kind != "cpu":
        return opened(source, "cpu" if kind == "onnx" else kind, **options)
    place, half = torch.device("cpu"), options.get("half_precision", False)
    load = partial(FastModel, load_network(file), file.thresholds, place, half)
    return TorchBackend(source.model, load, place, TrackingSettings(**options))


def prepared(file, clip, kind, **options):
    """The ball is in slots 0, 2 and 4, and the fish in 1 and 3. Each has a step of its own."""
    backend = backend_of(file, kind, **options)
    driven = started(backend, ([clip.ball[0], clip.fish[0]] * 3)[:5], clip.frames[0])
    steps = [part(next(driven.job(clip.frames[1 + n])), slice(n, n + 1)) for n in range(5)]
    for step in steps:
        step.priors[:, Prior._fields.index("adapting")] = 1
    return backend, steps


def numbers(backend, steps):
    """Boxes in crop pixels, and scores in percent."""
    return backend.step(joined(steps)).boxes * (1, 1, 1, 1, 100)


@pytest.fixture(scope="module")
def alone_on_cpu(model_file, clip):
    backend, steps = prepared(model_file, clip, "onnx")
    return np.concatenate([numbers(backend, [step]) for step in steps])


CONFIGURATIONS = pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        pytest.param("onnx", {}, 0.01, id="onnx"),
        pytest.param("cpu", {}, 0.01, id="torch"),
        pytest.param("cpu", {"cuda_graphs": True}, 0.01, id="torch-padded"),
        on_gpu("cuda", {}, 0.05, id="cuda"),
        on_gpu("cuda", {"cuda_graphs": True}, 0.05, id="cuda-graphs"),
        on_gpu("cuda", {"half_precision": True}, 1, id="cuda-half"),
        on_gpu("cuda", {"half_precision": True, "cuda_graphs": True}, 1, id="cuda-both"),
    ],
)
IN_PYTORCH = pytest.mark.parametrize("kind", ["cpu", on_gpu("cuda", id="cuda")])


@CONFIGURATIONS
def test_a_step_is_the_same_whatever_shares_its_batch(
    model_file, clip, alone_on_cpu, kind, options, tolerance
):
    backend, steps = prepared(model_file, clip, kind, **options)
    backend.warm_up()
    for order in [4, 3, 2, 1, 0], [1, 0, 3], [2], [0, 4]:
        found = numbers(backend, [steps[index] for index in order])
        np.testing.assert_allclose(found, alone_on_cpu[order], atol=tolerance)
    # Lanes overlap, and one's upload must not reach another's batch.
    with ThreadPoolExecutor(5) as lanes:
        for _ in range(4):
            found = np.concatenate([*lanes.map(lambda step: numbers(backend, [step]), steps)])
            np.testing.assert_allclose(found, alone_on_cpu, atol=tolerance)


@CONFIGURATIONS
def test_a_step_changes_the_cache_only_when_committed(model_file, clip, kind, options, tolerance):
    backend, steps = prepared(model_file, clip, kind, **options)
    before = backend.read(SLOTS).result()
    backend.step(joined(steps))
    # A padded batch's further row must not stage anything for the slot that was last in it.
    backend.step(joined([steps[n]._replace(crops=[0 * steps[n].crops[0]]) for n in (1, 2, 4)]))
    np.testing.assert_equal(backend.read(SLOTS).result(), before)

    unmoved = backend.read(SLOTS)
    backend.commit([0])
    backend.commit([3])
    after = backend.read(SLOTS).result()
    np.testing.assert_equal(unmoved.result(), before)
    exact, steps = prepared(model_file, clip, "onnx")
    exact.step(joined(steps))
    exact.commit([0, 3])
    for name, expected in exact.read(SLOTS).result().items():
        np.testing.assert_equal(after[name]["template"], before[name]["template"])
        assert np.array_equal(after[name]["experience"], before[name]["experience"]) == (
            name in "124"
        )
        assert np.abs(after[name]["experience"] - expected["experience"]).mean() < tolerance / 100


@CONFIGURATIONS
def test_a_slot_can_be_given_away_as_soon_as_its_read_is_asked_for(
    model_file, clip, kind, options, tolerance
):
    backend, _ = prepared(model_file, clip, kind, **options)
    before = backend.read(SLOTS).result()
    ball, fish = backend.read({"a": 0}), backend.read({"a": 1})
    backend.write({"a": 0}, fish)
    backend.write({"a": 1}, ball)
    np.testing.assert_equal(backend.read({"0": 1, "1": 0}).result(), {n: before[n] for n in "01"})


@CONFIGURATIONS
def test_a_whole_track_follows_the_target(model_file, clip, kind, options, tolerance):
    backend = backend_of(model_file, kind, **options)
    driven, boxes = started(backend, clip.ball[:1], clip.frames[0]), []
    for frame in clip.frames[1:]:
        boxes.append(driven.track(frame).results["0"].box)
        backend.commit([0])
    assert mean_iou(boxes, clip.ball[1:]) > 0.75


@pytest.mark.parametrize("changed", [False, True])
def test_the_cpu_runtime_agrees_with_the_pytorch_network_that_cuda_runs(model_file, clip, changed):
    """If this fails after a change to the network or its steps, run scripts/export_graphs.py."""
    rng, outputs, limits = np.random.default_rng(0), [], model_file.thresholds
    own = {"adapt_above", "brightness", "identity_rate"}
    named = json.loads((GRAPHS / "constants.json").read_text())["step"]
    assert {name.removeprefix("thresholds.") for name in named if "thresholds." in name} == own
    if changed:
        limits = replace(limits, **{name: 0.8 * getattr(limits, name) for name in own})
    flags = ((n % 2, n % 3 > 0, 0, 0, 9, 9, 1, 3 * n, n % 4 > 0) for n in range(15))
    priors = [Prior(*rng.uniform(20, 110, 4), *rest) for rest in flags]
    for kind in "onnx", "cpu":
        backend, steps = prepared(replace(model_file, thresholds=limits), clip, kind)
        # Seen in the wrong crop, a target has many weak candidates, among which the prior decides.
        steps += [step._replace(slots=[(step.slots[0] + 1) % 4]) for step in steps] * 2
        outputs.append([])
        for step, prior in zip(steps, priors, strict=True):
            found = numbers(backend, [step._replace(priors=np.float32([prior]))])
            before = backend.read(slots := {"": step.slots[0]})
            backend.commit(step.slots)
            outputs[-1].append(np.append(found, backend.read(slots).result()[""]["experience"]))
            backend.write(slots, before)
    np.testing.assert_allclose(*outputs, rtol=0, atol=0.01)


@pytest.mark.parametrize("family", ["siamgat", "cgacd"])
@pytest.mark.parametrize(
    ("device", "graphs"),
    [("cpu", True), on_gpu("cuda", False, id="cuda"), on_gpu("cuda", True, id="cuda-graphs")],
)
def test_a_published_network_s_padded_batch_gives_the_boxes_of_single_steps(
    checkpoint, clip, family, device, graphs
):
    source, found = find_model(str(checkpoint[family]), "otb"), []
    for place, padded, size in ("cpu", False, 1), (device, graphs, 3):
        backend = opened(source, place, max_targets=3, max_batch=size + 1, cuda_graphs=padded)
        driven = started(backend, [clip.ball[0], clip.fish[0], (9, 9, 12, 200)], clip.frames[0])
        step = next(driven.job(clip.frames[1]))
        parts = (part(step, slice(n, n + size)) for n in range(0, 3, size))
        found.append(np.concatenate([numbers(backend, [each]) for each in parts]))
    np.testing.assert_allclose(*found, atol=0.05)


@IN_PYTORCH
def test_a_failed_allocation_fails_one_batch(model_file, clip, alone_on_cpu, kind, monkeypatch):
    backend, steps = prepared(model_file, clip, kind)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="alloc") as caught:
        patch.setattr(FastModel, "step", lambda _, crops, *__: crops.new_empty(2**55))
        backend.step(joined(steps))
    assert not isinstance(caught.value, DeviceLostError)
    np.testing.assert_allclose(numbers(backend, steps), alone_on_cpu, atol=0.05)


def test_a_device_that_fails_again_at_once_is_lost(model_file, clip, monkeypatch):
    def ruined(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    backend, steps = prepared(model_file, clip, "cpu")
    monkeypatch.setattr(FastModel, "step", ruined)
    monkeypatch.setattr(torch.cpu, "synchronize", ruined)
    with pytest.raises(DeviceLostError):
        backend.step(steps[0])


def test_a_write_that_failed_is_made_before_any_step(model_file, clip, alone_on_cpu):
    backend, steps = prepared(model_file, clip, "cpu")
    fish = backend.read({"": 1}).result()[""]
    backend.write({"": 0}, parked(nodes := {"": fish | {"template": np.zeros(3, np.float32)}}))
    with pytest.raises(RuntimeError, match="size"):
        backend.step(steps[2])
    nodes[""] = fish
    found = numbers(backend, [steps[1]._replace(slots=[0])])
    np.testing.assert_allclose(found, alone_on_cpu[1:2], atol=0.01)


@IN_PYTORCH
def test_commits_go_to_the_device_together(model_file, clip, kind, monkeypatch):
    backend, steps = prepared(model_file, clip, kind)
    backend.step(joined(steps))
    copies, copy = [], torch.Tensor.index_copy_
    monkeypatch.setattr(
        torch.Tensor, "index_copy_", lambda *given: copies.append(given[2].tolist()) or copy(*given)
    )
    for slots in [3], [0, 1], [4]:
        backend.commit(slots)
    backend.read({}).result()
    assert copies == [[3, 0, 1, 4]]


def test_the_backend_s_threads_are_its_own(model_file, clip, monkeypatch):
    def count():
        return ThreadPoolExecutor(1).submit(torch.get_num_threads).result(), torch.get_num_threads()

    before, seen, step = count(), [], FastModel.step
    backend, steps = prepared(model_file, clip, "cpu", threads=before[1] + 2)
    monkeypatch.setattr(
        FastModel, "step", lambda *given: seen.append(torch.get_num_threads()) or step(*given)
    )
    (caller := threading.Thread(target=backend.step, args=steps[:1])).start()
    caller.join()
    assert (seen, count(), torch.is_grad_enabled()) == ([before[1] + 2], before, True)


def test_the_driver_and_pytorch_agree_on_whether_there_is_a_gpu():
    assert devices.has_nvidia_gpu() == torch.cuda.is_available() != devices.is_cpu("auto")


@pytest.mark.parametrize(
    ("capability", "works"), [((6, 1), False), ((7, 5), True), ((12, 1), True)]
)
def test_a_card_older_than_pytorch_supports_is_named(monkeypatch, capability, works):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "GTX 1080"}
    answers |= {"get_device_capability": capability, "get_arch_list": ["sm_100", "sm_75", "sm_90a"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    if works:
        assert not devices.is_cpu("auto")
        return
    with pytest.warns(RuntimeWarning, match=r"using the CPU.*GTX 1080.*6\.1.*needs 7\.5"):
        assert devices.is_cpu("auto")
    with pytest.raises(ConfigurationError, match=r"GTX 1080.*--device cpu"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("fault", "asked", "chosen"),
    [
        (None, {}, (True, True)),
        ("half is off", {}, (False, True)),
        ("half overflows", {"cuda_graphs": False}, (False, False)),
        ("graphs fail", {}, (True, False)),
        ("half is off", {"half_precision": True, "cuda_graphs": False}, (True, False)),
    ],
)
def test_a_faster_way_is_taken_only_if_it_agrees_with_float32(model_file, fault, asked, chosen):
    def open_backend(settings):
        if settings.cuda_graphs and fault == "graphs fail":
            raise RuntimeError("operation not permitted when stream is capturing")
        backend = backend_of(model_file, "onnx")
        backend.choice, step = (settings.half_precision, settings.cuda_graphs), backend.step
        if settings.half_precision:
            error = {"half is off": (2, 0, 0, 0, 0), "half overflows": np.inf}.get(fault, 0)
            backend.step = lambda batch: (f := step(batch))._replace(boxes=f.boxes + error)
        return backend

    backend = open_fastest(open_backend, TrackingSettings(**asked))
    assert (backend.choice, backend.pool.free) == (chosen, 5)


@IN_PYTORCH
def test_half_precision_and_padding_pass_that_check(model_file, kind, caplog):
    def open_backend(settings):
        choice = {"half_precision": settings.half_precision, "cuda_graphs": settings.cuda_graphs}
        return backend_of(model_file, kind, max_targets=3, max_batch=4, **choice)

    caplog.set_level("INFO")
    open_fastest(open_backend, TrackingSettings())
    assert caplog.messages == ["using half precision on, graphs on, which agree with float32"]


@pytest.mark.parametrize("kind", ["onnx", "cpu", on_gpu("cuda", id="cuda")])
def test_changes_that_are_not_finite_spoil_only_their_own_row(model_file, clip, kind, monkeypatch):
    backend, steps = prepared(model_file, clip, kind)
    owner = backend if kind == "onnx" else backend._network
    real, calls = owner._step, itertools.count()

    def spoiled(*inputs):
        boxes, experience = real(*inputs)
        if not next(calls):
            experience.reshape(-1)[7] = np.inf
        return boxes, experience

    monkeypatch.setattr(owner, "_step", spoiled)
    assert np.isfinite(numbers(backend, steps[:3])).all(1).tolist() == [False, True, True]


def test_the_layouts_name_the_parts_in_the_order_that_they_are_packed():
    assert tuple(nodes.TEMPLATE) == Template._fields
    assert tuple(nodes.EXPERIENCE) == Recent._fields


def test_half_precision_keeps_the_boxes(model_file, clip, alone_on_cpu):
    backend, steps = prepared(model_file, clip, "cpu", half_precision=True, cuda_graphs=True)
    np.testing.assert_allclose(numbers(backend, steps[:3]), alone_on_cpu[:3], atol=1)


@given(st.integers(1, 300))
def test_every_batch_has_a_padded_size_under_twice_its_own(max_batch):
    sizes = padded_sizes(max_batch)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == max_batch
    assert all(any(n <= size < 2 * n for size in sizes) for n in range(1, max_batch + 1))


@given(st.lists(st.integers(-3, 6)))
def test_a_slot_has_one_owner_and_allocation_is_all_or_nothing(moves):
    pool, held = SlotPool(10), []
    for count in moves:
        if count < 0:
            pool.release(held[count:])
            del held[count:]
        elif count > 10 - len(held):
            with pytest.raises(ServerFullError):
                pool.allocate(count)
        else:
            held += pool.allocate(count)
        assert len(set(held) & set(range(10))) == len(held) == 10 - pool.free
