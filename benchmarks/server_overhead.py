"""The CPU time that a server spends apart from decoding, crops and the network. Linux only.

The server runs with a stopwatch around the calls that do those three. The rest of its process's CPU
time is its own, gRPC included. The stand-in for the network answers at once.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

import click

import gatrack
from gatrack_cli.commands.bench.footage import encode
from gatrack_cli.commands.demo_clip import generate_clip

SERVER = """
import pkgutil, signal, sys, time
from importlib.util import find_spec
import onnxruntime
from gatrack_cli.main import main

spent = []

def timed(call):
    def timed_call(*arguments, **options):
        began = time.thread_time()
        try:
            return call(*arguments, **options)
        finally:
            spent.append(time.thread_time() - began)
    return timed_call

def stand_in(session, names, feed, run=onnxruntime.InferenceSession.run, known={}):
    key = id(session), next(iter(feed.values())).shape
    if key not in known:
        known[key] = run(session, names, feed)
        if len(feed) == 4:
            known[key][0][:] = 96, 96, 56, 56, 0.9
    return known[key]

if sys.argv[1] == "True":
    onnxruntime.InferenceSession.run = stand_in

def report(*_):
    print(time.process_time(), sum(spent), flush=True)

# The two releases' modules that hold the calls for decoding and for a crop.
engine, crops = "gatrack_server.engine.engine", "gatrack_model.tracking.crops"
if not find_spec("gatrack_model.tracking"):
    engine, crops = "gatrack_server.engine", "gatrack_model.crops"
for owner, name in [
    (pkgutil.resolve_name(engine), "decode"),
    (pkgutil.resolve_name(crops).Window, "cut"),
    (onnxruntime.InferenceSession, "run"),
]:
    setattr(owner, name, timed(getattr(owner, name)))
signal.signal(signal.SIGUSR1, report)
main(["serve", "--port=0", "--metrics-port=0", "--device=cpu"])
"""


class Server:
    def __init__(self, python: str, stand_in: bool, stack: ExitStack) -> None:
        pipe, path = subprocess.PIPE, os.environ["PATH"]
        command = python, "-Pc", SERVER, str(stand_in)
        self._process = subprocess.Popen(
            ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *command],
            stdout=pipe,
            stderr=pipe,
            text=True,
            env={"PATH": path},
        )
        stack.callback(self._process.kill)
        lines = (re.search(r" at (\S+), with metrics", line) for line in self._process.stderr)
        self._client = stack.enter_context(gatrack.Client(next(filter(None, lines))[1]))

    def own_ms(self, jpegs: list[bytes], boxes: list, sessions: int) -> float:
        """For one frame. Several sessions send without a pause, and one waits for each answer."""
        with ExitStack() as stack:
            started = [
                stack.enter_context(self._client.start_session(jpegs[0], boxes))
                for _ in range(sessions)
            ]
            began = self._own_s()
            if sessions == 1:
                results = [[started[0].update(jpeg)] for jpeg in jpegs[1:]]
            else:
                results = list(zip(*(each.track(jpegs[1:]) for each in started), strict=True))
            taken = self._own_s() - began
        assert all(target.box for result in results[-1] for target in result.targets.values())
        return 1000 * taken / (sessions * len(results))

    def _own_s(self) -> float:
        time.sleep(0.05)
        self._process.send_signal(signal.SIGUSR1)
        whole, libraries = map(float, self._process.stdout.readline().split())
        return whole - libraries


@click.command()
@click.argument("pythons", nargs=-1)
@click.option("--rounds", default=5, show_default=True)
@click.option("--targets", default=16, show_default=True)
@click.option("--stand-in", is_flag=True, help="Skip the network, which leaves the caches warm.")
def main(pythons: tuple[str, ...], rounds: int, targets: int, stand_in: bool) -> None:
    """Each of PYTHONS has a release installed; by default this one is measured. They take turns."""
    frames, truth = zip(*generate_clip(60), strict=True)
    jpegs, ball = list(map(encode, frames)), truth[0]["ball"]
    with ExitStack() as stack:
        servers = {
            python: Server(python, stand_in, stack) for python in pythons or [sys.executable]
        }
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print("ms of the server's own CPU time, as the median of the rounds")
        for sessions in 1, 8:
            times = {python: [] for python in servers}
            clip = jpegs if sessions == 1 else jpegs[:20]
            for _ in range(rounds):
                for python, server in servers.items():
                    one, many = (server.own_ms(clip, [ball] * n, sessions) for n in (1, targets))
                    times[python].append((one, (many - one) / (targets - 1)))
            for python, pairs in times.items():
                frame, further = map(median, zip(*pairs, strict=True))
                print(
                    f"{sessions} sessions  frame {frame:.3f}  further target {further:.4f}", python
                )


if __name__ == "__main__":
    main()
