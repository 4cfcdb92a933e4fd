"""`gatrack serve`."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import Any

import click

from gatrack.errors import GatrackError
from gatrack_server.runtime.logs import configure_logging
from gatrack_server.runtime.server import RunningServer, serve
from gatrack_server.runtime.settings import Settings, load_settings

logger = logging.getLogger("gatrack")


def _options() -> list[click.Parameter]:
    options: list[click.Parameter] = []
    for name, field in Settings.model_fields.items():
        flag = name.replace("_", "-")
        notes = f"GATRACK_{name.upper()}"
        if isinstance(field.default, int | float | str):
            notes += f"; default: {field.default}"
        declaration = (
            f"--{flag}/--no-{flag}" if field.annotation in (bool, bool | None) else f"--{flag}"
        )
        numeric = field.annotation in (int, float, int | None, float | None)
        metavar = "NUMBER" if numeric else "FILE" if field.annotation == Path | None else "TEXT"
        described = f"{field.description} [{notes}]"
        options.append(click.Option([declaration], default=None, metavar=metavar, help=described))
    return options


@click.command("serve", params=_options(), context_settings={"allow_extra_args": True})
@click.pass_context
def command(context: click.Context, /, **flags: Any) -> None:
    """Run the gRPC server until SIGTERM or Ctrl-C. Flags override their variables."""
    if context.args:  # Click would quote them, and one may be a token.
        raise click.UsageError("serve takes only flags; quote a value that has a space in it")
    settings = load_settings(**flags)
    configure_logging(settings)
    try:
        asyncio.run(_serve(settings))
    except GatrackError as error:
        if settings.log_format != "json":
            raise
        logger.error("%s", error, extra={"event": "failed"})
        context.exit(1)


async def _serve(settings: Settings) -> None:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()

    def request_stop() -> None:
        if not stop.done():
            stop.set_result(None)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, request_stop)
    await serve(settings, stop, _announce)


def _announce(server: RunningServer) -> None:
    facts = {"model": server.info.model, "device": server.info.device}
    facts |= {"address": server.address, "metrics_url": server.metrics_url}
    logger.info(
        "serving %s on %s at %s, with metrics at %s",
        *facts.values(),
        extra={"event": "serving"} | facts,
    )
