"""Finds people's heads in their outlines. Users often mark a head, and few datasets label one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median

import cv2
import numpy as np

from gatrack.geometry import Box
from gatrack_model.training.tracks import Sighting, Track

_MIN_HEIGHT = 15
# In a head's widths.
_TALLNESS, _MIN_SHOULDERS = 1.2, 1.35
# In its heights: where its width is taken, which is above the shoulders, and a person's height.
_JAW, _MIN_PERSON, _MAX_PERSON = 0.7, 1.4, 9
_MIN_FILL = 0.65


def heads_of(subjects: Iterable[Track | Sighting]) -> Iterator[Track | Sighting]:
    for subject in subjects:
        if isinstance(subject, Sighting):
            yield from filter(None, [_head(subject)])
            continue
        found = {n: head for n in range(len(subject)) if (head := _head(subject[n]))}
        usual = median([head.size for head in found.values()] or [0])
        # One of another size is a raised hand, or has one in it.
        kept = {n: head for n, head in found.items() if 0.8 < head.size / usual < 1.25}
        if len(kept) > 1:
            rows = [(n, head.image.name, head.box) for n, head in kept.items()]
            yield Track(subject[0].image.parent, rows, [h.polygons for h in kept.values()], "head")


def _head(person: Sighting) -> Sighting | None:
    """The top of the outline, if that is one oval upon shoulders."""
    if person.category != "person" or not person.polygons or person.box.y < 1:
        return None
    corner = np.floor(person.box[:2])
    mask = np.zeros((int(person.box.height) + 2, int(person.box.width) + 2), np.uint8)
    for polygon in person.polygons:
        cv2.fillPoly(mask, [(polygon - corner).astype(np.int32)], (1,))
    widths, heights = mask.sum(1), np.arange(_MIN_HEIGHT - 1, int(len(mask) / _MIN_PERSON))
    widest = np.maximum.accumulate(widths)[(_JAW * heights).astype(int)]
    tall = np.flatnonzero(heights >= _TALLNESS * widest)
    if not len(tall) or tall[0] == 0:  # What is tall at once is a thin arm, or too small a head.
        return None
    height = heights[tall[0]]
    left, _, width, _ = cv2.boundingRect(mask[: int(_JAW * height) + 1])
    head, shoulders = mask[:height, left : left + width], widths[height : 2 * height].max()
    is_upon_body = shoulders >= _MIN_SHOULDERS * width and len(mask) <= _MAX_PERSON * height
    if head.mean() < _MIN_FILL or not is_upon_body:
        return None
    contours, _ = cv2.findContours(head.copy(), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    x, y = (corner + np.array([left, 0])).tolist()
    outline = max(contours, key=cv2.contourArea)[:, 0] + np.array([x, y]) + 0.5
    box = Box(x, y, width, int(height))
    return replace(person, box=box, polygons=(outline.astype(np.float32),), category="head")
