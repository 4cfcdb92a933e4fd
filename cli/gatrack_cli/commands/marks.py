"""Targets as the command line gives them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps

from gatrack import Box, Point, Points
from gatrack.errors import FileError
from gatrack.geometry import check_inside, visible_part
from gatrack.masks import Mask, RunLengths, mask_box

# Soft edges and JPEG noise give a picture many colours, which are not objects.
_MAX_COLOURS = 16


def parse_box(text: str) -> Box:
    try:
        return Box(*_numbers(text))
    except (TypeError, ValueError):
        raise ValueError(f"{text!r} is not X,Y,W,H: four numbers, such as 70,51,107,87") from None


def parse_points(text: str) -> Points:
    positive: list[Point] = []
    negative: list[Point] = []
    try:
        for part in text.lower().split("/"):
            place = part.strip().removeprefix("not:")
            (positive if place == part.strip() else negative).append(Point(*_numbers(place)))
    except (TypeError, ValueError):
        raise ValueError(f"{text!r} is not X,Y, or a list such as 120,80/not:200,90") from None
    return Points(positive, negative)


def read_masks(path: Path) -> Iterator[Mask]:
    """One mask for each index of an indexed picture, or each colour of another, in rising order."""
    try:
        with PIL.Image.open(path) as stored:
            image = PIL.ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise FileError(f"cannot read the mask {path}: {error}") from error
    if len(image.getbands()) == 1 and image.mode != "P":
        labels = np.asarray(image)
    else:
        red, green, blue, alpha = np.asarray(image.convert("RGBA"), np.int32).transpose(2, 0, 1)
        colours = red << 16 | green << 8 | blue
        # Where part of it is transparent, that is the background, and black is a colour.
        labels = colours if alpha.all() else (colours + 1) * (alpha > 0)
        if image.mode == "P":
            # Editors put black at any index. Without black, index 0 is the background.
            indexes = np.asarray(image, np.int32)
            labels = indexes if labels.all() else (indexes + 1) * (labels > 0)
    values = [value for value in np.unique(labels) if value]
    if not values:
        raise FileError(f"the mask {path} is empty: all of it is black or transparent")
    if image.mode != "P" and len(values) > _MAX_COLOURS:
        raise FileError(
            f"the mask {path} has {len(values)} colours; save it as a PNG with hard edges and "
            f"one colour an object, indexed if there are over {_MAX_COLOURS}"
        )
    return (labels == value for value in values)


def checked_marks(
    boxes: Sequence[Box],
    clicks: Sequence[Points],
    masks: Sequence[RunLengths],
    width: int,
    height: int,
) -> list[Box | Points | RunLengths]:
    """The server checks these too, but only once its model has loaded."""
    for box in boxes:
        visible_part(box, width, height)
    for points in clicks:
        for point in *points.positive, *points.negative:
            check_inside(Point(*point), width, height)
    for mask in masks:
        mask_box(mask, width, height)
    return [*boxes, *clicks, *masks]


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.split(r"\s*,\s*|\s+", text.strip("()[] "))]
