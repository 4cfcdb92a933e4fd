"""Where `track` writes: checked before it starts, and opened together."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, cast

import click

from gatrack import Result
from gatrack.video import IMAGE_SUFFIXES, Pixels, list_images
from gatrack_cli.formats import mask_files
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.outputs import VIDEO_SUFFIXES, VideoWriter, draw
from gatrack_cli.formats.partial import keeping_partial
from gatrack_cli.formats.tables import open_table

# Any other ending, .txt included, gets CSV.
_FORMAT_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".xml": "cvat"}
# For rendering a source that has no frame rate of its own.
_DEFAULT_FRAME_RATE = 30


@dataclass(frozen=True)
class Destinations:
    tables: Sequence[Path]
    """With none, the table goes to standard output."""
    format: str | None
    render: Path | None
    masks: Path | None

    def check(self, inputs: list[Path]) -> None:
        """The source comes first among the inputs."""
        render, masks = self.render, self.masks
        if render and render.suffix.lower() not in VIDEO_SUFFIXES:
            raise click.UsageError(f"--render {render} must end in {', '.join(VIDEO_SUFFIXES)}")
        if masks:
            _check_masks(masks)
        if inputs[0].is_dir():
            inputs = inputs + list_images(inputs[0])
        outputs = [("--output", table) for table in self.tables]
        flags: dict[Path, str] = {}
        for flag, path in *outputs, ("--render", render), ("--masks", masks):
            if path is None:
                continue
            if other := flags.get(path.resolve()):
                raise click.UsageError(f"{other} and {flag} are both {path}")
            flags[path.resolve()] = flag
            if not path.parent.is_dir():
                raise click.UsageError(f"{flag} {path}: there is no folder {path.parent}")
            if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
                raise click.UsageError(f"{flag} {path} would overwrite an input")

    def check_targets(self, clip: Clip) -> None:
        highest = max(map(clip.number, clip.labels), default=0)
        limit = mask_files.MAX_INDEXED_TARGETS
        if self.masks and not mask_files.is_json(self.masks) and highest >= limit:
            raise click.UsageError(
                f"an indexed PNG cannot hold {highest + 1} targets; use a .json file"
            )

    @contextmanager
    def open(
        self, clip: Clip, frame_rate: float | None
    ) -> Iterator[Callable[[Pixels | None, Result], None]]:
        """Takes each result in frame order, with its picture if there is a video to render."""
        origin: Result | None = None

        def write(pixels: Pixels | None, result: Result) -> None:
            nonlocal origin
            for writer in writers:
                writer(result)
            if movie and pixels is not None:
                # The video begins with the first tracked frame, and not with a gap.
                origin = origin or result
                time_s = result.timestamp and result.timestamp - (origin.timestamp or 0)
                index = result.frame_id - origin.frame_id
                movie.write(draw(pixels, result, clip.number), index, time_s)

        with ExitStack() as stack:
            writers, movie = [], None
            for path in self.tables or (None,):
                suffix = path.suffix.lower() if path else ""
                format = self.format or _FORMAT_BY_SUFFIX.get(suffix, "csv")
                file = stack.enter_context(_text_file(path))
                writers.append(stack.enter_context(open_table(format, file, clip)))
            if self.masks:
                is_json = mask_files.is_json(self.masks)
                open_masks = mask_files.coco_file if is_json else mask_files.png_folder
                writers.append(stack.enter_context(open_masks(self.masks, clip)))
            if self.render:
                draft = stack.enter_context(keeping_partial(self.render))
                rate = frame_rate or _DEFAULT_FRAME_RATE
                movie = VideoWriter(draft, rate, clip.width, clip.height)
                stack.enter_context(closing(movie))
            yield write


@contextmanager
def _text_file(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
        yield sys.stdout
        return
    with keeping_partial(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        yield file


def _check_masks(masks: Path) -> None:
    if mask_files.is_json(masks):
        if masks.is_dir():
            raise click.UsageError(f"--masks {masks} is a folder, but its name asks for JSON")
    elif masks.suffix.lower() in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES):
        raise click.UsageError(f"--masks {masks} must be a .json file, or a folder for the PNGs")
    # Pictures from an earlier, longer run would pass for this one's.
    elif masks.exists() and (not masks.is_dir() or any(masks.iterdir())):
        raise click.UsageError(f"--masks {masks} must be a .json file, or a new or empty folder")
