"""`gatrack track`."""

import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import cast

import click
from tqdm import tqdm

import gatrack
from gatrack.geometry import Box, visible_part
from gatrack.video import Pixels, Video, VideoFrame, list_images
from gatrack_cli.connect import connect, server_options
from gatrack_cli.outputs import VIDEO_SUFFIXES, CsvWriter, VideoWriter, draw, replacing

# For rendering a source that has no frame rate of its own.
_DEFAULT_FRAME_RATE = 30


def parse_box(text: str) -> Box:
    try:
        return Box(*map(float, re.split(r"\s*,\s*|\s+", text.strip("()[] "))))
    except (TypeError, ValueError):
        raise ValueError(f"{text!r} is not X,Y,W,H: four numbers, such as 70,51,107,87") from None


_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command("track")
@click.argument("source", metavar="INPUT")
@click.option(
    "--box",
    "boxes",
    type=parse_box,
    metavar="X,Y,W,H",
    multiple=True,
    required=True,
    help="A target in the first frame, in pixels: left, top, width, height. Repeat for more.",
)
@click.option("--output", type=_OUTPUT, help="Write the CSV here, not to standard output.")
@click.option("--render", type=_OUTPUT, help="Also write a video with the boxes drawn.")
@server_options
def command(
    source: str,
    boxes: Sequence[Box],
    output: Path | None,
    render: Path | None,
    server: str | None,
    model: str | None,
    device: str | None,
) -> None:
    """Follow objects through INPUT: a video, a folder of images, or a camera's number."""
    _check_outputs(source, model, output, render)
    is_camera = source.isdecimal() and not Path(source).exists()
    video = gatrack.open_video(int(source) if is_camera else source)
    first = next(video.frames)
    height, width = first.pixels.shape[:2]
    for box in boxes:
        visible_part(box, width, height)  # Fail before the model loads.

    _interrupt_on_signals()
    with ExitStack() as stack:
        client = stack.enter_context(connect(server, model, device))
        start = gatrack.Frame(first.pixels, 0, first.time_s)
        session = stack.enter_context(client.start_session(start, boxes, live=is_camera))

        file = sys.stdout
        if output:
            file = stack.enter_context(stack.enter_context(replacing(output)).open("w", newline=""))
        rows, movie = CsvWriter(file), None
        if render:
            rate = video.frame_rate or _DEFAULT_FRAME_RATE
            draft = stack.enter_context(replacing(render))
            movie = stack.enter_context(closing(VideoWriter(draft, rate, width, height)))
        # Rows on the terminal are progress enough, and a bar would garble them.
        hidden = output is None and sys.stdout.isatty()
        progress = stack.enter_context(tqdm(total=video.frame_count, unit="frame", disable=hidden))
        if is_camera:
            stack.enter_context(suppress(KeyboardInterrupt))  # A camera has no other end.
        for pixels, result in _follow(session, first, video):
            rows.write(result)
            if movie:
                movie.write(draw(pixels, result), result.frame_id, result.timestamp)
            progress.update(1 + len(result.dropped))


def _follow(
    session: gatrack.Session, first: VideoFrame, video: Video
) -> Iterator[tuple[Pixels, gatrack.Result]]:
    """Each result with the picture that it belongs to."""
    yield first.pixels, session.first_result
    results = session.track(
        gatrack.Frame(frame.pixels, index, frame.time_s)
        for index, frame in enumerate(video.frames, 1)
    )
    for result in results:
        yield cast(Pixels, cast(gatrack.Frame, results.frame).image), result


def _interrupt_on_signals() -> None:
    """Being told to end is treated as Ctrl-C is, so that the outputs are closed and kept."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def _check_outputs(
    source: str, model: str | None, output: Path | None, render: Path | None
) -> None:
    if render and render.suffix.lower() not in VIDEO_SUFFIXES:
        raise click.UsageError(f"--render {render} must end in {', '.join(VIDEO_SUFFIXES)}")
    inputs = [Path(name) for name in (source, model) if name]
    if Path(source).is_dir():
        inputs += list_images(Path(source))
    if output and render and output.resolve() == render.resolve():
        raise click.UsageError(f"--output and --render are both {output}")
    for flag, path in ("--output", output), ("--render", render):
        if path is None:
            continue
        if not path.parent.is_dir():
            raise click.UsageError(f"{flag} {path}: there is no folder {path.parent}")
        if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
            raise click.UsageError(f"{flag} {path} would overwrite an input")
