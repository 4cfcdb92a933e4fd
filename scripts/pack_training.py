"""Packs a part of a recipe's data, for a machine that takes small uploads."""

import json
import lzma
import shutil
from dataclasses import asdict
from functools import cache
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
import cv2

from gatrack.video import list_images, read_image
from gatrack_model.datasets import Sequence
from gatrack_model.tracking.crops import Window, search_side
from gatrack_model.training.recipe import SequencesSource, StillsSource, read_recipe
from gatrack_model.training.sources import held_out, outlined_videos, read_tracks

# Room for a search that is off centre, at the zoom that training uses.
CONTEXT, MAX_SIDE = 1.3, 288
JPEG_QUALITY = 75


@click.command()
@click.argument("recipe_file", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option(
    "--photos",
    default=0.25,
    show_default=True,
    help="The share of photos and of outlined videos to keep.",
)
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
        folder = output / f"sequences-{n}"
        if sequences.format == "outlines":
            packed = pack_outlines(sequences, folder, photos)
        else:
            packed = pack_sequences(sequences, folder, stride)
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
    (file := folder / "labels.json").write_text(
        json.dumps(labels | {"images": images, "annotations": kept})
    )
    return source.model_copy(update={"annotations": file, "images": folder})


def pack_outlines(source: SequencesSource, folder: Path, share: float) -> SequencesSource:
    """Short videos are smaller as they are than as the few frames that have labels."""
    kept = list(outlined_videos(source.annotations, source.folder, source.exclude))
    kept, listing = Random(0).sample(kept, round(share * len(kept))), cache(list_images)
    for number, (video, line) in enumerate(kept):
        if video.is_dir():
            (copy := folder / str(number)).mkdir(parents=True)
            for index, frame in enumerate(line["frames"]):
                image = listing(video)[frame]
                shutil.copyfile(image, copy / f"{index}{image.suffix}")
            line.update(video=copy.name, frames=[*range(len(line["frames"]))])
        else:
            (folder / line["video"]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(video, folder / line["video"])
    text = "\n".join(json.dumps(line) for _, line in kept)
    (file := folder / "labels.jsonl.xz").write_bytes(lzma.compress(text.encode()))
    return source.model_copy(update={"annotations": file, "folder": folder, "exclude": ()})


def pack_sequences(source: SequencesSource, folder: Path, stride: int) -> SequencesSource:
    """Each frame is cut down to the object's surroundings, but held-out sequences stay whole."""
    with TemporaryDirectory() as frames:
        for n, track in enumerate(read_tracks(source, Path(frames))):
            (images := folder / f"packed-track-{n}" / "img").mkdir(parents=True)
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
    for sequence in (kept_aside := held_out(source)):
        copy_whole(sequence, folder / sequence.name)
    names = tuple(sequence.name for sequence in kept_aside)
    return SequencesSource(folder=folder, share=source.share, exclude=names)


def copy_whole(sequence: Sequence, folder: Path) -> None:
    folder.mkdir()
    if sequence.footage.is_file() and not sequence.span:
        shutil.copyfile(sequence.footage, folder / sequence.footage.name)
    else:
        (folder / "img").mkdir()
        for index, pixels in enumerate(sequence.frames()):
            cv2.imwrite(str(folder / "img" / f"{index}.jpg"), pixels)
    lines = (",".join(map(str, box or (0, 0, 0, 0))) for box in sequence.boxes)
    (folder / "groundtruth_rect.txt").write_text("\n".join(lines))


def _toml(table: dict) -> str:
    return "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in table.items() if value is not None
    )


if __name__ == "__main__":
    main()
