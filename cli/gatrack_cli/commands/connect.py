"""The options that choose a server, for the commands that track."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

import gatrack

Command = TypeVar("Command", bound=Callable[..., Any])

preset_option = click.option(
    "--preset",
    metavar="NAME",
    help="The benchmark whose settings SiamGAT runs with: otb, uav123, got10k or lasot.",
)


def server_options(command: Command) -> Command:
    for option in (
        click.option("--device", metavar="NAME", help="auto (default), cpu, cuda or cuda:N."),
        preset_option,
        click.option(
            "--model",
            metavar="MODEL",
            help="fast (default), accurate, a model file, a checkpoint, or a SAM 2.1 model.",
        ),
        click.option("--server", metavar="HOST:PORT", help="Use this server, not a private one."),
    ):
        command = option(command)
    return command


def credentials() -> dict[str, Any]:
    """For a server that is not private. They are in the environment, which `ps` does not show."""
    token, tls, *files = (
        os.environ.get(f"GATRACK_{name}") or None
        for name in ("TOKEN", "CLIENT_TLS", "CLIENT_CA", "CLIENT_CERT", "CLIENT_KEY")
    )
    if any(files):
        return {"token": token, "tls": gatrack.Tls(*files)}
    return {"token": token, "tls": tls and click.BOOL(tls)}


@contextmanager
def connect(
    server: str | None,
    model: str | None,
    device: str | None,
    preset: str | None = None,
    max_side: int | None = None,
) -> Iterator[gatrack.Client]:
    """A client of `server`, or of a private one that lasts as long as the block."""
    if server is not None and (model or device or preset):
        raise click.UsageError(
            "--model, --preset and --device cannot go with --server, which has its own"
        )
    if server is not None:
        with gatrack.Client(server, max_side=max_side, **credentials()) as client:
            yield client
        return

    from gatrack_server.runtime.background import background_server
    from gatrack_server.runtime.settings import private_settings

    # Its sessions end with the command, and must outlast a camera's outage.
    limits = {"max_message_mb": 2000, "idle_timeout_s": 1e9}
    settings = private_settings(model=model, device=device, preset=preset, **limits)
    # Within one machine, raw pixels are quicker than JPEG, and lose nothing.
    with (
        background_server(settings) as private,
        gatrack.Client(private.address, jpeg_quality=None, resume_s=0, max_side=max_side) as client,
    ):
        yield client
