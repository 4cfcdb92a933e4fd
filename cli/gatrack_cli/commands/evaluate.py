"""`gatrack eval`."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import gatrack
from gatrack._frames import Edit
from gatrack.video import Pixels
from gatrack_cli.commands.connect import AnyClient, connect, server_options
from gatrack_cli.commands.detecting import Detecting, detection_options
from gatrack_cli.commands.identities import score_identities
from gatrack_model.datasets import find_sequences
from gatrack_model.datasets.lasot import TEST_LIST, TEST_SEQUENCES
from gatrack_model.datasets.mot import find_crowds
from gatrack_model.evaluation.crowds import Answer, score_crowds
from gatrack_model.evaluation.protocols import PROTOCOLS
from gatrack_model.evaluation.report import Study
from gatrack_model.evaluation.runs import RunFolder

_TITLES = {
    "ao": "AO",
    "sr_50": "SR 0.50",
    "sr_75": "SR 0.75",
    "success_auc": "success AUC",
    "success_interval": "interval",
    "precision": "precision",
    "normalised_precision": "normalised precision",
    "followed": "followed",
    "wrong": "wrong",
    "score_auroc": "score AUROC",
    "hota": "HOTA",
    "det_a": "DetA",
    "ass_a": "AssA",
    "idf1": "IDF1",
    "mota": "MOTA",
    "switches": "switches",
}


class SessionTracker(ExitStack):
    """One session at a time, with the `init` and `update` that evaluation takes."""

    def __init__(self, client: AnyClient) -> None:
        super().__init__()
        self._client = client

    def init(self, frame: Pixels, box: gatrack.Box) -> None:
        self.close()
        self._session = self.enter_context(self._client.start_session(frame, box))

    def update(self, frame: Pixels) -> gatrack.Box | None:
        return self._session.update(frame).box


class SessionGroup(ExitStack):
    """Targets that share one session."""

    def __init__(self, client: AnyClient) -> None:
        super().__init__()
        self._client = client
        self._update: Callable[[gatrack.Frame], gatrack.Result] | None = None

    def advance(self, frame: Pixels, edits: list[Edit]) -> Mapping[str, Answer]:
        if self._update:
            targets = self._update(gatrack.Frame(frame, edits=edits)).targets
            return {name: (target.box, target.score) for name, target in targets.items()}
        session = self._client.start_session(gatrack.Frame(frame, edits=edits))
        self._update = self.enter_context(session).update
        return {}


@click.command("eval")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--protocol",
    type=click.Choice(list(PROTOCOLS), case_sensitive=False),
    help="Score by these rules, not by those that FOLDER's layout suggests.",
)
@click.option(
    "--names",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"Run only the sequences that this file lists; by default FOLDER/{TEST_LIST}, if any.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the toolkit's result files in this folder, and resume from it.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw success and precision, as .png, .svg or .pdf.",
)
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
@click.option(
    "--detections",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The detections in each MOTChallenge folder: det/det.txt or det.txt by default.",
)
@detection_options
@click.option(
    "--marks",
    is_flag=True,
    help="Track each person of a MOTChallenge video from one true box, not from detections.",
)
@click.option(
    "--shared",
    is_flag=True,
    help="As --marks, but with all the people of a video in one session, not in one each.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, not tables.")
@server_options
def command(
    folder: Path,
    protocol: str | None,
    names: Path | None,
    output: Path | None,
    plot: Path | None,
    starts: int | None,
    absences: int | None,
    detections: Path | None,
    detecting: Detecting,
    marks: bool,
    shared: bool,
    as_json: bool,
    server: str | None,
    model: str | None,
    device: str | None,
    preset: str | None,
) -> None:
    """Score the tracker on FOLDER, by default in one pass from each sequence's first box.

    FOLDER is OTB, UAV123, a split of GOT-10k, LaSOT or MOTChallenge as downloaded, or else a
    sequence or a folder of them. A sequence has a video or img/, and groundtruth_rect.txt or
    the CSV that `gatrack track` wrote. A MOTChallenge folder with detections is tracked from
    those, and scored by HOTA, IDF1 and MOTA.
    """
    for_detections = ["--detections"] * bool(detections) + detecting.flags
    for_marks = ["--marks"] * marks + ["--shared"] * shared
    if crowds := find_crowds(folder):
        options = {
            "protocol": protocol,
            "names": names,
            "output": output,
            "plot": plot,
            "absences": absences,
        }
        if given := [name for name, value in options.items() if value]:
            raise click.UsageError(f"--{given[0]} is not for MOTChallenge folders, as {folder} is")
        for_marks += ["--starts"] * bool(starts)
        if for_detections and for_marks:
            raise click.UsageError(f"{for_marks[0]} cannot go with {for_detections[0]}")
        if for_detections or (not for_marks and any(crowd.detections() for crowd in crowds)):
            click.echo(f"Protocol: mot-detections; videos: {len(crowds)}", err=True)
            with connect(server, model, device, preset) as client:
                report = score_identities(client, crowds, detections, detecting)
            click.echo(json.dumps(report)) if as_json else _print_scores(report, "video", "all")
            return
        click.echo(f"Protocol: mot; videos: {len(crowds)}", err=True)
        with connect(server, model, device, preset) as client:
            report = score_crowds(crowds, partial(SessionGroup, client), starts or 0, shared)
        click.echo(json.dumps(report)) if as_json else _print_scores(report, "target")
        return
    if given := for_detections + for_marks:
        raise click.UsageError(f"{given[0]} is for MOTChallenge folders, and {folder} is not one")
    if plot:
        _check_plot(plot, output)
    if names is None and (folder / TEST_LIST).is_file():
        names = folder / TEST_LIST
    sequences = find_sequences(folder, names)
    study = Study(sequences, starts or 0, absences or 0, protocol)
    if study.withheld and (plot or not output):
        raise click.UsageError(
            "GOT-10k's test split is scored only by its server: "
            "give --output FOLDER for the submission, and no --plot"
        )
    listed = f", from {names}" if names else ""
    click.echo(f"Protocol: {study.protocol}; sequences: {len(sequences)}{listed}", err=True)
    if study.protocol == "lasot" and not names and len(sequences) > TEST_SEQUENCES:
        click.echo(f"That is more than LaSOT's test set; for that, --names {TEST_LIST}", err=True)
    with connect(server, model, device, preset) as client, SessionTracker(client) as tracker:
        info = client.info()
        settings = {
            "model": info.model,
            "model digest": info.model_digest,
            "preset": preset,
            "server version": info.version,
            # Frames travel to the two kinds in different forms, which changes the tracks.
            "kind of server": "remote" if server else "private",
            "protocol": study.protocol,
            "number of starts": starts or 0,
            "number of absences": absences or 0,
        }
        saved = RunFolder(output, sequences, settings) if output else None
        report = study.run(tracker, saved)
    if saved:
        saved.write("report.json", json.dumps(report).encode())
        if study.withheld:
            click.echo(f"Upload {saved.write_submission()} to GOT-10k's server.", err=True)
    if as_json:
        click.echo(json.dumps(report))
    elif not study.withheld:
        _print_scores(report)
        if starts or absences:
            _print_losses(report)
    if plot:
        from gatrack_model.evaluation.plots import plot_report

        plot_report(report, info.model, plot)


def _check_plot(plot: Path, output: Path | None) -> None:
    """Before the runs, which may take hours."""
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter(f"{plot} is not .png, .svg or .pdf", param_hint="--plot")
    if not plot.parent.is_dir() and plot.parent != output:
        raise click.BadParameter(f"{plot.parent} is not a folder", param_hint="--plot")
    if not find_spec("matplotlib"):
        raise click.ClickException("--plot needs matplotlib; run: pip install matplotlib")


def _print_losses(report: dict[str, Any]) -> None:
    columns = {"labelled": report["labelled_absences"]} | report["staged_absences"]
    if "all" in columns:
        columns["staged"] = columns.pop("all")
    click.echo(f"\n{'':24}" + "".join(f"{title:>10}" for title in columns))
    for figure in columns["labelled"]:
        form = ".1%" if figure.endswith(("_frames", "_flagged")) else "g"
        cells = ("-" if c[figure] is None else format(c[figure], form) for c in columns.values())
        click.echo(f"{figure.replace('_', ' '):24}" + "".join(f"{cell:>10}" for cell in cells))


def _print_scores(report: dict[str, Any], kind: str = "sequence", last: str = "mean") -> None:
    figures = [key for key in _TITLES if report.get(key) is not None]
    rows = report[f"{kind}s"]
    mean = report | {"name": last, "frames": sum(row["frames"] for row in rows)}
    _print_table(kind, "frames", figures, [*rows, mean])
    if report.get("attributes"):
        click.echo()
        _print_table("attribute", "sequences", figures, report["attributes"])


def _print_table(title: str, count: str, figures: list[str], rows: list[dict[str, Any]]) -> None:
    lines = [[title, count, *(_TITLES[key] for key in figures)]]
    for row in rows:
        forms = {key: "d" if key == "switches" else ".3f" for key in figures}
        cells = ("-" if row[key] is None else format(row[key], forms[key]) for key in figures)
        lines.append([row["name"], str(row[count]), *cells])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *rest in lines:
        click.echo("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]))
