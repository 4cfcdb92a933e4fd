"""The command: its options, its socket and its web server."""

import html
import os
import secrets
import socket
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import click
import platformdirs
import uvicorn

from gatrack_cli.commands.connect import connect, server_options
from gatrack_cli.ui.app import create_app
from gatrack_cli.ui.library import Library

_HOST = "127.0.0.1"
_USUAL_PORT = 8750


@click.command("ui")
@click.argument("video", type=click.Path(exists=True, path_type=Path), required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The page's port on loopback. By default {_USUAL_PORT}, or any free one if that is busy.",
)
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the projects and the decoded frames here, not in your data and cache folders.",
)
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@server_options
def command(
    video: Path | None,
    port: int | None,
    folder: Path | None,
    no_browser: bool,
    server: str | None,
    model: str | None,
    device: str | None,
    preset: str | None,
) -> None:
    """Mark, track, correct and export objects in a local web page.

    VIDEO is a video or a folder of images. Without it, choose a video in the page.
    """
    projects = (folder or platformdirs.user_data_path("gatrack")) / "projects"
    cache = (folder or platformdirs.user_cache_path("gatrack")) / "frames"
    with (
        _listen(port) as listener,
        connect(server, model, device, preset) as client,
        closing(Library(projects, cache, client)) as library,
        tempfile.TemporaryDirectory(prefix="gatrack-ui-") as private,
    ):
        port, token = listener.getsockname()[1], secrets.token_hex(24)
        app = create_app(library, port, token)
        url = f"http://{_HOST}:{port}/?token={token}" + (f"#{library.add(video)}" if video else "")
        click.echo(f"The page is at {url}\nWork is saved as you go, in {projects}. Ctrl-C stops.")
        if sys.stdout.isatty() and not no_browser:
            _launch(url, Path(private))
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _launch(url: str, private: Path) -> None:
    """Other users can read a browser's command line, so it names a file that leads to `url`."""
    page = private / "open.html"
    page.write_text(
        f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">'
    )
    click.launch(str(page))


def _listen(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server((_HOST, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = os.strerror(error.errno or 0)
        raise click.ClickException(f"cannot listen on port {port}: {reason}") from error
    # Connections inherit this. Without it, each small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
