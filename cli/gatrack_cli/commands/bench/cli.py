"""The command: which loads to try, on which servers."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

import click

import gatrack
from gatrack._private_server import PrivateServer
from gatrack.geometry import FrameSize
from gatrack_cli.commands.bench import footage, meters, report
from gatrack_cli.commands.bench.load import Endpoint, Load
from gatrack_cli.commands.bench.trial import run_trial
from gatrack_cli.commands.connect import Command, credentials
from gatrack_cli.commands.marks import parse_box

_GENERATED_SIZE = FrameSize(1280, 720)
_MAX_SIDE = 8192


def _size(text: str) -> FrameSize:
    match = re.fullmatch(r"(\d+) *[x×] *(\d+)", text.lower())  # noqa: RUF001
    if not match or not all(0 < int(side) <= _MAX_SIDE for side in match.groups()):
        raise ValueError(f"{text!r} is not a size such as 1280x720, with sides up to {_MAX_SIDE}")
    return FrameSize(*map(int, match.groups()))


def _within(kind: type[int | float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= (number := kind(text)) <= most:
                return number
        whole = "whole " if kind is int else ""
        raise ValueError(f"{text!r} is not a {whole}number from {least:g} to {most:g}")

    return parse


def _sweep(
    flag: str, parse: Callable[[str], Any], metavar: str, description: str
) -> Callable[[Command], Command]:
    """An option that takes several values, by commas or by being repeated."""
    return click.option(
        flag,
        type=lambda text: [parse(part.strip()) for part in text.split(",")],
        multiple=True,
        callback=lambda _context, _option, lists: [value for each in lists for value in each],
        metavar=f"{metavar},...",
        help=description,
    )


@click.command("bench")
@_sweep("--sessions", _within(int, 1, 100_000), "N", "Streams at once. By default 1,4,16.")
@_sweep("--targets", _within(int, 1, 10_000), "N", "Targets in each. By default 1, or each --box.")
@_sweep("--size", _size, "WxH", "The frames' size. By default 1280x720, or that of --input.")
@_sweep(
    "--rate",
    _within(float, 0.01, 1000),
    "FPS",
    "Frames a second in each stream. By default, each sends as soon as it has an answer.",
)
@click.option(
    "--seconds", type=_within(float, 0.1, 3600), default="5", metavar="S", help="For each load (5)."
)
@click.option(
    "--input",
    "source",
    type=click.Path(exists=True, path_type=Path),
    help="Send the start of this video or folder of images, not a generated clip.",
)
@click.option(
    "--box", "boxes", type=parse_box, metavar="X,Y,W,H", multiple=True, help="A target in --input."
)
@click.option("--packets", is_flag=True, help="Send H.264, as a camera does, and not JPEGs.")
@click.option("--server", "servers", metavar="HOST:PORT", multiple=True, help="Repeat for more.")
@click.option("--metrics", metavar="URL", multiple=True, help="One for each --server.")
@click.option("--model", metavar="MODEL", help="For the private server used without --server.")
@click.option("--device", metavar="NAME", help="auto (default), cpu, cuda or cuda:N.")
@click.option("--workers", type=int, metavar="N", help="The private server's, as in serve.")
@click.option(
    "--senders",
    type=click.IntRange(1, 256),
    metavar="N",
    help="Sending processes for each server. By default, one per 4 cores.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; the table goes to stderr.")
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="A .png, .svg or .pdf"
)
def command(
    sessions: list[int],
    targets: list[int],
    size: list[FrameSize | None],
    rate: list[float | None],
    seconds: float,
    source: Path | None,
    boxes: Sequence[gatrack.Box],
    packets: bool,
    servers: Sequence[str],
    metrics: Sequence[str],
    senders: int | None,
    as_json: bool,
    plot: Path | None,
    **private: Any,
) -> None:
    """Measure throughput and latency, for every combination of the given loads."""
    if bool(source) != bool(boxes):
        raise click.UsageError("--input and --box go together")
    if servers and any(value is not None for value in private.values()):
        raise click.UsageError("--model, --device and --workers cannot go with --server")
    if metrics and len(metrics) != len(servers):
        raise click.UsageError("give one --metrics for each --server, or none")
    if plot:
        if plot.suffix.lower() not in report.PLOT_SUFFIXES or not plot.parent.is_dir():
            raise click.UsageError("--plot must be a .png, .svg or .pdf in a folder that exists")
        import_module("matplotlib")  # If it is missing, say so before the measuring.
    clips = [
        footage.read(source, boxes, frame, count)
        if source
        else footage.generate(frame or _GENERATED_SIZE, count)
        for frame in size or [None]
        for count in targets or [len(boxes) or 1]
    ]
    clips = [clip.as_packets() for clip in clips] if packets else clips
    sweep = []
    with _endpoints(servers, metrics, private) as (endpoints, info):
        click.echo(f"{info.model} on {info.device}, servers: {len(endpoints)}", err=as_json)
        click.echo(report.HEADER, err=as_json)
        try:
            for clip, pace, count in product(clips, rate or [None], sessions or (1, 4, 16)):
                sweep.append(run_trial(Load(clip, count, pace, seconds), endpoints, senders))
                click.echo(report.table_row(sweep[-1]), err=as_json)
        finally:  # A load that is refused must not cost the ones measured before it.
            if as_json and sweep:
                setup = {"model": info.model, "device": info.device, "servers": len(endpoints)}
                click.echo(json.dumps(setup | {"results": list(map(asdict, sweep))}, indent=2))
            if plot and sweep:
                report.plot(sweep, plot)


@contextmanager
def _endpoints(
    servers: Sequence[str], metrics: Sequence[str], private: dict[str, Any]
) -> Iterator[tuple[list[Endpoint], gatrack.ServerInfo]]:
    with ExitStack() as stack:
        if servers:
            urls = [url if "://" in url else f"http://{url}/metrics" for url in metrics]
            endpoints = [Endpoint(*pair, credentials()) for pair in zip_longest(servers, urls)]
        else:
            server = stack.enter_context(PrivateServer(**private))
            endpoints = [Endpoint(server.address, server.metrics_url)]
        infos = []
        for address, metrics_url, access in endpoints:
            with gatrack.Client(address, **access or {}) as client:
                infos.append(info := client.info())
            if (info.model_digest, info.device) != (infos[0].model_digest, infos[0].device):
                raise click.UsageError(f"{address} differs from {servers[0]} in model or device")
            if metrics_url:
                meters.read_metrics(metrics_url)
        yield endpoints, info
