"""Writes the mean of some models' weights. All must have been trained on from one model."""

from pathlib import Path

import click
import numpy as np

from gatrack.errors import ModelFileError
from gatrack_model.formats.model_file import FORMAT_VERSION, read_model_file, write_model_file


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--output", required=True, type=click.Path(dir_okay=False, path_type=Path))
def main(models: tuple[str, ...], output: Path) -> None:
    """Each of MODELS is a model file, or "fast". The mean gets the first one's thresholds."""
    try:
        first, *_ = files = [read_model_file(model) for model in models]
    except ModelFileError as error:
        raise click.ClickException(str(error)) from None
    if len({(file.design, *sorted(file.weights)) for file in files}) > 1:
        raise click.ClickException("the models are not of one network")
    if any(file.format_version < FORMAT_VERSION for file in files):
        raise click.ClickException(f"the models must be files of version {FORMAT_VERSION}")
    weights = {name: np.mean([file.weights[name] for file in files], 0) for name in first.weights}
    provenance = {"mean_of": [file.provenance | {"digest": file.digest} for file in files]}
    write_model_file(output, first.design, weights, provenance, first.thresholds)


if __name__ == "__main__":
    main()
