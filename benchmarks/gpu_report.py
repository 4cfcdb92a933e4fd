"""Tests, agreement with the CPU, and speed, on a GPU machine with no network. Writes Markdown.

Each section is a process with a time limit, so a failure in one leaves the others' figures.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory, TemporaryFile

import click

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = [str(ROOT / name) for name in ("client", "model", "server", "cli")]
sys.path[:0] = PACKAGES  # Nothing can be installed there.

import torch  # noqa: E402
from plain import OneTarget, plain_core  # noqa: E402

from gatrack import Box, Point, SetTarget  # noqa: E402
from gatrack._settings import TrackingSettings  # noqa: E402
from gatrack.geometry import FrameSize  # noqa: E402
from gatrack_cli.commands.demo_clip import HEIGHT, WIDTH, generate_clip  # noqa: E402
from gatrack_model.backends.backend import Backend, joined, parked, part  # noqa: E402
from gatrack_model.catalog import ModelSource, find_model, new_tracker  # noqa: E402
from gatrack_model.decoding import Picture  # noqa: E402
from gatrack_model.tracking.frame_tracker import Step  # noqa: E402

SIZE = FrameSize(WIDTH, HEIGHT)
MIN_IOU = 0.98


def prepared(source: ModelSource, batch: int, **settings) -> tuple[Backend, Step]:
    """Every slot holds the demo's ball or fish, and has a step to one of the next frames."""
    sizes = {"max_targets": batch, "max_batch": batch, "session_memory_mb": 100 * batch}
    backend = source.open(TrackingSettings(threads=4, **sizes, **settings), owns_process=True)
    (first, boxes), *later = generate_clip(5)
    tracker = new_tracker(backend.model, SIZE, False, len(boxes))
    plan = tracker.edit([SetTarget(name, Box(*box)) for name, box in boxes.items()])
    job = tracker.track(plan, Picture(SIZE, first).cut, {})
    try:
        job.send(backend.run(next(job)))
    except StopIteration as end:
        tracker.commit(update := end.value)
    steps = []
    for pair in range(batch // 2):
        slots, frame = {"ball": 2 * pair, "fish": 2 * pair + 1}, later[pair % len(later)][0]
        backend.write(slots, parked(update.marked))
        steps.append(next(tracker.track(tracker.edit(()), Picture(SIZE, frame).cut, slots)))
    return backend, joined(steps)


def boxes_of(backend: Backend, step: Step) -> list[Box]:
    rows = backend.step(step).boxes.tolist()
    return [Box.from_center(Point(x, y), width, height) for x, y, width, height, _ in rows]


def per_second(work: Callable[[], object]) -> float:
    """`work` must wait for the device."""
    work()
    began, rounds = time.perf_counter(), 0
    while (taken := time.perf_counter() - began) < 2:
        work()
        rounds += 1
    return rounds / taken


def engine(name: str, device: torch.device, batch: int, baseline: float | None = None) -> float:
    """Prints a table, and returns the lowest IoU in it."""
    overlaps = []
    source = find_model(name)
    expected = boxes_of(*prepared(source, batch, device="cpu", half_precision=False))
    print("half   graphs  batch  IoU with the CPU  updates/s" + "  x plain" * bool(baseline))
    for half, graphs in product((False, True), repeat=2):
        options = {"device": str(device), "half_precision": half, "cuda_graphs": graphs}
        backend, step = prepared(source, batch, **options)
        pairs = zip(boxes_of(backend, step), expected, strict=True)
        overlaps.append(overlap := fmean(a.iou(b) if b.area else not a.area for a, b in pairs))
        for size in 1, len(step.slots):

            def update(backend=backend, rows=part(step, slice(size))) -> None:  # noqa: B008
                backend.step(rows)
                backend.commit(rows.slots)

            rate = size * per_second(update)
            gain = f"  {rate / baseline:7.1f}" if baseline else ""
            print(
                f"{half!s:5}  {graphs!s:6}  {size:5}  {overlap:16.4f}  {rate:9.1f}{gain}",
                flush=True,
            )
        backend.close()
    return min(overlaps)


def fast(device: torch.device, batch: int, _sam: str | None) -> bool:
    plain = OneTarget(plain_core(device))
    [(frame, boxes)] = generate_clip(1)
    plain.init(frame, boxes["ball"])
    baseline = per_second(lambda: plain.update(frame))
    print(f"plain baseline: {baseline:.1f} updates/s, with cropping; the engine's crops are ready")
    return engine("fast", device, batch, baseline) >= MIN_IOU


def accurate(device: torch.device, batch: int, sam: str | None) -> bool:
    from transformers import Sam2VideoConfig, Sam2VideoModel

    with TemporaryDirectory() as folder:
        if sam is None:
            print("RANDOM WEIGHTS of the tiny size: the speed counts, but the IoU says little")
            Sam2VideoModel(Sam2VideoConfig()).save_pretrained(folder)
        return engine(sam or folder, device, max(batch // 4, 2)) >= MIN_IOU or sam is None


def run(command: list[str], environment: dict, limit_s: float) -> tuple[int | str, str]:
    """The status and the output. Nothing that the command started outlives it."""
    with TemporaryFile("w+") as log:
        child = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            status = child.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = f"over {limit_s} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        return status, log.read()[-8000:]


SECTIONS = {"fast": fast, "accurate": accurate}


@click.command()
@click.argument("report", type=click.File("w", lazy=False))
@click.option("--device", default="cuda:0", show_default=True, help="cpu rehearses the command.")
@click.option("--batch", type=click.IntRange(2), default=128, show_default=True)
@click.option("--replicas", default=6, show_default=True)
@click.option("--sam", help="A folder with SAM 2.1's weights. Without it they are random.")
@click.option("--section", type=click.Choice(SECTIONS), hidden=True)
def main(
    report, device: str, batch: int, replicas: int, sam: str | None, section: str | None
) -> None:
    if section:
        agrees = SECTIONS[section](torch.device(device), batch, sam)
        sys.exit(0 if agrees else f"an IoU is below {MIN_IOU}")
    on_gpu = device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        raise click.ClickException(f"PyTorch {torch.__version__} finds no CUDA GPU")
    own = [
        __file__,
        "-",
        f"--device={device}",
        f"--batch={batch}",
        *([f"--sam={sam}"] if sam else []),
    ]
    bench = ["-m", "gatrack_cli", "bench", f"--device={device}"]
    names = (
        "model/backends",
        "model/networks/test_accurate_parts.py",
        "server/engine/test_on_gpu.py",
    )
    tests = [str(ROOT / "tests" / name) for name in names]
    crowd = [f"--replicas={replicas}", f"--sessions={batch},{3 * batch}"]
    # The limits add up to 570 s.
    commands = {
        "Tests": (150, ["-m", "pytest", "-q", *tests]),
        "The engine of fast": (90, [*own, "--section=fast"]),
        "The engine of accurate": (170, [*own, "--section=accurate"]),
        "One 480p stream, with graphs in half precision": (
            50,
            [*bench, "--size=854x480", "--sessions=1"],
        ),
        "Many 720p streams, with graphs in half precision": (110, [*bench, *crowd]),
    }
    tuned = {
        "GATRACK_HALF_PRECISION": "1",
        "GATRACK_CUDA_GRAPHS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    path = os.pathsep.join([*PACKAGES, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | tuned | {"PYTHONPATH": path}
    name = torch.cuda.get_device_name(device) if on_gpu else "the CPU, as a rehearsal"
    print(
        f"# gatrack on {name}\n\nPyTorch {torch.__version__}, {os.cpu_count()} cores", file=report
    )
    failed = []
    for title, (limit_s, arguments) in commands.items():
        status, output = run([sys.executable, "-u", *arguments], environment, limit_s)
        verdict = f" (FAILED: {status})" if status else ""
        print(f"\n## {title}{verdict}\n\n```\n{output.strip()}\n```", file=report, flush=True)
        failed += [title] if verdict else []
    if failed:
        raise click.ClickException(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
