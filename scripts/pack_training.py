"""Packs a part of a recipe's data, for a machine that takes small uploads and decodes no video."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
import cv2

from gatrack.video import read_image
from gatrack_model.tracking.crops import Window, search_side
from gatrack_model.training.recipe import SequencesSource, StillsSource, read_recipe
from gatrack_model.training.sources import read_tracks

# Room for a search that is off centre, at the zoom that training uses.
CONTEXT, MAX_SIDE = 1.3, 288
JPEG_QUALITY = 75


@click.command()
@click.argument("recipe_file", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--photos", default=0.25, show_default=True, help="The share of them to keep.")
@click.option("--stride", default=4, show_default=True, help="Keep every so many frames.")
def main(recipe_file: Path, output: Path, photos: float, stride: int) -> None:
    """Writes the data, and OUTPUT/recipe.toml with the same settings."""
    recipe = read_recipe(recipe_file)
    output.mkdir(parents=True)
    text = _toml(recipe.model_dump(mode="json", exclude={"network", "stills", "sequences"}))
    text += "\n[network]\n" + _toml(asdict(recipe.network))
    for n, stills in enumerate(recipe.stills):
        packed = pack_stills(stills, output / f"stills-{n}", photos)
        text += "\n[[stills]]\n" + _toml(packed.model_dump(mode="json"))
    for n, sequences in enumerate(recipe.sequences):
        packed = pack_sequences(sequences, output / f"sequences-{n}", stride)
        text += "\n[[sequences]]\n" + _toml(packed.model_dump(mode="json"))
    (output / "recipe.toml").write_text(text)
    print(f"{sum(f.stat().st_size for f in output.rglob('*') if f.is_file()) / 1e6:.0f} MB")


def pack_stills(source: StillsSource, folder: Path, share: float) -> StillsSource:
    labels = json.loads(source.annotations.read_bytes())
    images = Random(0).sample(labels["images"], round(share * len(labels["images"])))
    for image in images:
        (copy := folder / image["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.images / image["file_name"], copy)
    ids = {image["id"] for image in images}
    kept = [label for label in labels["annotations"] if label["image_id"] in ids]
    (file := folder / "labels.json").write_text(json.dumps({"images": images, "annotations": kept}))
    return source.model_copy(update={"annotations": file, "images": folder})


def pack_sequences(source: SequencesSource, folder: Path, stride: int) -> SequencesSource:
    """Each frame is cut down to the object's surroundings."""
    with TemporaryDirectory() as cache:
        for n, track in enumerate(read_tracks(source, Path(cache))):
            (images := folder / str(n) / "img").mkdir(parents=True)
            lines = []
            for index, seen in enumerate(track[at] for at in range(0, len(track), stride)):
                side = CONTEXT * search_side(*seen.box[2:])
                window = Window(seen.box.center, side, min(round(side), MAX_SIDE))
                quality = (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)
                cv2.imwrite(
                    str(images / f"{index}.jpg"), window.cut(read_image(seen.image)), quality
                )
                lines.append(",".join(f"{value:.1f}" for value in window.to_crop(seen.box)))
            (images.parent / "groundtruth_rect.txt").write_text("\n".join(lines))
    return SequencesSource(folder=folder, share=source.share)


def _toml(table: dict) -> str:
    return "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in table.items() if value is not None
    )


if __name__ == "__main__":
    main()
