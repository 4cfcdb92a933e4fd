"""The options that choose between this process and a server, for the commands that track."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

import gatrack
from gatrack._local import like_a_server

AnyClient = gatrack.Client | gatrack.LocalClient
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
        click.option("--server", metavar="HOST:PORT", help="Track on this server, not here."),
    ):
        command = option(command)
    return command


def credentials() -> dict[str, Any]:
    """They are in the environment, which `ps` does not show."""
    token, tls, *files = (
        os.environ.get(f"GATRACK_{name}") or None
        for name in ("TOKEN", "CLIENT_TLS", "CLIENT_CA", "CLIENT_CERT", "CLIENT_KEY")
    )
    if any(files):
        return {"token": token, "tls": gatrack.Tls(*files)}
    return {"token": token, "tls": tls and click.BOOL(tls)}


def connect(
    server: str | None,
    model: str | None,
    device: str | None,
    preset: str | None = None,
    max_side: int | None = None,
) -> AnyClient:
    """A client of `server`, or without one, of this process."""
    if server is not None and (model or device or preset):
        raise click.UsageError(
            "--model, --preset and --device cannot go with --server, which has its own"
        )
    if server is not None:
        return gatrack.Client(server, max_side=max_side, **credentials())
    return like_a_server(max_side, model=model, device=device, preset=preset)
