"""The figures of a sweep, as a table and as a plot."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gatrack_cli.commands.bench.meters import STAGES
from gatrack_cli.commands.bench.trial import Figures

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_TITLES = (
    *("frame size", "sessions", "targets", "offered", "frames/s", "updates/s", "p50 ms", "p99 ms"),
    *("lost %", "batch", *STAGES, "peak MB"),
)
HEADER = "  ".join(title.rjust(6) for title in _TITLES)


def table_row(figures: Figures) -> str:
    def number(value: float | None, digits: int = 1) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    cells = (
        *map(str, (figures.size, figures.sessions, figures.targets)),
        *map(number, (figures.offered_frames_per_s, figures.frames_per_s, figures.updates_per_s)),
        *map(number, (figures.p50_ms, figures.p99_ms, 100 * figures.lost_share)),
        number(figures.batch_size),
        *(number((figures.stage_ms or {}).get(stage)) for stage in STAGES),
        number(figures.peak_memory_mb, 0),
    )
    return "  ".join(c.rjust(max(len(title), 6)) for c, title in zip(cells, _TITLES, strict=True))


def plot(sweep: Sequence[Figures], path: Path) -> None:
    """Throughput and latency over sessions, with a line for each of the other settings."""
    from matplotlib.figure import Figure

    lines = defaultdict(list)
    for row in sorted(sweep, key=lambda row: row.sessions):
        offered = row.offered_frames_per_s
        pace = f", {offered / row.sessions:.4g} frames/s" if offered else ""
        lines[f"{row.size}, {row.targets} per session{pace}"].append(row)
    figure = Figure((10, 4), layout="constrained")
    throughput, latency = figure.subplots(1, 2, sharex=True)
    for label, rows in lines.items():
        sessions = [row.sessions for row in rows]
        [line] = throughput.plot(sessions, [row.updates_per_s for row in rows], "o-", label=label)
        latency.plot(sessions, [row.p50_ms for row in rows], "o-", color=line.get_color())
        latency.plot(sessions, [row.p99_ms for row in rows], "x--", color=line.get_color())
    ticks = sorted({row.sessions for row in sweep})
    throughput.set(xscale="log", xlabel="Sessions", ylabel="Updates a second", ylim=0)
    latency.set(yscale="log", xlabel="Sessions", ylabel="Latency in ms: p50, and p99 dashed")
    throughput.set_xticks(ticks, map(str, ticks))
    throughput.set_xticks([], minor=True)
    throughput.legend(title="Frame size, targets")
    figure.savefig(path)
