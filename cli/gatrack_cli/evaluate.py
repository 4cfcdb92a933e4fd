"""`gatrack eval`."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import click
from tqdm import tqdm

import gatrack
from gatrack.video import Pixels
from gatrack_cli.connect import connect, server_options
from gatrack_model.evaluation.scores import Score, follow, score
from gatrack_model.sequences import find_sequences


class ServerTracker(ExitStack):
    """A session with the `init` and `update` that evaluation takes."""

    def __init__(self, client: gatrack.Client) -> None:
        super().__init__()
        self._client = client

    def init(self, frame: Pixels, box: gatrack.Box) -> None:
        self._session = self.enter_context(self._client.start_session(frame, box))

    def update(self, frame: Pixels) -> gatrack.Box | None:
        return self._session.update(frame).box


@click.command("eval")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, not a table.")
@server_options
def command(
    folder: Path, as_json: bool, server: str | None, model: str | None, device: str | None
) -> None:
    """Score the tracker on FOLDER, in one pass from each sequence's first box.

    FOLDER is a sequence or a folder of them. A sequence has groundtruth_rect.txt,
    and either video.mp4 or img/.
    """
    sequences = find_sequences(folder)
    for sequence in sequences:
        sequence.check_length()
    scores = []
    with (
        connect(server, model, device) as client,
        tqdm(total=sum(len(s.boxes) for s in sequences), unit="frame", mininterval=1) as progress,
    ):
        for sequence in sequences:
            progress.set_description(sequence.name, refresh=False)
            boxes = []
            try:
                with ServerTracker(client) as tracker:
                    for box in follow(tracker, sequence):
                        boxes.append(box)
                        progress.update()
            except gatrack.InvalidInputError as error:
                raise click.ClickException(f"{sequence.name}: {error}") from error
            scores.append(score(sequence, boxes))
    mean = Score(
        "mean",
        sum(s.frames for s in scores),
        fmean(s.success_auc for s in scores),
        fmean(s.precision for s in scores),
    )
    if as_json:
        report = {"success_auc": mean.success_auc, "precision": mean.precision}
        click.echo(json.dumps(report | {"sequences": [asdict(s) for s in scores]}))
        return
    width = max(len("sequence"), *(len(s.name) for s in scores))
    click.echo(f"{'sequence':{width}}  frames  success AUC  precision")
    for s in (*scores, mean):
        click.echo(f"{s.name:{width}}  {s.frames:6}  {s.success_auc:11.3f}  {s.precision:9.3f}")
