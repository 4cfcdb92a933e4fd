"""Writes the mean of some models' weights. All must have been trained on from one model."""

from pathlib import Path

import click
import numpy as np

from gatrack_model.formats.model_file import read_model_file, write_model_file


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(models: tuple[str, ...], output: Path) -> None:
    """Each of MODELS is a model file, or "fast". OUTPUT gets the first one's thresholds."""
    first, *_ = files = [read_model_file(model) for model in models]
    if len({(file.design, *sorted(file.weights)) for file in files}) > 1:
        raise click.ClickException("the models are not of one network")
    weights = {name: np.mean([file.weights[name] for file in files], 0) for name in first.weights}
    provenance = {"mean_of": [file.provenance | {"digest": file.digest} for file in files]}
    write_model_file(output, first.design, weights, provenance, first.thresholds)


if __name__ == "__main__":
    main()
