"""Serving until told to stop: in this process, or as replicas in processes of their own."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from gatrack.errors import ConfigurationError, InternalError
from gatrack_server.runtime.logs import configure_logging
from gatrack_server.runtime.processes import gather, readable, spawned, tell
from gatrack_server.runtime.server import RunningServer, run_server
from gatrack_server.runtime.settings import Settings

logger = logging.getLogger(__name__)

_LAST_PORT = 65535


class Replica(NamedTuple):
    model: str
    device: str
    address: str
    metrics_url: str

    @classmethod
    def of(cls, server: RunningServer) -> "Replica":
        metrics_url = f"http://{server.metrics_address}/metrics"
        return cls(server.info.model, server.info.device, server.address, metrics_url)


async def serve(
    settings: Settings, stop: asyncio.Future[None], announce: Callable[[list[Replica]], None]
) -> None:
    """`announce` is called once all replicas are ready."""
    if settings.replicas == 1:
        async with run_server(settings) as server:
            announce([Replica.of(server)])
            await server.serve_until(stop)
            logger.info("stopping", extra={"event": "stopping"})
        return
    with spawned([partial(_serve, share) for share in _shares(settings)]) as pipes:
        announce(replicas := gather(pipes))
        await asyncio.wait([stop, readable(pipes)], return_when=asyncio.FIRST_COMPLETED)
        if not stop.done():
            ended = next(r.address for pipe, r in zip(pipes, replicas, strict=True) if pipe.poll())
            raise InternalError(f"the replica at {ended} has ended, so the others are stopped")
        logger.info("stopping", extra={"event": "stopping"})


def _shares(settings: Settings) -> list[Settings]:
    """Each replica takes the next port of each kind, and its part of the threads."""
    count, firsts = settings.replicas, (settings.port, settings.metrics_port)
    ports, metrics_ports = ([first and first + n for n in range(count)] for first in firsts)
    if max(*ports, *metrics_ports) > _LAST_PORT or set(ports) & set(metrics_ports) - {0}:
        raise ConfigurationError(
            f"{count} replicas need {count} ports from --port {firsts[0]} on, and as many others "
            f"from --metrics-port {firsts[1]} on, up to {_LAST_PORT}"
        )
    each = {"replicas": 1, "threads": max(settings.threads // count, 1)}
    return [
        settings.model_copy(update=each | {"port": port, "metrics_port": metrics_port})
        for port, metrics_port in zip(ports, metrics_ports, strict=True)
    ]


async def _serve(settings: Settings, pipe: Connection) -> None:
    async with run_server(settings) as server:
        configure_logging(settings, server.address)
        tell(pipe, Replica.of(server))
        await server.serve_until(readable([pipe]))
