"""`gatrack demo`."""

import shlex
import sys
from contextlib import closing
from pathlib import Path

import click

from gatrack_cli.commands import track
from gatrack_cli.commands.demo_clip import FRAME_RATE, HEIGHT, WIDTH, generate_clip
from gatrack_cli.formats.outputs import VideoWriter


@click.command("demo")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="gatrack-demo")
@click.pass_context
def command(context: click.Context, folder: Path) -> None:
    """Track two objects in a generated clip, and show the result.

    Writes clip.mp4, boxes.csv and tracked.mp4 to FOLDER, by default gatrack-demo.
    """
    folder.mkdir(parents=True, exist_ok=True)
    clip, table, rendered = (folder / name for name in ("clip.mp4", "boxes.csv", "tracked.mp4"))
    arguments = [str(clip), "--output", str(table), "--render", str(rendered)]
    with closing(VideoWriter(clip, FRAME_RATE, WIDTH, HEIGHT)) as movie:
        for index, (pixels, boxes) in enumerate(generate_clip()):
            movie.write(pixels, index)
            if index == 0:
                arguments += [f"--box={','.join(map(str, box))}" for box in boxes.values()]
    click.echo(f"Running: gatrack track {shlex.join(arguments)}", err=True)
    track.command.invoke(track.command.make_context("track", arguments, context))
    click.echo(f"The boxes are in {table}, and drawn in {rendered}")
    if sys.stdout.isatty():
        click.launch(str(rendered))
