"""Starting and stopping: ports, the model, health, reflection and metrics."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import grpc
import numpy as np
from grpc_health.v1 import health_pb2
from prometheus_client import CollectorRegistry

from gatrack import ServerInfo
from gatrack.errors import ConfigurationError, GatrackError, InternalError
from gatrack_model.backends.backend import MEGABYTE, Backend
from gatrack_model.backends.devices import check_device, has_nvidia_gpu
from gatrack_model.catalog import ModelSource, describe, find_model
from gatrack_server.engine.batcher import Batcher
from gatrack_server.engine.engine import Engine
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.monitor import Monitor
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.keeper import Keeper
from gatrack_server.sessions.sessions import Sessions
from gatrack_server.transport.access import Access
from gatrack_server.transport.intake import Intake, window_bytes
from gatrack_server.transport.servicer import SERVICE_NAME, TrackerServicer
from gatrack_server.transport.standard import StandardServices

logger = logging.getLogger(__name__)

_DRAIN_DELAY_WITH_STORE_S = 2


@dataclass(frozen=True)
class RunningServer:
    address: str
    metrics_address: str
    info: ServerInfo
    metrics: Metrics
    backend: Backend
    engine: Engine
    keeper: Keeper

    async def serve_until(self, stop: asyncio.Future[None]) -> None:
        """Raises if the device is lost, since nothing that it holds can be trusted after that."""
        endings: list[asyncio.Future[Any]] = [stop, lost := self.engine.device_lost]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if lost.done():
            logger.critical("the device is lost", exc_info=lost.result())
            raise InternalError("the device is lost, so the server has stopped")


@asynccontextmanager
async def run_server(
    settings: Settings, clock: Callable[[], float] = time.monotonic
) -> AsyncIterator[RunningServer]:
    """Serve for the length of the block. The gRPC port answers only once the model is warm."""
    async with AsyncExitStack() as cleanup:
        check_device(settings.device)
        access = Access(settings)
        store = None
        if settings.store:
            from gatrack_server.sessions.store import open_store

            url = settings.store.get_secret_value()
            store = await cleanup.enter_async_context(open_store(settings, url, len(access.owners)))
        source = find_model(settings.model, settings.preset)
        server = grpc.aio.server(
            options=_options(settings), maximum_concurrent_rpcs=settings.max_calls
        )
        address = _listen(server, settings.host, settings.port, access.credentials)
        metrics = Metrics(CollectorRegistry(), with_store=store is not None)
        metrics.store_up.set_function(lambda: store is not None and store.up)
        monitor = _publish(metrics, settings, cleanup)
        metrics_address = join_address(settings.host, monitor.server_port)

        # This may take seconds, so a bad device, file or port is reported before.
        backend = await asyncio.to_thread(_open_backend, source, settings)
        cleanup.callback(backend.close)
        settings = settings.fitted(backend.pool.size, backend.slot_bytes, len(access.owners))
        batcher = cleanup.enter_context(Batcher(backend, settings.threads, metrics.count_batch))
        sessions = Sessions(settings, backend, metrics, clock, access.owners)
        engine = Engine(settings, sessions, backend, batcher, metrics)
        keeper = Keeper(sessions, settings)
        if store:
            from gatrack_server.sessions.shared_keeper import SharedKeeper
            from gatrack_server.sessions.snapshots import Codec

            codec = Codec(backend.model, backend.shapes)
            keeper = SharedKeeper(sessions, settings, store, codec, engine.load, metrics)
        most_bytes = settings.max_message_mb * MEGABYTE
        info = describe(backend, settings.tracking, most_bytes, settings.idle_timeout_s)
        intake = Intake(settings)
        servicer = TrackerServicer(
            info, settings, engine, sessions, keeper, access, intake, metrics
        )
        standard = StandardServices(SERVICE_NAME, intake)
        await standard.health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        server.add_generic_rpc_handlers([servicer.handler(), *standard.handlers()])

        cleanup.callback(asyncio.create_task(_expire(sessions, settings.idle_timeout_s)).cancel)
        await server.start()
        monitor.has_room, monitor.serving = engine.has_room, True
        try:
            yield RunningServer(address, metrics_address, info, metrics, backend, engine, keeper)
        finally:
            monitor.serving, is_lost = False, engine.device_lost.done
            await standard.health.enter_graceful_shutdown()
            # A proxy needs a moment to notice, and until then it would send the streams back here.
            await asyncio.sleep(0 if is_lost() else _drain_delay_s(settings))
            if not is_lost():
                servicer.drain()
            await server.stop(0 if is_lost() else settings.stop_grace_s)
            if is_lost():
                sessions.close()  # Nothing that a lost device holds may be saved.
            await keeper.close()


def _drain_delay_s(settings: Settings) -> float:
    if settings.drain_delay_s is None:
        return _DRAIN_DELAY_WITH_STORE_S if settings.store else 0
    return settings.drain_delay_s


def _options(settings: Settings) -> list[tuple[str, int]]:
    return [
        # With port reuse, a second server would bind silently and get half of the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", settings.max_message_mb * MEGABYTE),
        # gRPC's probe would widen every stream's window to 4 MB or far more, read or not.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", window_bytes(settings)),
        # The probe would also have raised this from 16 kB.
        ("grpc.http2.max_frame_size", MEGABYTE),
        # Pings find clients that have vanished, and the SDK's own pings must be tolerated.
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_timeout_ms", 60_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(
    server: grpc.aio.Server, host: str, port: int, credentials: grpc.ServerCredentials | None
) -> str:
    try:
        # gRPC gives no reason for a failed bind, and takes one bound address of several for
        # success, so a plain socket tries first.
        family, *_, endpoint = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(endpoint, family=family).close()
        if credentials:
            return join_address(host, server.add_secure_port(join_address(host, port), credentials))
        return join_address(host, server.add_insecure_port(join_address(host, port)))
    except (OSError, RuntimeError, UnicodeError) as error:
        raise _cannot_listen(host, port, "--port", error) from error


def _publish(metrics: Metrics, settings: Settings, cleanup: AsyncExitStack) -> Monitor:
    try:
        monitor = Monitor(settings.host, settings.metrics_port, metrics.registry)
    except OSError as error:
        raise _cannot_listen(
            settings.host, settings.metrics_port, "--metrics-port", error
        ) from error
    cleanup.callback(monitor.close)
    return monitor


def _cannot_listen(host: str, port: int, flag: str, error: Exception) -> ConfigurationError:
    reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    return ConfigurationError(
        f"cannot listen on {join_address(host, port)}: {reason}; choose another {flag} or --host"
    )


def _open_backend(source: ModelSource, settings: Settings) -> Backend:
    # The network and the decoders have the cores; another pool of threads would contend for them.
    cv2.setNumThreads(0)
    # Once glibc has freed a block this large, it reuses the memory of smaller ones. Otherwise every
    # decoded frame is mapped afresh, and the page faults cost a tenth of the throughput.
    np.empty(30 * MEGABYTE, np.uint8)
    try:
        backend = source.open(settings.tracking, owns_process=True)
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
            'install "gatrack[cuda]", or give --device cpu',
            extra={"event": "gpu_unused"},
        )
    return backend


async def _expire(sessions: Sessions, idle_timeout_s: float) -> None:
    while True:
        await asyncio.sleep(min(idle_timeout_s / 4, 1))
        sessions.expire_idle()
