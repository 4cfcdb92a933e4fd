"""The two forms in which `track` writes masks."""

import colorsys
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL.Image

from gatrack import Result
from gatrack_cli.outputs import replacing

MAX_INDEXED_TARGETS = 255
# Steps of the golden ratio keep neighbouring indexes far apart in hue.
_HUES = (colorsys.hsv_to_rgb(index * 0.618 % 1, 0.8, 255) for index in range(MAX_INDEXED_TARGETS))
_PALETTE = [0, 0, 0, *(round(value) for colour in _HUES for value in colour)]

Write = Callable[[Result], None]


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


@contextmanager
def coco_file(path: Path, width: int, height: int) -> Iterator[Write]:
    """Annotations are written as they come, and the file is whole even after a failed run."""
    frames: list[int] = []
    count = 0

    def write(result: Result) -> None:
        nonlocal count
        frames.append(result.frame_id)
        for target in result.targets.values():
            if target.run_lengths and target.box:
                annotation = {
                    "id": count + 1,
                    "image_id": result.frame_id,
                    "category_id": 1,
                    "track_id": int(target.id),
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

    with replacing(path) as draft, draft.open("w") as file:
        file.write('{"info":{},"categories":[{"id":1,"name":"object"}],"annotations":[')
        try:
            yield write
        finally:
            images = [
                {"id": frame, "file_name": _png_name(frame), "width": width, "height": height}
                for frame in frames
            ]
            file.write(f'\n],"images":{json.dumps(images)}}}\n')


@contextmanager
def png_folder(folder: Path, width: int, height: int) -> Iterator[Write]:
    """One indexed picture a frame, as in DAVIS: 0 is the background, and target n is n + 1."""

    def write(result: Result) -> None:
        labels = np.zeros((height, width), np.uint8)
        # Where masks overlap, the surer one is drawn last.
        for target in sorted(result.targets.values(), key=lambda target: target.score):
            if (mask := target.mask) is not None:
                labels[mask] = int(target.id) + 1
        image = PIL.Image.fromarray(labels)
        image.putpalette(_PALETTE)
        image.save(folder / _png_name(result.frame_id))

    folder.mkdir(exist_ok=True)
    yield write


def _png_name(frame: int) -> str:
    return f"{frame:05}.png"
