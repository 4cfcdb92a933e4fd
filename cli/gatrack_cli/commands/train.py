"""`gatrack train`."""

import logging
import sys
import time
from pathlib import Path

import click
from tqdm import tqdm

from gatrack import LocalClient
from gatrack_cli.commands.evaluate import SessionTracker
from gatrack_model.backends.devices import check_device
from gatrack_model.evaluation.report import Study
from gatrack_model.training.recipe import read_recipe


@click.command("train")
@click.argument("recipe_path", metavar="RECIPE", type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the checkpoint and the model. [default: runs/<recipe's name>]",
)
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option(
    "--workers",
    type=click.IntRange(min=0),
    default=1,
    show_default=True,
    help="Processes that prepare batches. A GPU needs many.",
)
@click.option("--threads", type=click.IntRange(min=1), help="PyTorch's threads on a CPU.")
@click.option(
    "--until-step",
    type=click.IntRange(min=1),
    help="Pause after this step, and write the model as it stands.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, min_open=True),
    help="Pause this long after the start, and write the model as it stands.",
)
@click.option(
    "--save-every",
    type=click.FloatRange(min=0),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="The time between checkpoints.",
)
@click.option(
    "--score-every",
    type=click.IntRange(min=1),
    metavar="STEPS",
    help="Track and score the sequences that the recipe excludes, this often and at the end.",
)
def command(
    recipe_path: Path,
    output: Path | None,
    device: str,
    workers: int,
    threads: int | None,
    until_step: int | None,
    minutes: float | None,
    save_every: float,
    score_every: int | None,
) -> None:
    """Train a model from the TOML file RECIPE. Run it again to resume."""
    deadline_s = minutes and time.monotonic() + 60 * minutes
    recipe = read_recipe(recipe_path)
    folder = output or Path("runs") / recipe_path.stem
    check_device(device)

    import torch

    from gatrack_model.training.distributed import process_group
    from gatrack_model.training.sources import held_out
    from gatrack_model.training.trainer import Trainer

    kept_aside = [s for table in recipe.sequences for s in held_out(table)] if score_every else []
    if score_every and not kept_aside:
        raise click.UsageError(
            "--score-every needs a [[sequences]] table whose exclude names sequences of one object"
        )
    study = Study(kept_aside, protocol="plain")
    if threads:
        torch.set_num_threads(threads)
    with process_group(device) as (world, place):
        logging.basicConfig(format="%(message)s")
        logging.getLogger("gatrack_model").setLevel("INFO" if world.is_main else "WARNING")
        trainer = Trainer(recipe, folder, place, world)
        # `fast` tracks a few videos on a CPU in less time than it takes to start on a GPU.
        scorer = "cpu" if recipe.network.family == "fast" else str(place)

        def score() -> None:
            if world.is_main:
                figures = _score(study, trainer.write_model(), scorer)
                tqdm.write(f"held out, after step {trainer.step}: {figures}", sys.stderr)

        trainer.run(workers, until_step, save_every, deadline_s, score, score_every)
        if world.is_main:
            click.echo(trainer.write_model())


def _score(study: Study, model: Path, device: str) -> str:
    with LocalClient(model, device) as client, SessionTracker(client) as tracker:
        report = study.run(tracker, quiet=True)
    titles = {"success_auc": "success AUC", "followed": "followed", "wrong": "wrong"}
    return ", ".join(
        f"{titles[key]} {report[key]:.3f}" for key in titles if report[key] is not None
    )
