"""The pixels of a repertoire, resident on the device that trains."""

import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gatrack._settings import usable_cores
from gatrack.errors import DatasetError, VideoError
from gatrack.video import Pixels, read_image
from gatrack_model.training.tracks import Sighting

logger = logging.getLogger(__name__)

# A crop shows an object at some 56 px, so more than this is only memory.
_OBJECT_SIZE = 76
_SURROUNDINGS, _VACATED_SURROUNDINGS, _MAX_SIDE = 3, 1.6, 640

PICTURE, CUT_OUT, VACATED = range(3)


class _Texture(NamedTuple):
    rows: list[int]  # The sightings that it serves.
    kind: int
    pixels: Pixels
    boxes: ArrayLike  # Theirs, in it.


class Stock(NamedTuple):
    """A sighting has three textures: its picture, its cut-out, and its picture without it."""

    texels: Tensor  # All textures end to end, each BGRA pixel as one int32.
    layouts: Tensor  # (sightings, 3, 3): each texture's first texel, width and height.
    boxes: Tensor  # (sightings, 3, 4): the object's centre and half size in each texture.
    readable: Tensor  # (sightings,)

    @classmethod
    def load(cls, sightings: list[Sighting], device: torch.device) -> Self:
        layouts = np.tile([0, 2, 2], (len(sightings), 3, 1))
        boxes, readable = np.ones((len(sightings), 3, 4), "f"), np.zeros(len(sightings), bool)
        by_image: dict[Path, list[int]] = defaultdict(list)
        for index, sighting in enumerate(sightings):
            by_image[sighting.image].append(index)
        logger.info("loading %d pictures", len(by_image))
        joined = bytearray()  # Joined at the end, they would take twice their size.
        with ThreadPoolExecutor(usable_cores()) as threads:
            for textures in threads.map(partial(_textures, sightings), by_image.values()):
                for rows, kind, texture, placed in textures:
                    layouts[rows, kind] = len(joined) // 4, texture.shape[1], len(texture)
                    boxes[rows, kind], readable[rows] = placed, True
                    joined += texture.data
        texels = np.frombuffer(joined, np.int32)
        if not readable.any():
            raise DatasetError(f"no picture can be read, such as {sightings[0].image}")
        return cls(*(torch.from_numpy(a).to(device) for a in (texels, layouts, boxes, readable)))


def _textures(sightings: list[Sighting], rows: list[int]) -> list[_Texture]:
    """Those of the sightings in these rows, which share one picture."""
    try:
        image = read_image(sightings[rows[0]].image)
    except VideoError as error:
        logger.warning("%s; it is skipped", error)
        return []
    shown = [sightings[row] for row in rows]
    textures = [_Texture(rows, PICTURE, *_surroundings(image, shown, _SURROUNDINGS))]
    for row, sighting in zip(rows, shown, strict=True):
        textures.append(_Texture([row], CUT_OUT, *_cut_out(image, sighting)))
        if sighting.can_paste:
            textures.append(_Texture([row], VACATED, *_vacated(image, sighting)))
    return textures


def _surroundings(
    image: Pixels, sightings: list[Sighting], sizes: float
) -> tuple[Pixels, NDArray[np.float64]]:
    boxes = np.array([(*each.box.center, *each.box[2:]) for each in sightings])
    reach = sizes * np.array([[each.size] for each in sightings]) + boxes[:, 2:] / 2
    limit = np.array(image.shape[1::-1])
    near = np.clip((boxes[:, :2] - reach).min(0), 0, limit - 1).astype(int)
    far = np.clip((boxes[:, :2] + reach).max(0), near + 1, limit).astype(int)
    zoom = min(1, _OBJECT_SIZE / min(each.size for each in sightings), _MAX_SIDE / max(far - near))
    size = np.maximum(np.round((far - near) * zoom).astype(int), 2)
    part = image[near[1] : far[1], near[0] : far[0]]
    shrunk = cv2.resize(part, size.tolist(), interpolation=cv2.INTER_AREA)
    picture = np.asarray(cv2.cvtColor(shrunk, cv2.COLOR_BGR2BGRA), np.uint8)
    zooms = size / (far - near)
    return picture, np.hstack([(boxes[:, :2] - near) * zooms, boxes[:, 2:] * zooms / 2])


def _vacated(image: Pixels, sighting: Sighting) -> tuple[Pixels, NDArray[np.float64]]:
    """Each row's gap is filled by mirroring what lies beside it, which keeps the texture sharp."""
    picture, [box] = _surroundings(image, [sighting], _VACATED_SURROUNDINGS)
    mask, zooms = np.zeros(picture.shape[:2], np.uint8), 2 * box[2:] / sighting.box[2:]
    outlines = (
        (polygon - sighting.box.center) * zooms + box[:2] - 0.5 for polygon in sighting.polygons
    )
    for outline in outlines:
        cv2.fillPoly(mask, [outline.round().astype(np.int32)], (1,))
    gap = cv2.dilate(mask, np.ones((7, 7), np.uint8)) > 0
    columns, far = np.arange(width := gap.shape[1]), 4 * gap.shape[1]
    left = np.maximum.accumulate(np.where(gap, -far, columns), 1)
    right = np.minimum.accumulate(np.where(gap, far, columns)[:, ::-1], 1)[:, ::-1]
    edges = np.where(columns - left < right - columns, left, right)
    mirrored = (2 * edges - columns).clip(0, width - 1)
    sources = np.where(np.take_along_axis(gap, mirrored, 1), edges.clip(0, width - 1), mirrored)
    vacated = np.take_along_axis(picture, sources[..., None], 1)
    vacated[gap.all(1)] = picture.mean((0, 1))
    return np.ascontiguousarray(vacated), box


def _cut_out(image: Pixels, sighting: Sighting) -> tuple[Pixels, tuple[float, ...]]:
    """Its border is clear, so a look beyond it shows nothing. Without polygons it is its box."""
    box, zoom = sighting.box, min(1, _OBJECT_SIZE / sighting.size)
    size = np.maximum(np.round(np.multiply(box[2:], zoom)).astype(int), 1)
    whole = tuple(max(round(side), 1) for side in box[2:])
    center = np.clip(np.subtract(box.center, 0.5), 0, np.subtract(image.shape[1::-1], 1)).tolist()
    patch = cv2.getRectSubPix(image, whole, center)
    colours = cv2.resize(patch, size.tolist(), interpolation=cv2.INTER_AREA)
    mask = np.full(size[::-1] * 2, 0 if sighting.polygons else 255, np.uint8)
    for polygon in sighting.polygons:
        points = (polygon - box[:2]) * (2 * size / box[2:]) - 0.5
        cv2.fillPoly(mask, [np.round(8 * points).astype(np.int32)], (255,), shift=3)
    alpha = np.pad(cv2.resize(mask, size.tolist(), interpolation=cv2.INTER_AREA), 2)
    colours = cv2.copyMakeBorder(colours, 2, 2, 2, 2, cv2.BORDER_REPLICATE)
    cut_out = np.dstack([colours, cv2.GaussianBlur(alpha, (3, 3), 0.55)])
    return np.asarray(cut_out, np.uint8), (*(size / 2 + 2), *(size / 2))
