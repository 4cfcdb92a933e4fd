"""One load on all servers at once, and its figures."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing.connection import Connection

import numpy as np

from gatrack._settings import usable_cores
from gatrack.errors import GatrackError, InvalidInputError
from gatrack_cli.commands.bench import meters
from gatrack_cli.commands.bench.load import Endpoint, Load, Tally, apply
from gatrack_server.runtime.processes import gather, readable, spawned, tell

_CORES_PER_SENDER = 4


@dataclass(frozen=True)
class Figures:
    """The last three need the servers' metrics."""

    size: str
    jpeg_kb: float
    sessions: int
    targets: int
    offered_frames_per_s: float | None
    frames_per_s: float
    updates_per_s: float
    p50_ms: float
    p99_ms: float
    lost_share: float
    batch_size: float | None
    stage_ms: dict[str, float] | None
    peak_memory_mb: float | None


def run_trial(load: Load, endpoints: Sequence[Endpoint], senders: int | None = None) -> Figures:
    """The sessions are dealt out over the servers, each of which gets `senders` processes."""
    senders = senders or max(usable_cores() // _CORES_PER_SENDER, 1)
    unmetered = [endpoint._replace(metrics_url=None) for endpoint in endpoints]
    used = [*endpoints, *unmetered * (senders - 1)][: load.sessions]
    shares = (load._replace(sessions=len(range(n, load.sessions, len(used)))) for n in count())
    with spawned(partial(_send, *job) for job in zip(shares, used, count())) as pipes:
        gather(pipes)
        for pipe in pipes:
            tell(pipe, "go")
        return summarise(load, gather(pipes))


def summarise(load: Load, tallies: Sequence[Tally]) -> Figures:
    frames, targets = sum(tally.frames for tally in tallies), len(load.footage.boxes)
    if not frames:
        raise InvalidInputError(f"no frame was answered in {load.seconds:g} s; raise --seconds")
    latencies_s = np.concatenate([tally.latencies_s for tally in tallies])
    p50_ms, p99_ms = np.percentile(1000 * latencies_s, (50, 99)).tolist()
    change = sum((tally.metrics for tally in tallies), meters.Reading())
    stages = {name: meters.mean(change, "gatrack_stage_seconds", name) for name in meters.STAGES}
    return Figures(
        size=str(load.footage.size),
        jpeg_kb=load.footage.mean_bytes / 1000,
        sessions=load.sessions,
        targets=targets,
        offered_frames_per_s=load.rate and load.rate * load.sessions,
        frames_per_s=frames / load.seconds,
        updates_per_s=frames * targets / load.seconds,
        p50_ms=p50_ms,
        p99_ms=p99_ms,
        lost_share=sum(tally.lost for tally in tallies) / (frames * targets),
        batch_size=meters.mean(change, "gatrack_batch_size"),
        stage_ms={name: 1000 * mean for name, mean in stages.items() if mean is not None} or None,
        peak_memory_mb=sum(tally.peak_bytes for tally in tallies) / 1e6 or None,
    )


async def _send(load: Load, endpoint: Endpoint, seed: int, pipe: Connection) -> None:
    """Reports once its sessions are open, waits for the word, and then reports its tally."""
    go = asyncio.Event()

    async def ready() -> None:
        tell(pipe, None)
        await go.wait()

    async def listen() -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                await readable([pipe])
                pipe.recv()
                go.set()

    sending = asyncio.create_task(apply(load, endpoint, ready, seed))
    listening = asyncio.create_task(listen())
    listening.add_done_callback(lambda _: sending.cancel())
    try:
        with suppress(asyncio.CancelledError):
            tell(pipe, await sending)
    except GatrackError as error:
        raise type(error)(f"{endpoint.address}: {error}") from None
