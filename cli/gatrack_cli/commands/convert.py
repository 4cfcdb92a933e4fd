"""`gatrack convert`."""

from pathlib import Path

import click

import gatrack
from gatrack_cli.commands.connect import preset_option
from gatrack_model.catalog import open_model_file
from gatrack_model.formats.model_file import write_model_file


@click.command("convert")
@click.argument("checkpoint", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path), required=False)
@preset_option
def command(checkpoint: Path, output: Path | None, preset: str | None) -> None:
    """Write a SiamGAT or CGACD CHECKPOINT as a model file, which records its preset.

    OUTPUT must be new. By default it is CHECKPOINT with the ending .safetensors.
    """
    output = output or checkpoint.with_suffix(".safetensors")
    if output.exists():
        raise click.UsageError(f"{output} exists; give another OUTPUT")
    if not output.parent.is_dir():
        raise click.UsageError(f"there is no folder {output.parent}")
    file = open_model_file(str(checkpoint), preset)

    from gatrack_model.networks.building import load_network, weights_of

    provenance = file.provenance | {"converted_from": file.name, "gatrack": gatrack.__version__}
    weights = weights_of(load_network(file))
    write_model_file(output, file.design, weights, provenance, file.thresholds)
    click.echo(output)
