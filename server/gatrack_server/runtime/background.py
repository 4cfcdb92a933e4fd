"""A server on a thread of the calling process, for commands that need one of their own."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from gatrack_server.runtime.server import RunningServer, run_server
from gatrack_server.runtime.settings import Settings


@contextmanager
def background_server(
    settings: Settings, clock: Callable[[], float] = time.monotonic
) -> Iterator[RunningServer]:
    """Serve for the length of the block, without a metrics port."""
    started: Future[RunningServer] = Future()
    stop: Future[None] = Future()

    async def serve() -> None:
        try:
            async with run_server(settings, publish_metrics=False, clock=clock) as server:
                started.set_result(server)
                await server.serve_until(asyncio.wrap_future(stop))
        except Exception as error:
            # A later failure has been logged, and reaches callers as UNAVAILABLE.
            if not started.done():
                started.set_exception(error)

    thread = threading.Thread(target=partial(asyncio.run, serve()), name="gatrack-server")
    thread.start()
    try:
        yield started.result()
    finally:
        stop.set_result(None)
        thread.join()
