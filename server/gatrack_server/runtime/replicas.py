"""Servers in processes of their own, since one Python process limits a large machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from gatrack.errors import ConfigurationError
from gatrack_server.runtime.logs import configure_logging
from gatrack_server.runtime.processes import gather, readable, spawned, tell
from gatrack_server.runtime.server import RunningServer, run_server
from gatrack_server.runtime.settings import Settings

_LAST_PORT = 65535


class Replica(NamedTuple):
    model: str
    device: str
    address: str
    metrics_url: str

    @classmethod
    def of(cls, server: RunningServer) -> "Replica":
        metrics_url = f"http://{server.metrics_address}/metrics"
        return cls(server.info.model.name, server.info.device, server.address, metrics_url)


@contextmanager
def run_replicas(settings: Settings) -> Iterator[dict[Connection, Replica]]:
    """Serve for the length of the block. A replica's pipe becomes readable when it has ended."""
    with spawned([partial(_serve, share) for share in _shares(settings)]) as pipes:
        yield dict(zip(pipes, gather(pipes), strict=True))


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
