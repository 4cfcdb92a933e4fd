"""All that stands before the backend: gRPC, sessions, decoding and tracking.

A server has one front end in its own process, or one in each of its workers.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import cv2
import grpc
import numpy as np
from grpc_health.v1 import health_pb2

from gatrack import ServerInfo
from gatrack_model.backends.backend import MEGABYTE, Backend
from gatrack_server.engine.batcher import Batcher, Observer
from gatrack_server.engine.capacity import Loads
from gatrack_server.engine.engine import Engine
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.ports import cannot_listen, join_address
from gatrack_server.runtime.settings import Settings
from gatrack_server.sessions.keeper import Keeper
from gatrack_server.sessions.sessions import Sessions
from gatrack_server.sessions.shares import Ledger
from gatrack_server.transport.access import Access
from gatrack_server.transport.intake import Intake, window_bytes
from gatrack_server.transport.servicer import SERVICE_NAME, TrackerServicer
from gatrack_server.transport.standard import StandardServices

if TYPE_CHECKING:
    from gatrack_server.sessions.store import Store

_FRAMES_PER_THREAD = 4
# Beyond so many cores, a process is limited by the Python that it runs one thread at a time.
_USABLE_THREADS = {"cpu": 8, "cuda": 4}


class Blueprint(NamedTuple):
    """What all of a server's front ends have in common."""

    settings: Settings
    access: Access
    info: ServerInfo
    device_targets: int
    """How many fill the device."""
    clock: Callable[[], float]


@dataclass(frozen=True)
class FrontEnd:
    engine: Engine
    sessions: Sessions
    keeper: Keeper


@asynccontextmanager
async def run_front_end(
    blueprint: Blueprint,
    backend: Backend,
    metrics: Metrics,
    *,
    threads: int,
    observe: Observer,
    ledger: Ledger,
    new_keeper: Callable[[Sessions, Settings], Keeper] = Keeper,
) -> AsyncIterator[FrontEnd]:
    """Take calls for the length of the block, then drain. `new_keeper` is for lack of a store."""
    settings, access, info, device_targets, clock = blueprint
    _tune_process()
    async with AsyncExitStack() as cleanup:
        store = await connect_store(settings, access, cleanup)
        batcher = cleanup.enter_context(Batcher(backend, threads, observe))
        sessions = Sessions(settings, backend, metrics, clock, ledger)
        workers = settings.workers or 1
        cores = min(max(settings.threads // workers, 1), _USABLE_THREADS[backend.device])
        load = Loads(_FRAMES_PER_THREAD * cores, device_targets, workers)
        engine = Engine(settings, sessions, backend, batcher, load, metrics)
        if store:
            from gatrack_server.sessions.shared_keeper import SharedKeeper
            from gatrack_server.sessions.snapshots import Codec

            codec = Codec(backend.model, backend.shapes)
            keeper: Keeper = SharedKeeper(sessions, settings, store, codec, load, metrics)
            metrics.store_up.set_function(lambda: store.up)
        else:
            keeper = new_keeper(sessions, settings)

        intake = Intake(settings)
        servicer = TrackerServicer(
            info, settings, engine, sessions, keeper, access, intake, metrics
        )
        standard = StandardServices(SERVICE_NAME, intake)
        await standard.health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        server = _listen(settings, access.credentials)
        server.add_generic_rpc_handlers([servicer.handler(), *standard.handlers()])
        cleanup.callback(asyncio.create_task(_expire(sessions, settings.idle_timeout_s)).cancel)
        await server.start()
        metrics.workers.set(1)
        try:
            yield FrontEnd(engine, sessions, keeper)
        finally:
            is_lost = engine.device_lost.done
            await standard.health.enter_graceful_shutdown()
            # A proxy needs a moment to notice, and until then it would send the streams back here.
            await asyncio.sleep(0 if is_lost() else settings.drain_s)
            if not is_lost():
                servicer.drain()
            await server.stop(0 if is_lost() else settings.stop_grace_s)
            if is_lost():
                sessions.close()  # Nothing that a lost device holds may be saved.
            await keeper.close()


async def connect_store(
    settings: Settings, access: Access, cleanup: AsyncExitStack
) -> "Store | None":
    if not settings.store:
        return None
    from gatrack_server.sessions.store import open_store

    url = settings.store.get_secret_value()
    return await cleanup.enter_async_context(open_store(settings, url, len(access.owners)))


def _tune_process() -> None:
    # The network and the decoders have the cores; another pool of threads would contend for them.
    cv2.setNumThreads(0)
    # Once glibc has freed a block this large, it reuses the memory of smaller ones. Otherwise every
    # decoded frame is mapped afresh, and the page faults cost a tenth of the throughput.
    np.empty(30 * MEGABYTE, np.uint8)


def _listen(settings: Settings, credentials: grpc.ServerCredentials | None) -> grpc.aio.Server:
    options = [
        ("grpc.so_reuseport", int(settings.workers != 1)),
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
    server = grpc.aio.server(options=options, maximum_concurrent_rpcs=settings.max_calls)
    address = join_address(settings.host, settings.port)
    try:
        if credentials:
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise cannot_listen(settings.host, settings.port, "--port", error) from error
    return server


async def _expire(sessions: Sessions, idle_timeout_s: float) -> None:
    while True:
        await asyncio.sleep(min(idle_timeout_s / 4, 1))
        sessions.expire_idle()
