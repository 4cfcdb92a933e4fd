"""How a server on two cores scales and queues, with the load generator of `gatrack bench`.

Linux only. The clients share the server's cores.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

from gatrack._private_server import PrivateServer
from gatrack.geometry import FrameSize
from gatrack_cli.commands.bench import footage
from gatrack_cli.commands.bench.load import Endpoint, Load
from gatrack_cli.commands.bench.trial import run_trial

CORES = sorted(os.sched_getaffinity(0))[:2]
SIZE = FrameSize(1280, 720)


@contextmanager
def serving(cores: list[int]):
    """Gives a function that loads a fresh server."""
    os.sched_setaffinity(0, cores)
    with PrivateServer(device="cpu") as server:
        endpoints = [Endpoint(server.address, server.metrics_url)]

        def trial(sessions: int, targets: int = 1, rate: float | None = None, seconds: float = 5):
            os.sched_setaffinity(0, cores)
            return run_trial(
                Load(footage.generate(SIZE, targets), sessions, rate, seconds), endpoints
            )

        yield trial


def cores() -> None:
    with serving(CORES[:1]) as one, serving(CORES) as two:
        rounds = [(one(32).frames_per_s, two(32).frames_per_s) for _ in range(3)]
    for a, b in rounds:
        print(f"32 sessions: {a:.0f} frames/s on one core, {b:.0f} on two, {b / a:.2f}x")


def latency() -> None:
    with serving(CORES) as trial, ThreadPoolExecutor() as threads:
        idle, capacity = trial(1, rate=30).p50_ms, trial(32).frames_per_s
        print(f"idle p50 {idle:.1f} ms; capacity {capacity:.0f} frames/s")
        for sessions in 8, 32:
            busy = trial(sessions, rate=0.7 * capacity / sessions, seconds=15)
            print(
                f"{sessions} sessions at 70%: p50 {busy.p50_ms:.1f} ms, p99 {busy.p99_ms:.1f} ms, "
                f"{busy.p99_ms / idle:.1f}x the idle p50"
            )
        crowd = threads.submit(trial, 1, targets=50, seconds=14)
        time.sleep(2)
        single = trial(1, rate=15, seconds=8)
        print(
            f"one target beside 50: {single.frames_per_s:.1f} of 15 frames/s, p50 "
            f"{single.p50_ms:.1f} ms, p99 {single.p99_ms:.1f} ms; the 50 take "
            f"{crowd.result().p50_ms:.0f} ms a frame"
        )


def growth() -> None:
    pairs = {"sessions": (20, 200), "targets": (10, 100), "seconds": (3, 30)}
    for name, values in pairs.items():
        with serving(CORES) as trial:
            small, large = (trial(**{"sessions": 4, "seconds": 12, name: n}) for n in values)
        for value, figures in zip(values, (small, large), strict=True):
            cost_ms = 1000 / figures.updates_per_s
            print(f"{value} {name}: {cost_ms:.2f} ms an update, {figures.peak_memory_mb:.0f} MB")


def first_result() -> None:
    os.sched_setaffinity(0, CORES)
    gatrack, times = [sys.executable, "-m", "gatrack_cli"], []
    with TemporaryDirectory() as folder:
        subprocess.run([*gatrack, "demo"], cwd=folder, check=True, capture_output=True)
        command = [*gatrack, "track", Path(folder, "gatrack-demo/clip.mp4"), "--box=73,83,54,54"]
        for _ in range(5):
            began = time.perf_counter()
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as run:
                next(line for line in run.stdout if line.startswith(b"1,"))
                times.append(time.perf_counter() - began)
                run.stdout.read()
    print(
        f"first tracked frame of `gatrack track`: {median(times):.2f} s, {max(times):.2f} at most"
    )


CASES = {"cores": cores, "latency": latency, "growth": growth, "first-result": first_result}


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
def main(cases: tuple[str, ...]) -> None:
    for case in cases or CASES:
        CASES[case]()


if __name__ == "__main__":
    main()
