"""The options that choose a server, for the commands that track."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import click

import gatrack

Command = TypeVar("Command", bound=Callable[..., Any])


def server_options(command: Command) -> Command:
    for option in (
        click.option("--device", metavar="NAME", help="auto (default), cpu, cuda or cuda:N."),
        click.option(
            "--model",
            metavar="MODEL",
            help="fast (default), accurate, a model file, or a SAM 2.1 folder or hub name.",
        ),
        click.option("--server", metavar="HOST:PORT", help="Use this server, not a private one."),
    ):
        command = option(command)
    return command


@contextmanager
def connect(server: str | None, model: str | None, device: str | None) -> Iterator[gatrack.Client]:
    """A client of `server`, or of a private one that lasts as long as the block."""
    if server is not None and (model or device):
        raise click.UsageError("--model and --device cannot go with --server, which has its own")
    with ExitStack() as stack:
        if server is None:
            from gatrack_server.background import background_server
            from gatrack_server.settings import load_settings

            settings = load_settings(host="127.0.0.1", port=0, model=model, device=device)
            server = stack.enter_context(background_server(settings)).address
        yield stack.enter_context(gatrack.Client(server))
