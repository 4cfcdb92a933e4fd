"""One process's load on one server."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle
from random import Random
from typing import Any, NamedTuple

import gatrack
from gatrack._frames import Image
from gatrack_cli.commands.bench import meters
from gatrack_cli.commands.bench.footage import Footage

WARM_UP_S = 1.0
# Cameras' clocks differ, so that over a run their frames both collide and miss each other.
_CLOCK_SPREAD = 0.01
_STARTS_AT_ONCE = 16
# A connection reaches one worker of a server, so it takes many to load them all alike.
_MOST_CONNECTIONS = 64


class Endpoint(NamedTuple):
    address: str
    metrics_url: str | None
    credentials: dict[str, Any] | None = None


class Load(NamedTuple):
    footage: Footage
    sessions: int
    rate: float | None
    """Frames a second for each session. Without it, a session sends once it has an answer."""
    seconds: float


@dataclass
class Tally:
    """The frames that were answered in the measured time."""

    frames: int = 0
    lost: int = 0
    latencies_s: list[float] = field(default_factory=list)
    """Also, at a fixed rate, how long each frame that was still unanswered had waited."""
    metrics: meters.Reading = field(default_factory=meters.Reading)
    """Their change."""
    peak_bytes: float = 0


async def apply(
    load: Load, endpoint: Endpoint, ready: Callable[[], Awaitable[object]], seed: int
) -> Tally:
    """`ready` is awaited once the sessions are open, until the load may begin."""
    tally, rng, footage = Tally(), Random(seed), load.footage
    async with AsyncExitStack() as stack:
        connect = partial(
            gatrack.AsyncClient, endpoint.address, resume_s=0, **endpoint.credentials or {}
        )
        connections = min(load.sessions, _MOST_CONNECTIONS)
        clients = cycle([await stack.enter_async_context(connect()) for _ in range(connections)])
        starting = asyncio.Semaphore(_STARTS_AT_ONCE)

        async def start() -> gatrack.AsyncSession:
            async with starting:
                return await next(clients).start_session(footage.first, footage.boxes)

        # Every start must end before an error is raised, or its session would be left behind.
        sessions = await asyncio.gather(
            *(start() for _ in range(load.sessions)), return_exceptions=True
        )
        if failures := [each for each in sessions if isinstance(each, BaseException)]:
            raise failures[0]
        await ready()
        begin = time.perf_counter() + WARM_UP_S
        window = begin, begin + load.seconds
        senders = (
            _send(s, load, rng, window, tally) for s in sessions if not isinstance(s, BaseException)
        )
        await asyncio.gather(_watch(endpoint.metrics_url, window, tally), *senders)
    return tally


async def _send(
    session: gatrack.AsyncSession,
    load: Load,
    rng: Random,
    window: tuple[float, float],
    tally: Tally,
) -> None:
    begin, end = window
    period = rng.uniform(1 - _CLOCK_SPREAD, 1 + _CLOCK_SPREAD) / load.rate if load.rate else 0
    schedule = count(time.perf_counter() + rng.random() * period, period)
    update = _packet_sender(session) if load.footage.packets else session.update
    for image in load.footage.playing():
        due = next(schedule) if period else time.perf_counter()
        if due >= end:
            return
        if (early := due - time.perf_counter()) > 0:
            await asyncio.sleep(early)
        result = await update(image)
        if (now := time.perf_counter()) >= begin:
            tally.latencies_s.append(now - due)
        if now >= end:
            break
        if now >= begin:
            tally.frames += 1
            tally.lost += sum(target.box is None for target in result.targets.values())
    # Leaving out the frames that an overloaded server never reached would hide the overload.
    while period and (due := next(schedule)) < end:
        tally.latencies_s.append(now - due)


def _packet_sender(session: gatrack.AsyncSession) -> Callable[[Image], Awaitable[gatrack.Result]]:
    """`update` takes no packets. Without B-frames, though, `track` answers each at once."""

    async def given() -> AsyncIterator[Image]:
        while True:
            yield await queue.get()

    def send(packet: Image) -> Awaitable[gatrack.Result]:
        queue.put_nowait(packet)
        return anext(results)

    queue: asyncio.Queue[Image] = asyncio.Queue()
    results = session.track(given())
    return send


async def _watch(url: str | None, window: tuple[float, float], tally: Tally) -> None:
    if url is None:
        return
    begin, end = window
    first = None
    for moment in (*(begin + n for n in range(math.ceil(end - begin))), end):
        await asyncio.sleep(moment - time.perf_counter())
        last = await asyncio.to_thread(meters.read_metrics, url)
        first = first or last
        tally.peak_bytes = max(tally.peak_bytes, last[meters.MEMORY])
        tally.metrics = last - first
