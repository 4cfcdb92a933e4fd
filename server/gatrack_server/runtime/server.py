"""Starting and stopping a server: its ports, its model, and its front end or workers."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector

from gatrack import ServerInfo
from gatrack.errors import ConfigurationError, GatrackError, InternalError
from gatrack_model.backends.backend import MEGABYTE, Backend, DeviceLostError
from gatrack_model.backends.devices import check_device, has_nvidia_gpu, is_cpu
from gatrack_model.backends.tuning import open_fastest
from gatrack_model.catalog import ModelSource, describe, find_model
from gatrack_server.runtime.front_end import Blueprint, FrontEnd, connect_store, run_front_end
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.monitor import Monitor
from gatrack_server.runtime.ports import Reservation, cannot_listen, join_address
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.shares import Ledger
from gatrack_server.transport.access import Access
from gatrack_server.workers.supervisor import Supervisor

logger = logging.getLogger(__name__)

_THREADS_PER_WORKER = {"cpu": 4, "cuda": 2}
_MOST_USUAL_WORKERS = 16


@dataclass(frozen=True)
class RunningServer:
    address: str
    metrics_url: str
    info: ServerInfo
    registry: CollectorRegistry
    front: FrontEnd | Supervisor
    device_lost: asyncio.Future[DeviceLostError]

    async def serve_until(self, stop: asyncio.Future[None]) -> None:
        """Raises if the device is lost, since nothing that it holds can be trusted after that."""
        endings: list[asyncio.Future[Any]] = [stop, lost := self.device_lost]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if lost.done():
            logger.critical("the device is lost", exc_info=lost.result())
            raise InternalError("the device is lost, so the server has stopped")


async def serve(
    settings: Settings, stop: asyncio.Future[None], announce: Callable[[RunningServer], None]
) -> None:
    async with run_server(settings) as server:
        announce(server)
        await server.serve_until(stop)
        logger.info("stopping", extra={"event": "stopping"})


@asynccontextmanager
async def run_server(
    settings: Settings, clock: Callable[[], float] = time.monotonic
) -> AsyncIterator[RunningServer]:
    """Serve for the length of the block. The gRPC port answers only once the model is warm."""
    async with AsyncExitStack() as cleanup:
        # The model may take seconds to load, so whatever else can be wrong is reported before.
        check_device(settings.device)
        if (settings.workers or 1) > 1 and sys.platform != "linux":
            raise ConfigurationError("--workers needs Linux, which alone spreads a port's calls")
        access = Access(settings)
        async with AsyncExitStack() as trial:
            await connect_store(settings, access, trial)
        source = find_model(settings.model, settings.preset)
        cleanup.callback((port := Reservation(settings.host, settings.port)).close)
        metrics = Metrics(CollectorRegistry(), with_store=bool(settings.store))
        metrics.store_up.set(1)
        ProcessCollector(registry=metrics.registry)
        cleanup.callback((monitor := _publish(metrics, settings)).close)

        backend = await asyncio.to_thread(_open_backend, source, settings)
        cleanup.callback(backend.close)
        workers = settings.workers or usual_workers(backend, settings.threads)
        settings = settings.fitted(backend.pool.size, backend.slot_bytes, len(access.owners))
        settings = settings.model_copy(update={"port": port.port, "workers": workers})
        most_bytes = settings.max_message_mb * MEGABYTE
        info = describe(backend, settings.tracking, most_bytes, settings.idle_timeout_s)
        blueprint = Blueprint(settings, access, info, backend.lanes * backend.max_batch, clock)

        front: FrontEnd | Supervisor
        if workers == 1:
            port.close()
            front = await cleanup.enter_async_context(
                run_front_end(
                    blueprint,
                    backend,
                    metrics,
                    threads=settings.threads,
                    observe=metrics.count_batch,
                    ledger=Ledger.private(access.owners),
                )
            )
            lost, monitor.has_room = front.engine.device_lost, front.engine.has_room
            monitor.serving = lambda: True
        else:
            port.open_to_workers()
            front = await cleanup.enter_async_context(Supervisor(blueprint, backend, metrics))
            lost, monitor.has_room = front.device_lost, front.has_room
            monitor.serving, monitor.registry = front.is_serving, front.registry
        address = join_address(settings.host, port.port)
        metrics_url = f"http://{join_address(settings.host, monitor.server_port)}/metrics"
        try:
            yield RunningServer(address, metrics_url, info, monitor.registry, front, lost)
        finally:
            monitor.serving = lambda: False


def usual_workers(backend: Backend, threads: int) -> int:
    # On a CPU the other models take so long that one process keeps up with any number of cores.
    if sys.platform != "linux" or (backend.device == "cpu" and backend.model.family != "fast"):
        return 1
    return min(max(threads // _THREADS_PER_WORKER[backend.device], 1), _MOST_USUAL_WORKERS)


def _publish(metrics: Metrics, settings: Settings) -> Monitor:
    host, port = settings.host, settings.metrics_port
    try:
        return Monitor(host, port, metrics.registry)
    except OSError as error:
        raise cannot_listen(host, port, "--metrics-port", error) from error


def _open_backend(source: ModelSource, settings: Settings) -> Backend:
    try:
        open_backend, tracking = partial(source.open, owns_process=True), settings.tracking
        on_cpu = is_cpu(settings.device)
        backend = open_backend(tracking) if on_cpu else open_fastest(open_backend, tracking)
        backend.warm_up()
    except (GatrackError, ImportError):
        raise
    except Exception as error:
        raise ConfigurationError(
            f"the model failed its warm-up; if memory is short, lower --max-batch or "
            f"--session-memory-mb: {type(error).__name__}: {error}"
        ) from error
    if settings.device == "auto" and backend.device == "cpu" and has_nvidia_gpu():
        logger.warning(
            "this machine has an NVIDIA GPU, but no PyTorch that can use it, so the CPU serves; "
            'install "gatrack[cuda]" and a driver that it supports, or give --device cpu',
            extra={"event": "gpu_unused"},
        )
    return backend
