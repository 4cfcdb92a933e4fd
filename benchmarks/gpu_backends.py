"""The sections of gpu_report.py that time a backend or a decoder by itself."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import cv2
import numpy as np
import torch
from av.codec.hwaccel import HWAccel
from plain import OneTarget, plain_core
from torch.nn import functional

from gatrack import Box, Point, SetTarget
from gatrack._settings import TrackingSettings, usable_cores
from gatrack.geometry import FrameSize
from gatrack_cli.commands.bench import footage
from gatrack_cli.commands.demo_clip import HEIGHT, WIDTH, generate_clip
from gatrack_model.backends.backend import Backend, joined, parked, part
from gatrack_model.backends.devices import use_exact_convolutions
from gatrack_model.backends.pytorch import TorchBackend
from gatrack_model.catalog import ModelSource, find_model, new_tracker
from gatrack_model.decoding.images import Picture, decode
from gatrack_model.networks.building import load_model, load_network
from gatrack_model.networks.fast.model import FastModel
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.values import Step

SIZE = FrameSize(WIDTH, HEIGHT)


class Variant(NamedTuple):
    half: bool = False
    graphs: bool = False
    channels_last: bool = False
    compiled: bool = False

    def __str__(self) -> str:
        return " + ".join(name for name in self._fields if getattr(self, name)) or "float32"


SERVED = Variant(half=True, graphs=True)
"""What a server takes by default, if its check at start-up passes."""


def opened(source: ModelSource, device: torch.device, batch: int, variant: Variant) -> Backend:
    def load():
        if source.model.family != "fast":
            return load_model(source.weights, source.model.thresholds, device, variant.half)
        network = load_network(source.weights)
        if variant.channels_last:
            network.to(memory_format=torch.channels_last)
        model = FastModel(network, source.model.thresholds, device, variant.half)
        if variant.compiled:  # Only for full batches, since each size takes long to compile.
            eager, full = model.step, torch.compile(model.step, dynamic=False)
            model.step = lambda crops, *rest: (full if len(crops) == batch else eager)(crops, *rest)
        return model

    use_exact_convolutions(device)
    sizes = {"max_targets": 2 * batch, "max_batch": batch, "session_memory_mb": 200 * batch}
    settings = TrackingSettings(threads=usable_cores(), cuda_graphs=variant.graphs, **sizes)
    return TorchBackend(source.model, load, device, settings)


def steps_for(backend: Backend, rows: int) -> Step:
    """So many slots get the demo's ball or fish, each with a step to one of the next frames."""
    (first, boxes), *later = generate_clip(5)
    tracker = new_tracker(backend.model, SIZE, False, len(boxes))
    plan = tracker.edit([SetTarget(name, Box(*box)) for name, box in boxes.items()])
    job = tracker.track(plan, Picture(SIZE, first).cut, {})
    try:
        job.send(backend.run(next(job)))
    except StopIteration as end:
        tracker.commit(update := end.value)
    steps = []
    for pair in range(rows // 2):
        slots, frame = {"ball": 2 * pair, "fish": 2 * pair + 1}, later[pair % len(later)][0]
        backend.write(slots, parked(update.marked))
        steps.append(next(tracker.track(tracker.edit(()), Picture(SIZE, frame).cut, slots)))
    return joined(steps)


def boxes_of(backend: Backend, step: Step) -> list[Box]:
    rows = backend.step(step).boxes.tolist()
    return [Box.from_center(Point(x, y), width, height) for x, y, width, height, _ in rows]


def per_second(works: list[Callable[[], object]], seconds: float) -> float:
    """Each has a thread of its own, and must wait for the device."""

    def repeat(work: Callable[[], object]) -> float:
        work()
        began, rounds = time.perf_counter(), 0
        while (taken := time.perf_counter() - began) < seconds:
            work()
            rounds += 1
        return rounds / taken

    with ThreadPoolExecutor(len(works)) as threads:
        return sum(threads.map(repeat, works))


def compare(source: ModelSource, options, batch: int, variants: list[Variant]) -> dict:
    """Prints a row for each. Gives each one's updates a second in full batches, and its IoU."""
    device, figures = torch.device(options.device), {}
    few = min(batch, 8)
    exact = source.open(TrackingSettings(device="cpu", half_precision=False, threads=4))
    expected = boxes_of(exact, steps_for(exact, few))
    sizes = sorted({1, max(batch // 4, 1), batch})
    print(f"{'':40}  start s  IoU with the CPU  updates/s in batches of {sizes}")
    for variant in variants:
        began = time.perf_counter()
        (backend := opened(source, device, batch, variant)).warm_up()
        started_s, step = time.perf_counter() - began, steps_for(backend, 2 * batch)
        pairs = zip(boxes_of(backend, part(step, slice(batch)))[:few], expected, strict=True)
        overlap = fmean(a.iou(b) if b.area else not a.area for a, b in pairs)

        def update(rows: Step, backend: Backend = backend) -> None:
            backend.step(rows)
            backend.commit(rows.slots)

        rates = []
        for size in sizes:
            lanes = [part(step, slice(n * size, (n + 1) * size)) for n in range(backend.lanes)]
            rates.append(
                size * per_second([partial(update, n) for n in lanes], options.seconds / 4)
            )
        print(f"{variant!s:40}  {started_s:7.1f}  {overlap:16.4f}", *(f"{r:9.1f}" for r in rates))
        figures[variant] = rates[-1], overlap
        backend.close()
    return figures


def fast(options) -> dict[str, float]:
    plain = OneTarget(plain_core(torch.device(options.device)))
    [(frame, boxes)] = generate_clip(1)
    plain.init(frame, boxes["ball"])
    baseline = per_second([lambda: plain.update(frame)], options.seconds / 2)
    print(f"plain loop: {baseline:.1f} updates/s, with cropping; the backend's crops are ready")
    variants = [Variant(), Variant(graphs=True), Variant(half=True), SERVED]
    variants.append(SERVED._replace(channels_last=True))
    rate, overlap = compare(find_model("fast"), options, options.batch, variants)[SERVED]
    return {"fast": rate, "gain": rate / baseline, "fast_iou": overlap}


def compiled(options) -> dict[str, float]:
    compare(
        find_model("fast"),
        options,
        options.batch,
        [SERVED._replace(channels_last=True, compiled=True)],
    )
    return {}


def accurate(options) -> dict[str, float]:
    from transformers import Sam2VideoConfig, Sam2VideoModel

    with TemporaryDirectory() as folder:
        if options.sam is None:
            print("RANDOM WEIGHTS of the tiny size: the speed counts, but the IoU says little")
            Sam2VideoModel(Sam2VideoConfig()).save_pretrained(folder)
        variants, batch = [Variant(), Variant(half=True), SERVED], max(options.batch // 4, 2)
        rate, overlap = compare(find_model(options.sam or folder), options, batch, variants)[SERVED]
    return {"accurate": rate} | ({"accurate_iou": overlap} if options.sam else {})


def published(options) -> dict[str, float]:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from checkpoints import state_dict

    with TemporaryDirectory() as folder:
        for family in "siamgat", "cgacd":
            print(f"{family}, with RANDOM WEIGHTS")
            torch.save(state_dict(family), path := f"{folder}/{family}.pth")
            compare(
                find_model(path, "otb"), options, max(options.batch // 4, 2), [Variant(), SERVED]
            )
    return {}


def decoding(options) -> dict[str, float]:
    """Batched nvJPEG with crops cut on the device, beside every core doing what a worker does."""
    from torchvision.io import decode_jpeg

    cv2.setNumThreads(0)
    device, side, clip = (
        torch.device(options.device),
        128,
        footage.generate(FrameSize(1280, 720), 8),
    )
    windows = [Window(box.center, 2.4 * box.width, side) for box in clip.boxes]
    width, height = clip.size
    places = torch.zeros(len(windows), 2, 3)
    for place, window in zip(places, windows, strict=True):
        place[0, 0], place[1, 1] = window.side / width, window.side / height
        place[:, 2] = torch.tensor(2 * np.divide(window.center, clip.size) - 1)
    grid = functional.affine_grid(places, [len(windows), 3, side, side], align_corners=False)
    grid = grid.to(device).view(1, -1, side, 2)

    def on_host(jpeg: bytes = clip.jpegs[0]):
        return decode(jpeg, width * height).cut(windows)

    def on_device(count: int):
        files = [
            torch.frombuffer(bytearray(j), dtype=torch.uint8) for j in (clip.jpegs * 9)[:count]
        ]
        frames = torch.stack(decode_jpeg(files, device=device)).float()
        crops = functional.grid_sample(frames, grid.expand(count, -1, -1, -1), align_corners=False)
        crops = crops.round().byte().flip(1).permute(0, 2, 3, 1)
        torch.get_device_module(device).synchronize(device)
        return crops

    cores = usable_cores()
    print(f"{cores} cores: {per_second([on_host] * cores, options.seconds / 2):.0f} frames/s")
    for count in sorted({1, max(options.batch // 16, 1), max(options.batch // 4, 1)}):
        began = time.process_time()
        rate = count * per_second([partial(on_device, count)], options.seconds / 2)
        cost_ms = 1000 * (time.process_time() - began) / (rate * options.seconds / 2 + count)
        print(f"the device, {count} at once: {rate:.0f} frames/s, {cost_ms:.2f} ms of CPU for each")
    error = np.abs(on_device(1)[0].cpu().numpy() - np.concatenate(on_host()).astype(float))
    print(f"crops differ from the CPU's by {error.mean():.2f} levels, at most {error.max():.0f}")
    return {}


def video_decoding(options) -> dict[str, float]:
    """NVDEC with its pictures copied back, beside the server's decoders. Each core has a stream."""
    packets = footage.generate(FrameSize(1920, 1080), 1).as_packets().packets
    units = [packets[0].format.parameter_sets + packets[0].data, *(p.data for p in packets[1:])]

    def stream(hardware: HWAccel | None) -> Callable[[], object]:
        codec, endless = av.CodecContext.create("h264", "r", hardware), cycle(units)
        codec.thread_count = 1
        return lambda: codec.decode(av.Packet(next(endless)))

    decoders = {"the CPU": None}
    if torch.device(options.device).type == "cuda":
        decoders["NVDEC"] = HWAccel("cuda", allow_software_fallback=False)
    for name, hardware in decoders.items():
        streams, seconds = [stream(hardware) for _ in range(usable_cores())], options.seconds / 2
        began = time.process_time()
        rate = per_second(streams, seconds)
        cost_ms = 1000 * (time.process_time() - began) / (rate * seconds + len(streams))
        print(f"{name}: {rate:.0f} frames/s, {cost_ms:.2f} ms of CPU for each")
    return {}
