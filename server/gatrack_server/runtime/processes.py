"""Child processes that report through a pipe each, and end when their parent closes it or dies."""

import asyncio
import multiprocessing
import signal
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from gatrack.errors import GatrackError, InternalError

Job = Callable[[Connection], Coroutine[Any, Any, None]]
"""It must be picklable, and return soon after its pipe is closed."""


def start_process(target: Callable[..., None], *arguments: object) -> BaseProcess:
    context = multiprocessing.get_context("spawn")  # Neither gRPC nor CUDA survives a fork.
    resource_tracker.ensure_running()  # Started later, it would unblock the signals below.
    # A terminal signals the whole group. The child inherits this mask, so only the parent acts.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        (process := context.Process(target=target, args=arguments)).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


@contextmanager
def spawned(jobs: Iterable[Job]) -> Iterator[list[Connection]]:
    with ExitStack() as joins, ExitStack() as closes:
        pipes = []
        for job in jobs:
            ours, theirs = multiprocessing.Pipe()
            pipes.append(closes.enter_context(ours))
            with theirs:
                joins.callback(start_process(_main, job, theirs).join)
        yield pipes


def gather(pipes: list[Connection]) -> list[Any]:
    """The next report of each child. The first error is raised without waiting for the others."""
    reports: dict[Connection, Any] = {}
    while waiting := [pipe for pipe in pipes if pipe not in reports]:
        ready = wait(waiting)
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                reports[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                raise InternalError("a child process ended unexpectedly") from None
            if isinstance(reports[pipe], GatrackError):
                raise reports[pipe]
    return [reports[pipe] for pipe in pipes]


def tell(pipe: Connection, report: object) -> None:
    with suppress(ConnectionError):  # The other end has given up first.
        pipe.send(report)


def readable(pipes: list[Connection]) -> asyncio.Future[None]:
    """Done once any of the pipes has something to read, or is closed at its other end."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()

    def notice() -> None:
        for pipe in pipes:
            loop.remove_reader(pipe)
        if not ready.done():
            ready.set_result(None)

    for pipe in pipes:
        loop.add_reader(pipe, notice)
    return ready


def _main(job: Job, pipe: Connection) -> None:
    try:
        asyncio.run(job(pipe))
    except GatrackError as error:
        tell(pipe, error)
