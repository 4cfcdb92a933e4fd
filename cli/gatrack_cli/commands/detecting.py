"""The options for a file of detections, which `track` and `eval` share."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from gatrack import Result
from gatrack._frames import DEFAULT_FORGET_AFTER_FRAMES, DEFAULT_MIN_START_SCORE
from gatrack_cli.commands.connect import Command
from gatrack_model.formats.detection_file import DetectionFile


@dataclass(frozen=True)
class Detecting:
    detect_every: int | None
    score_range: tuple[float, float] | None
    forget_after_frames: int
    min_start_score: float
    flags: list[str]
    """The options that were given."""

    @property
    def settings(self) -> dict[str, Any]:
        """For `start_session`."""
        return {name: getattr(self, name) for name in ("forget_after_frames", "min_start_score")}

    @contextmanager
    def open(self, path: Path) -> Iterator[DetectionFile]:
        with closing(DetectionFile(path, self.detect_every, self.score_range)) as file:
            yield file


class Room:
    """Counts the detections that started no target, since the session was full."""

    def __init__(self) -> None:
        self.unstarted = 0

    def watch(self, result: Result) -> None:
        if result.unstarted and not self.unstarted:
            click.echo(
                f"Frame {result.frame_id} has more objects than there is room for beside "
                f"{len(result.targets)} targets. Raise GATRACK_MAX_TARGETS_PER_SESSION and "
                "GATRACK_MAX_TARGETS where the tracking runs, or lower --forget-after-frames.",
                err=True,
            )
        self.unstarted += result.unstarted

    def close(self) -> None:
        if self.unstarted:
            click.echo(f"Detections that found no room: {self.unstarted:,}", err=True)


def print_notes(file: DetectionFile) -> None:
    while file.notes:
        click.echo(file.notes.pop(0), err=True)


def parse_score_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
        if 0 < high - low < math.inf:
            return low, high
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not LOW,HIGH: two rising numbers, such as 0,100")


def detection_options(command: Command) -> Command:
    """The command is given them as one argument, `detecting`."""

    @click.option(
        "--detect-every",
        type=click.IntRange(1, 2**31),
        metavar="N",
        help="Use only the detections of frames 0, N, 2N and so on, and track in between.",
    )
    @click.option(
        "--score-range",
        type=parse_score_range,
        metavar="LOW,HIGH",
        help="For detections that are not scored from 0 to 1: the scores that mean 0 and 1.",
    )
    @click.option(
        "--forget-after-frames",
        type=click.IntRange(0, 2**32 - 1),
        default=DEFAULT_FORGET_AFTER_FRAMES,
        metavar="N",
        help=f"End a detected target that is hidden for longer: {DEFAULT_FORGET_AFTER_FRAMES} "
        "by default.",
    )
    @click.option(
        "--min-start-score",
        type=click.FloatRange(0, 1),
        default=DEFAULT_MIN_START_SCORE,
        metavar="SCORE",
        help=f"A weaker detection starts no target: {DEFAULT_MIN_START_SCORE} by default.",
    )
    @wraps(command)
    def gathering(**given: Any) -> Any:
        values = {field.name: given.pop(field.name) for field in fields(Detecting)[:-1]}
        source = click.get_current_context().get_parameter_source
        flags = [f"--{n.replace('_', '-')}" for n in values if source(n) != ParameterSource.DEFAULT]
        return command(**given, detecting=Detecting(**values, flags=flags))

    return cast(Command, gathering)
