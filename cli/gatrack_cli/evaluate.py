"""`gatrack eval`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import gatrack
from gatrack.video import Pixels
from gatrack_cli.connect import connect, server_options
from gatrack_model.evaluation.report import Study
from gatrack_model.sequences import find_sequences


class ServerTracker(ExitStack):
    """One session at a time, with the `init` and `update` that evaluation takes."""

    def __init__(self, client: gatrack.Client) -> None:
        super().__init__()
        self._client = client

    def init(self, frame: Pixels, box: gatrack.Box) -> None:
        self.close()
        self._session = self.enter_context(self._client.start_session(frame, box))

    def update(self, frame: Pixels) -> gatrack.Box | None:
        return self._session.update(frame).box


@click.command("eval")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--starts",
    type=click.IntRange(2, 1000),
    help="Average over this many perturbed first boxes, and give an interval.",
)
@click.option(
    "--absences",
    type=click.IntRange(1, 1000),
    help="Also stage this many cuts, occluders and exits in each sequence.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, not tables.")
@server_options
def command(
    folder: Path,
    starts: int | None,
    absences: int | None,
    as_json: bool,
    server: str | None,
    model: str | None,
    device: str | None,
) -> None:
    """Score the tracker on FOLDER, by default in one pass from each sequence's first box.

    FOLDER is a sequence or a folder of them. A sequence has groundtruth_rect.txt,
    and either video.mp4 or img/.
    """
    study = Study(find_sequences(folder), starts or 0, absences or 0)
    with connect(server, model, device) as client, ServerTracker(client) as tracker:
        report = study.run(tracker)
    if as_json:
        click.echo(json.dumps(report))
        return
    _print_scores(report)
    if starts or absences:
        _print_losses(report)


def _print_losses(report: dict[str, Any]) -> None:
    columns = {"labelled": report["labelled_absences"]} | report["staged_absences"]
    if "all" in columns:
        columns["staged"] = columns.pop("all")
    click.echo(f"\n{'':24}" + "".join(f"{title:>10}" for title in columns))
    for figure in columns["labelled"]:
        form = ".1%" if figure.endswith(("_frames", "_flagged")) else "g"
        cells = ("-" if c[figure] is None else format(c[figure], form) for c in columns.values())
        click.echo(f"{figure.replace('_', ' '):24}" + "".join(f"{cell:>10}" for cell in cells))


def _print_scores(report: dict[str, Any]) -> None:
    rows = report["sequences"]
    rows = [*rows, report | {"name": "mean", "frames": sum(row["frames"] for row in rows)}]
    width = max(len("sequence"), *(len(row["name"]) for row in rows))
    spread = report["success_interval"] is not None
    click.echo(f"{'sequence':{width}}  frames  success AUC{'  interval' * spread}  precision")
    for row in rows:
        interval = f"  {row['success_interval']:8.3f}" if spread else ""
        click.echo(
            f"{row['name']:{width}}  {row['frames']:6}  {row['success_auc']:11.3f}{interval}"
            f"  {row['precision']:9.3f}"
        )
