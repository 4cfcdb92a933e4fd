"""Whether a recipe's network can learn a handful of real pairs, and its file then be served."""

from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import click
import torch

from gatrack_cli.commands.connect import connect
from gatrack_model.datasets import find_sequences
from gatrack_model.training.recipe import SequencesSource, read_recipe
from gatrack_model.training.trainer import Trainer

FRAMES = 30


@click.command()
@click.argument("recipe_file", type=click.Path(exists=True, path_type=Path))
@click.argument("sequence", type=click.Path(exists=True, path_type=Path))
@click.option("--pairs", default=4, show_default=True)
@click.option("--steps", default=120, show_default=True)
@click.option("--bfloat16", is_flag=True)
def main(recipe_file: Path, sequence: Path, pairs: int, steps: int, bfloat16: bool) -> None:
    """Runs the recipe's whole schedule on one batch from SEQUENCE."""
    changes = {"steps": steps, "objects_per_step": pairs, "bfloat16": bfloat16, "stills": ()}
    source = SequencesSource(folder=sequence, frame_range=10)
    recipe = read_recipe(recipe_file).model_copy(update=changes | {"sequences": (source,)})
    with TemporaryDirectory() as folder:
        trainer = Trainer(recipe, Path(folder), torch.device("cpu"))
        task = trainer.task
        task.batches = [batch := task.batches[0]] * steps

        def report(moment: str) -> None:
            with torch.no_grad():
                loss, figures = task(batch)
            shown = ", ".join(map("{} {:.3f}".format, task.figure_names, figures))
            print(f"{moment}: loss {loss:.3f}, {shown}")

        task.schedule(0)
        report("before")
        trainer.run(save_every_s=float("inf"))
        task.eval()
        report("after")
        [footage] = find_sequences(sequence)
        first, *later = islice(footage.frames(), FRAMES)
        with (
            connect(None, str(trainer.write_model()), "cpu") as client,
            client.start_session(first, footage.boxes[0]) as session,
        ):
            pairs = zip(session.track(later), footage.boxes[1:], strict=False)
            overlap = fmean(result.box.iou(truth) if result.box else 0 for result, truth in pairs)
        print(f"served on the first {FRAMES} frames: mean IoU {overlap:.3f}")


if __name__ == "__main__":
    main()
