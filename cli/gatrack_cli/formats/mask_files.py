"""The two forms in which `track` writes masks."""

import colorsys
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL.Image

from gatrack import Result
from gatrack.errors import FileError
from gatrack_cli.formats.clip import DEFAULT_LABEL, Clip, Write
from gatrack_cli.formats.partial import keeping_partial

MAX_INDEXED_TARGETS = 255
# Steps of the golden ratio keep neighbouring indexes far apart in hue.
_HUES = (colorsys.hsv_to_rgb(index * 0.618 % 1, 0.8, 255) for index in range(MAX_INDEXED_TARGETS))
_PALETTE = [0, 0, 0, *(round(value) for colour in _HUES for value in colour)]


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


@contextmanager
def coco_file(path: Path, clip: Clip) -> Iterator[Write]:
    """Annotations are written as they come, and the file is whole even after a failed run."""
    labels = dict.fromkeys(label or DEFAULT_LABEL for label in clip.all_labels)
    categories = {label: number for number, label in enumerate(labels, 1)}
    size = {"width": clip.width, "height": clip.height}
    count = 0

    def write(result: Result) -> None:
        nonlocal count
        image = {"id": result.frame_id, "file_name": _png_name(result.frame_id), **size}
        images.write(f"{',' if images.tell() else ''}\n{json.dumps(image)}")
        for target in result.targets.values():
            if target.run_lengths and target.box:
                annotation = {
                    "id": count + 1,
                    "image_id": result.frame_id,
                    "category_id": categories[clip.label(target) or DEFAULT_LABEL],
                    "track_id": clip.number(target.id),
                    "bbox": [round(value, 2) for value in target.box],
                    "area": target.run_lengths.area,
                    "score": round(target.score, 3),
                    "iscrowd": 0,
                    "segmentation": target.run_lengths.to_coco(),
                }
                file.write(
                    f"{',' if count else ''}\n{json.dumps(annotation, separators=(',', ':'))}"
                )
                count += 1

    with (
        keeping_partial(path) as draft,
        draft.open("w") as file,
        tempfile.TemporaryFile("w+") as images,
    ):
        names = json.dumps([{"id": number, "name": name} for name, number in categories.items()])
        file.write(f'{{"info":{{}},"categories":{names},"annotations":[')
        try:
            yield write
        finally:
            file.write('\n],"images":[')
            images.seek(0)
            shutil.copyfileobj(images, file)
            file.write("\n]}\n")


@contextmanager
def png_folder(folder: Path, clip: Clip) -> Iterator[Write]:
    """One indexed picture a frame, as in DAVIS: 0 is the background, and target n is n + 1."""

    def write(result: Result) -> None:
        labels = np.zeros((clip.height, clip.width), np.uint8)
        # Where masks overlap, the surer one is drawn last.
        for target in sorted(result.targets.values(), key=lambda target: target.score):
            if (mask := target.mask) is not None:
                if (number := clip.number(target.id)) >= MAX_INDEXED_TARGETS:
                    raise FileError(f"an indexed PNG cannot hold target {number}; use a .json file")
                labels[mask] = number + 1
        image = PIL.Image.fromarray(labels)
        image.putpalette(_PALETTE)
        image.save(folder / _png_name(result.frame_id))

    folder.mkdir(exist_ok=True)
    yield write


def _png_name(frame: int) -> str:
    return f"{frame:05}.png"
