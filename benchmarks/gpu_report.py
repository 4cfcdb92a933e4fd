"""Tests, agreement with the CPU, and speed, on a GPU machine with no network. Writes Markdown.

Each section is a process with a time limit, so a failure in one leaves the others' figures.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from types import SimpleNamespace

import click

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = [str(ROOT / name) for name in ("client", "model", "server", "cli")]
sys.path[:0] = PACKAGES  # Nothing can be installed there.

import gpu_backends  # noqa: E402
import torch  # noqa: E402

from gatrack._private_server import PrivateServer  # noqa: E402
from gatrack._settings import usable_cores  # noqa: E402
from gatrack.geometry import FrameSize  # noqa: E402
from gatrack_cli.commands.bench import footage, report  # noqa: E402
from gatrack_cli.commands.bench.load import Endpoint, Load  # noqa: E402
from gatrack_cli.commands.bench.trial import Figures, run_trial  # noqa: E402

FIGURES = "figures: "
GOALS = {
    "fast": ("The `fast` backend, updates/s", ">=", 50_000),
    "gain": ("The same, as a multiple of the plain loop", ">=", 100),
    "crowded": ("The service, 720p with 8 targets, updates/s", ">=", 30_000),
    "p99": ("Its p99 at 70% of that, ms", "<", 50),
    "single": ("The service, one target a frame, frames/s", ">=", 5000),
    "latency": ("One 720p stream, median ms", "<", 5),
    "accurate": ("`accurate`, updates/s", ">=", 1500),
    "fast_iou": ("`fast` against the CPU from equal states, IoU", ">=", 0.98),
    "accurate_iou": ("The same for `accurate`; it takes `--sam`", ">=", 0.98),
    "sequences": ("Whole sequences' gap to the CPU, in intervals; it takes `--dev`", "<", 1),
    "start": ("The server's start, s", "<", 30),
}


def tests(_options) -> dict[str, float]:
    import pytest

    names = (
        "model/backends",
        "model/networks/test_accurate_parts.py",
        "server/engine/test_on_gpu.py",
    )
    sys.exit(pytest.main(["-q", *(str(ROOT / "tests" / name) for name in names)]))


def service(options) -> dict[str, float]:
    """With the default number of workers, whose figures count, and then with another."""
    figures = {}
    for workers in options.workers, None:
        began = time.perf_counter()
        with PrivateServer(device=options.device, workers=workers, log_level="info") as server:
            figures["start"] = time.perf_counter() - began
            print(f"workers: {workers or 'the default'}; started in {figures['start']:.1f} s")
            print(report.HEADER)

            def trial(sessions: int, targets: int, rate: float | None = None) -> Figures:
                clip = footage.generate(FrameSize(1280, 720), targets)
                endpoint = Endpoint(server.address, server.metrics_url)
                found = run_trial(Load(clip, sessions, rate, options.seconds), [endpoint])
                print(report.table_row(found))
                return found

            crowded = trial(sessions := options.batch // 2, 8)
            figures["crowded"] = crowded.updates_per_s
            figures["single"] = trial(options.batch, 1).frames_per_s
            if workers is None:
                figures["p99"] = trial(sessions, 8, 0.7 * crowded.frames_per_s / sessions).p99_ms
                figures["latency"] = trial(1, 1, 30).p50_ms
    return figures


def sequences(options) -> dict[str, float]:
    """`gatrack eval` on the CPU, and on the device with graphs in half precision."""
    tuned = os.environ | {"GATRACK_HALF_PRECISION": "1", "GATRACK_CUDA_GRAPHS": "1"}
    command = [sys.executable, "-m", "gatrack_cli", "eval", "--json", "--starts=3"]
    runs = {
        folder: [
            subprocess.Popen(
                [*command, folder, f"--device={device}"],
                env=environment | {"TQDM_DISABLE": "1"},
                stdout=subprocess.PIPE,
            )
            for device, environment in (("cpu", os.environ), (options.device, tuned))
        ]
        for folder in options.dev
    }
    gaps = []
    for folder, pair in runs.items():
        scores = [json.loads(run.communicate()[0]) for run in pair]
        (ours, theirs), intervals = (
            [s[f"success_{n}"] for s in scores] for n in ("auc", "interval")
        )
        interval = sum(each**2 for each in intervals) ** 0.5
        print(f"{folder}: AUC {ours:.4f} on the CPU, {theirs:.4f} on the device, +- {interval:.4f}")
        gaps.append(abs(ours - theirs) / interval)
    return {"sequences": max(gaps)} if gaps else {}


# The limits, in seconds, add up to 590.
SECTIONS = {
    "fast": ("The backend of fast", 50, gpu_backends.fast),
    "service": ("The service", 125, service),
    "tests": ("Tests", 90, tests),
    "accurate": ("The backend of accurate", 65, gpu_backends.accurate),
    "published": ("The backends of SiamGAT and CGACD", 35, gpu_backends.published),
    "decoding": ("Decoding 720p JPEGs, with 8 crops from each", 20, gpu_backends.decoding),
    "video": ("Decoding 1080p H.264", 25, gpu_backends.video_decoding),
    "sequences": ("Whole sequences", 90, sequences),
    "compiled": ("The backend of fast, with torch.compile", 90, gpu_backends.compiled),
}


def run(command: list[str], environment: dict, limit_s: float) -> tuple[int | str, str]:
    """The status and the output. Nothing that the command started outlives it."""
    with TemporaryFile("w+") as log:
        child = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            status = child.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = f"over {limit_s:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        return status, log.read()[-8000:]


def summary(figures: dict[str, float]) -> str:
    rows = ["| Case | Goal on an H100 | Measured | Met |", "|---|---|---|---|"]
    for name, (title, relation, goal) in GOALS.items():
        outcome = "not measured | "
        if (value := figures.get(name)) is not None:
            is_met = value < goal if relation == "<" else value >= goal
            outcome = f"{value:,.{0 if value > 100 else 3}f} | {'yes' if is_met else 'NO'}"
        rows.append(f"| {title} | {relation} {goal:,} | {outcome} |")
    return "\n".join(rows)


@click.command(context_settings={"show_default": True})
@click.argument("output", type=click.File("w", lazy=False))
@click.option("--device", default="cuda:0", help="cpu rehearses the command.")
@click.option("--batch", type=click.IntRange(2), default=256, help="Also sets the sessions.")
@click.option("--workers", default=max(usable_cores() - 2, 2), help="Tried beside the default.")
@click.option("--seconds", default=4.0, help="For each load on the service.")
@click.option("--sam", help="A folder with SAM 2.1's weights. Without it they are random.")
@click.option("--dev", multiple=True, help="A folder of labelled sequences; repeat for more.")
@click.option("--only", type=click.Choice(SECTIONS), multiple=True, help="Leave out the others.")
@click.option("--section", type=click.Choice(SECTIONS), hidden=True)
def main(output, only: tuple[str, ...], section: str | None, **given) -> None:
    options = SimpleNamespace(**given)
    if section:
        print(FIGURES + json.dumps(SECTIONS[section][2](options)))
        return
    on_gpu = options.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        raise click.ClickException(f"PyTorch {torch.__version__} finds no CUDA GPU")
    own = [sys.executable, "-u", __file__, "-", *(f"--dev={each}" for each in given.pop("dev"))]
    own += [f"--{name}={value}" for name, value in given.items() if value is not None]
    path = os.pathsep.join([*PACKAGES, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    name = torch.cuda.get_device_name(options.device) if on_gpu else "the CPU, as a rehearsal"
    print(
        f"# gatrack on {name}\n\nPyTorch {torch.__version__}, {usable_cores()} cores", file=output
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a section ends too.
    figures, failed = {}, []
    deadline = time.monotonic() + sum(limit_s for _, limit_s, _ in SECTIONS.values())
    chosen = [SECTIONS[key] + (key,) for key in only or SECTIONS]
    while chosen:
        title, _, _, key = chosen.pop(0)
        # A section also gets the time that those before it have left over.
        limit_s = deadline - time.monotonic() - sum(later[1] for later in chosen)
        status, text = run([*own, f"--section={key}"], environment, limit_s)
        text, _, found = text.partition(FIGURES)
        figures |= json.loads(found.partition("\n")[0] or "{}")
        verdict = f" (FAILED: {status})" if status else ""
        print(f"\n## {title}{verdict}\n\n```\n{text.rstrip()}\n```", file=output, flush=True)
        failed += [title] if verdict else []
    print(f"\n## Goals\n\n{summary(figures)}", file=output)
    if failed:
        raise click.ClickException(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
