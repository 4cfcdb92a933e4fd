"""The CPU time of a server's processes, apart from decoding, crops and the network. Linux only.

The server has two workers, each with a stopwatch around decoding and cropping. The rest of their
CPU time is their own, gRPC included. A stand-in for a GPU's network gathers each batch's crops, as
an upload does, and finds every target where it was expected.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import click
import numpy as np

from gatrack.geometry import FrameSize
from gatrack_cli.commands.bench import footage, meters
from gatrack_cli.commands.bench.load import WARM_UP_S, Endpoint, Load, apply
from gatrack_model.backends.backend import Backend, parked
from gatrack_model.catalog import ModelSource
from gatrack_model.decoding.images import Picture
from gatrack_model.tracking.values import Found
from gatrack_server.engine import engine
from gatrack_server.runtime.server import run_server
from gatrack_server.runtime.settings import Settings

SIZE = FrameSize(640, 360)
BATCH = 64
PAUSE = "OVERHEAD_PAUSE_S"
"""A variable that is set in the server's processes: how long the stand-in takes for a batch."""


class StandIn(Backend):
    device, lanes, side_by_side, max_batch = "cuda", 2, False, BATCH

    def __init__(self, source, settings, owns_process):
        self._nodes = {"template": np.zeros(32_000, np.float32)}
        super().__init__(source.model, self._nodes, settings)
        side = source.model.crop_size
        self._upload, self._turn = np.empty((BATCH * side, side, 3), np.uint8), threading.Lock()

    def start(self, batch):
        return Found(np.ones((len(batch.crops), 5)), [], [self._nodes] * len(batch.crops))

    def step(self, batch):
        with self._turn:
            np.concatenate(batch.crops, out=self._upload[: len(batch.crops) * self.model.crop_size])
            time.sleep(float(os.environ[PAUSE]))
        return Found(batch.priors[:, :5].copy(), [], [])

    def read(self, slots):
        return parked(dict.fromkeys(slots, self._nodes))

    commit = write = close = lambda *_: None


def install_stopwatch() -> None:
    """SIGUSR1 then prints the process's CPU time without what the stopwatch has counted."""
    spent = []

    def timed(call):
        def timed_call(*arguments, **options):
            began = time.thread_time()
            try:
                return call(*arguments, **options)
            finally:
                spent.append(time.thread_time() - began)

        return timed_call

    engine.decode, Picture.cut = timed(engine.decode), timed(Picture.cut)
    signal.signal(signal.SIGUSR1, lambda *_: print(time.process_time() - sum(spent), flush=True))


async def serve() -> None:
    ModelSource.open = lambda *given, **options: StandIn(*given, **options)
    async with run_server(Settings(port=0, metrics_port=0, workers=2)) as server:
        pids = [child.process.pid for child in server.front.children.values()]
        print(server.address, server.metrics_url, *pids, flush=True)
        await asyncio.to_thread(sys.stdin.read)


class Server:
    def __init__(self, pause_s: float) -> None:
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {PAUSE: str(pause_s)},
        )
        self._address, self._metrics_url, *workers = self.process.stdout.readline().split()
        self._workers = list(map(int, workers))

    def measure(self, sessions: int, targets: int, seconds: float) -> tuple[float, float, float]:
        """The workers' milliseconds a frame, the device process's a target, and the mean batch."""
        load = Load(footage.generate(SIZE, targets), sessions, None, seconds + 0.5)
        opened = threading.Event()

        async def ready():
            opened.set()

        with ThreadPoolExecutor() as threads:
            sending = threads.submit(
                asyncio.run, apply(load, Endpoint(self._address, None), ready, 0)
            )
            opened.wait(60)
            time.sleep(WARM_UP_S)
            counts, times = meters.read_metrics(self._metrics_url), self._times_ms()
            time.sleep(seconds)
            workers, device = self._times_ms() - times
            change = meters.read_metrics(self._metrics_url) - counts
            assert not sending.result().lost
        frames, crops = change["gatrack_frames_total tracked"], change["gatrack_batch_size_sum"]
        return workers / frames, device / crops, meters.mean(change, "gatrack_batch_size")

    def _times_ms(self) -> np.ndarray:
        def own_s(pid: int) -> float:
            os.kill(pid, signal.SIGUSR1)
            return float(self.process.stdout.readline())

        return 1000 * np.array([sum(map(own_s, self._workers)), own_s(self.process.pid)])


@click.command()
@click.option("--rounds", default=3, show_default=True)
@click.option("--seconds", default=2.0, show_default=True)
@click.option("--targets", default=16, show_default=True)
def main(rounds: int, seconds: float, targets: int) -> None:
    """Prints milliseconds of CPU time, as medians of the rounds."""

    def measured(server: Server, sessions: int, count: int) -> list[float]:
        runs = [server.measure(sessions, count, seconds) for _ in range(rounds)]
        return list(map(median, zip(*runs, strict=True)))

    with (server := Server(pause_s=0)).process:
        for sessions in 1, 32:
            one, many = (measured(server, sessions, count)[0] for count in (1, targets))
            further = (many - one) / (targets - 1)
            print(
                f"a worker, {sessions} sessions: {one:.3f} a frame, {further:.4f} a further target"
            )
    # The network must be the slowest stage, or its batches would not fill.
    with (server := Server(pause_s=0.025)).process:
        _, target, batch = measured(server, 64, targets)
        print(f"the device process: {target:.4f} a target, in batches of {batch:.0f} of {BATCH}")


if PAUSE in os.environ:  # A worker imports this file too.
    install_stopwatch()
if __name__ == "__main__":
    asyncio.run(serve()) if PAUSE in os.environ else main()
