"""`gatrack track`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import click
from tqdm.contrib.logging import logging_redirect_tqdm

import gatrack
from gatrack import Box, RunLengths
from gatrack._session.reading import ReadingSession
from gatrack.errors import FileError
from gatrack.video import Video, VideoFrame, is_address
from gatrack_cli.commands.connect import AnyClient, connect, server_options
from gatrack_cli.commands.detecting import Detecting, Room, detection_options, print_notes
from gatrack_cli.commands.following import Names, follow, in_frame_order
from gatrack_cli.commands.interrupts import Interrupts
from gatrack_cli.commands.marks import checked_marks, parse_box, parse_points, read_masks
from gatrack_cli.commands.pictures import Pictures, image_of
from gatrack_cli.commands.progress import Progress
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.destinations import Destinations
from gatrack_cli.formats.keyframes import Keyframes, read_keyframes
from gatrack_cli.formats.tables import SUFFIXES

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_FRAME = click.IntRange(min=0)


@click.command("track")
@click.argument("source", metavar="INPUT")
@click.option(
    "--box",
    "boxes",
    type=parse_box,
    metavar="X,Y,W,H",
    multiple=True,
    help="A target in the first frame, in pixels: left, top, width, height. Repeat for more.",
)
@click.option(
    "--point",
    "clicks",
    type=parse_points,
    metavar="X,Y",
    multiple=True,
    help="A target by a click on it, or by several: 120,80/140,95/not:200,90. Repeat for more.",
)
@click.option(
    "--start-mask",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A PNG of the first frame's size, with one colour for each target on black.",
)
@click.option(
    "--keyframes",
    "keyframe_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A CSV of frame,target,x,y,width,height,label rows that add, correct and remove targets; "
    "or CVAT's video XML.",
)
@click.option(
    "--detections",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A detector's boxes, which start and continue targets. Each line is "
    "frame,id,left,top,width,height,score, with frames from 1, as in MOTChallenge.",
)
@detection_options
@click.option("--start", type=_FRAME, metavar="N", help="The lowest frame to track, from 0.")
@click.option("--end", type=_FRAME, metavar="N", help="The highest frame to track.")
@click.option("--reverse", is_flag=True, help="Track from the highest frame back to the lowest.")
@click.option(
    "--output",
    "tables",
    type=_OUTPUT,
    multiple=True,
    help="Write here, not to standard output: .jsonl, .xml for CVAT, or CSV. Repeat for more.",
)
@click.option("--format", type=click.Choice(SUFFIXES), help="Write this, whatever the ending.")
@click.option("--render", type=_OUTPUT, help="Also write a video with the boxes and masks drawn.")
@click.option(
    "--masks",
    type=click.Path(writable=True, path_type=Path),
    help="Also write masks: to a .json file in COCO format, or to a new folder as indexed PNGs.",
)
@click.option(
    "--max-side",
    type=click.IntRange(min=1),
    metavar="PIXELS",
    help="Shrink larger frames before sending them. Boxes stay in the original pixels.",
)
@click.option(
    "--reconnect",
    "reconnect_s",
    type=click.FloatRange(min=0),
    default=60,
    metavar="SECONDS",
    help="How long to wait for a camera or stream that broke off: 60 by default, or inf.",
)
@server_options
def command(
    source: str,
    boxes: Sequence[Box],
    clicks: Sequence[gatrack.Points],
    start_mask: Path | None,
    keyframe_file: Path | None,
    detections: Path | None,
    detecting: Detecting,
    start: int | None,
    end: int | None,
    reverse: bool,
    tables: Sequence[Path],
    format: str | None,
    render: Path | None,
    masks: Path | None,
    max_side: int | None,
    reconnect_s: float,
    server: str | None,
    model: str | None,
    device: str | None,
    preset: str | None,
) -> None:
    """Follow objects through INPUT.

    INPUT is a video, a folder of images, a camera's number, a stream's address, or - for a pipe.
    Points and masks need --model accurate.
    """
    if not (boxes or clicks or start_mask or keyframe_file or detections):
        raise click.UsageError(
            "mark a target with --box, --point, --start-mask or --keyframes, or give --detections"
        )
    if detecting.flags and not detections:
        raise click.UsageError(f"{detecting.flags[0]} needs --detections")
    destinations = Destinations(tables, format, render, masks)
    inputs = source, model, start_mask, keyframe_file, detections
    destinations.check([Path(name) for name in inputs if name])
    regions = [RunLengths.encode(mask) for mask in read_masks(start_mask)] if start_mask else []
    names = [str(number) for number in range(len(boxes) + len(clicks) + len(regions))]
    keyframes = read_keyframes(keyframe_file, names) if keyframe_file else Keyframes()
    start, end = _span(start, end, reverse, [] if names or detections else keyframes.marked_frames)
    is_camera = source.isdecimal() and not Path(source).exists()

    def reopen(start: int, end: int | None, reverse: bool = False) -> Video:
        opened = int(source) if is_camera else source
        return gatrack.open_video(
            opened, start=start, end=end, reverse=reverse, reconnect_s=reconnect_s
        )

    def connected() -> AnyClient:
        client = connect(server, model, device, preset, max_side)
        stack.callback(client.close)
        return client

    interrupts, frame_count = Interrupts(), None
    with ExitStack() as stack:
        found = stack.enter_context(detecting.open(detections)) if detections else None
        # A live target moves on while a model loads. With a file, bad input is named first.
        is_piped = source == "-" or Path(source).is_fifo()
        client = connected() if is_camera or is_piped or is_address(source) else None
        as_packets = bool(server and not max_side and (not client or client.info().packets))
        again = None if is_piped else partial(reopen, end=end)
        pictures = Pictures(reopen(start, end, reverse), start, again, as_packets)
        video, first, (width, height) = pictures.video, pictures.first, pictures.size
        marks = dict(zip(names, checked_marks(boxes, clicks, regions, width, height), strict=True))
        keyframes.fit(width, height, video.stored_size)
        if video.live and any(keyframes.boxes):
            raise click.UsageError("a live source drops frames, so only frame 0 can be a keyframe")
        if found:
            if video.live:
                raise click.UsageError("a live source drops frames, so --detections cannot fit it")
            found.fit(width, height)
            print_notes(found)
        for name, box in keyframes.boxes.get(first.index, {}).items():
            if name in marks:
                raise click.UsageError(
                    f"target {name} is marked in frame {first.index} both on the command line "
                    f"and in {keyframe_file}"
                )
            marks |= {name: box} if box else {}
        clip = Clip(video.name, width, height, labels=dict.fromkeys(names, "") | keyframes.labels)
        clip.stored_size, clip.detected_labels = video.stored_size, found.labels if found else []
        destinations.check_targets(clip)

        client, ids = client or connected(), Names(clip if found else None)

        def begin(first: VideoFrame | gatrack.Packet) -> ReadingSession:
            detected = found.at(first.index) if found else None
            return client.start_session(
                gatrack.Frame(image_of(first), first.index, first.time_s, detections=detected),
                {ids.sent(name): mark for name, mark in marks.items()},
                live=video.live,
                masks=bool(masks or (render and info.masks)),
                **detecting.settings,
            )

        info = client.info()
        session = stack.enter_context(pictures.begin(begin, info.packets))
        interrupts.hold()
        write = stack.enter_context(destinations.open(clip, video.frame_rate))
        stack.callback(lambda: setattr(clip, "frame_count", pictures.video.frame_count))
        room = stack.enter_context(closing(Room()))
        # Rows on the terminal are progress enough, and a bar would garble them.
        hidden = not (tables or reverse) and sys.stdout.isatty()
        progress = stack.enter_context(closing(Progress(video, start, end, hidden)))
        if video.live:
            stack.enter_context(suppress(KeyboardInterrupt))  # It has no other end.
            stack.enter_context(logging_redirect_tqdm())
        how = {"renders": bool(render), "reverse": reverse}
        tracked = progress.watch(
            follow(session, pictures, keyframes, found, ids, interrupts, **how)
        )
        if reverse:
            tracked = in_frame_order(tracked, reopen if render else None)
        for pixels, result in tracked:
            room.watch(result)
            write(pixels, result)
        frame_count = pictures.video.frame_count
        if found and frame_count:
            found.note_end(frame_count)
    if found:
        print_notes(found)
    _report_unused(keyframes, progress.frames, frame_count)


def _span(
    start: int | None, end: int | None, reverse: bool, marked: list[int]
) -> tuple[int, int | None]:
    """Where keyframes are the only marks, tracking begins at the first that it would meet."""
    if end is not None and (start or 0) > end:
        raise click.UsageError(f"--start {start} is after --end {end}, even with --reverse")
    inside = [frame for frame in marked if (start or 0) <= frame and (end is None or frame <= end)]
    if marked and not inside:
        raise click.UsageError("no keyframe with a box lies between --start and --end")
    if not inside:
        return start or 0, end
    return (start or 0, inside[-1]) if reverse else (inside[0], end)


def _report_unused(keyframes: Keyframes, tracked: range, frame_count: int | None) -> None:
    unused = [frame for frame in keyframes.marked_frames if frame not in tracked]
    if unused and frame_count and unused[-1] >= frame_count:
        raise FileError(
            f"{keyframes.path} marks frame {unused[-1]}, but the last is {frame_count - 1}; "
            "the other frames are tracked and written"
        )
    if unused:
        click.echo(
            f"Keyframes outside frames {tracked[0]} to {tracked[-1]} were not used: "
            f"{len(unused)}, the first at frame {unused[0]}",
            err=True,
        )
