"""Starting and stopping: ports, the model, health, reflection and metrics."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

import gatrack
from gatrack.errors import ConfigurationError, InternalError
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.backends.devices import check_device, choose_device
from gatrack_model.catalog import ModelSource, find_model
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.monitor import Monitor
from gatrack_server.runtime.settings import MEGABYTE, Settings
from gatrack_server.transport.access import Access

if TYPE_CHECKING:
    from gatrack_server.engine.engine import Engine
    from gatrack_server.runner import Runner
    from gatrack_server.sessions.keeper import Keeper
    from gatrack_server.sessions.sessions import Sessions

logger = logging.getLogger(__name__)

# Beside a stream for each session: calls that start, describe or end one, and health checks.
_OTHER_CALLS = 1024
_DRAIN_DELAY_WITH_STORE_S = 2


@dataclass(frozen=True)
class RunningServer:
    address: str
    metrics_address: str | None
    info: pb.GetInfoResponse
    metrics: Metrics
    engine: "Engine"
    keeper: "Keeper"
    _device: asyncio.Task[None]

    async def serve_until(self, stop: asyncio.Future[None]) -> None:
        """Raises if the device fails, since nothing that it holds can be trusted after that."""
        await asyncio.wait([stop, self._device], return_when=asyncio.FIRST_COMPLETED)
        if self._device.done():
            logger.critical("the device failed", exc_info=self._device.exception())
            raise InternalError("the device failed, so the server has stopped")


@asynccontextmanager
async def run_server(
    settings: Settings, *, publish_metrics: bool = True, clock: Callable[[], float] = time.monotonic
) -> AsyncIterator[RunningServer]:
    """Serve for the length of the block. The gRPC port answers only once the model is warm."""
    async with AsyncExitStack() as cleanup:
        check_device(settings.device)
        access = Access(settings)
        store = None
        if settings.store:
            from gatrack_server.sessions.store import open_store

            url = settings.store.get_secret_value()
            store = await cleanup.enter_async_context(open_store(settings, url))
        source = find_model(settings.model, settings.preset)
        most_calls = 2 * settings.max_sessions + _OTHER_CALLS
        server = grpc.aio.server(options=_options(settings), maximum_concurrent_rpcs=most_calls)
        address = _listen(server, settings.host, settings.port, access.credentials)
        metrics = Metrics(CollectorRegistry(), with_store=store is not None)
        metrics.store_up.set_function(lambda: store is not None and store.up)
        monitor = _publish(metrics, settings, cleanup) if publish_metrics else None
        metrics_address = join_address(settings.host, monitor.server_port) if monitor else None

        # These load torch, which takes a second; a bad device, file or port is reported before.
        from gatrack_server.device import Device
        from gatrack_server.engine.engine import Engine
        from gatrack_server.sessions.keeper import Keeper
        from gatrack_server.sessions.sessions import Sessions
        from gatrack_server.transport.servicer import SERVICE_NAME, TrackerServicer

        thread = cleanup.enter_context(ThreadPoolExecutor(1, "gatrack-device"))
        decoders = cleanup.enter_context(ThreadPoolExecutor(settings.threads + 1, "gatrack-decode"))
        runner = await asyncio.wrap_future(thread.submit(_build_runner, source, settings))
        settings = settings.fitted(runner.slots, runner.state_bytes)
        # CUDA's state belongs to the thread that set it up, so a single lane keeps that one.
        if runner.model.lanes > 1:
            thread = cleanup.enter_context(ThreadPoolExecutor(runner.model.lanes, "gatrack-lane"))
        device = Device(runner, thread, metrics)
        sessions = Sessions(settings, device, metrics, clock)
        info = _describe(source, runner, settings)
        engine = Engine(settings, info, sessions, device, decoders, metrics)
        keeper = Keeper(sessions, settings)
        if store:
            from gatrack_server.sessions.shared_keeper import SharedKeeper
            from gatrack_server.sessions.snapshots import Codec

            codec = Codec(info.model, runner.state_shapes)
            keeper = SharedKeeper(sessions, settings, store, codec, engine.load, metrics)
        servicer = TrackerServicer(info, engine, sessions, keeper, access, metrics)
        checker = health.aio.HealthServicer()
        await checker.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        server.add_generic_rpc_handlers([servicer.handler()])
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
        services = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)

        device_task = asyncio.create_task(device.run())
        cleanup.callback(device_task.cancel)
        cleanup.callback(asyncio.create_task(_expire(sessions, settings.idle_timeout_s)).cancel)
        await server.start()
        if monitor:
            monitor.has_room = engine.has_room
            monitor.serving = True
        try:
            yield RunningServer(
                address, metrics_address, info, metrics, engine, keeper, device_task
            )
        finally:
            if monitor:
                monitor.serving = False
            await checker.enter_graceful_shutdown()
            # A proxy needs a moment to notice, and until then it would send the streams back here.
            await asyncio.sleep(0 if device_task.done() else _drain_delay_s(settings))
            if not device_task.done():
                servicer.drain()
            await server.stop(0 if device_task.done() else settings.stop_grace_s)
            if device_task.done():
                sessions.close()  # Nothing that a failed device holds may be saved.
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


def _build_runner(source: ModelSource, settings: Settings) -> "Runner":
    import cv2
    import numpy as np

    from gatrack_server.runner import Runner

    device = choose_device(settings.device)
    on_cuda = device.type == "cuda"
    # The model and the decoders have the cores; another pool of threads would contend for them.
    cv2.setNumThreads(0)
    # Once glibc has freed a block this large, it reuses the memory of smaller ones. Otherwise every
    # decoded frame is mapped afresh, and the page faults double the cost of decoding.
    np.empty(30 * MEGABYTE, np.uint8)
    model = source.load(device, settings.threads, settings.half_precision)
    return Runner(
        model,
        settings.max_targets,
        settings.max_batch or (64 if on_cuda else 4 * settings.threads // model.lanes),
        cache_bytes=settings.session_memory_mb * MEGABYTE,
        fixed_shapes=on_cuda and settings.cuda_graphs,
    )


def _describe(source: ModelSource, runner: "Runner", settings: Settings) -> pb.GetInfoResponse:
    model = runner.model
    return pb.GetInfoResponse(
        version=gatrack.__version__,
        device=model.device.type,
        model=pb.ModelInfo(
            name=source.name,
            digest=source.digest,
            reports_loss=model.reports_loss,
            masks=model.masks,
            point_starts=model.point_starts,
        ),
        limits=pb.Limits(
            max_frame_pixels=settings.max_frame_pixels,
            max_message_bytes=settings.max_message_mb * MEGABYTE,
            max_targets_per_session=settings.max_targets_per_session,
            max_targets=settings.max_targets,
            max_sessions=settings.max_sessions,
            idle_timeout_seconds=settings.idle_timeout_s,
        ),
    )


async def _expire(sessions: "Sessions", idle_timeout_s: float) -> None:
    while True:
        await asyncio.sleep(min(idle_timeout_s / 4, 1))
        sessions.expire_idle()
