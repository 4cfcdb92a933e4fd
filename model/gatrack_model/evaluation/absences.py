"""Absences staged in real footage: the target is followed, goes, and comes back elsewhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from random import Random

import cv2
import numpy as np

from gatrack.geometry import Box, Point
from gatrack.video import Pixels
from gatrack_model.datasets import Sequence
from gatrack_model.evaluation.losses import RETURN_FRAMES

KINDS = ("cut", "cover", "occluder", "exit")
LEAD_FRAMES, GONE_FRAMES = 20, 15
LENGTH = LEAD_FRAMES + GONE_FRAMES + RETURN_FRAMES
_BACK = LEAD_FRAMES + GONE_FRAMES
_GOING_FRAMES = 10
_OCCLUDER_SIZE = 1.3

Shift = tuple[int, int]


@dataclass(frozen=True)
class Absence:
    kind: str
    sequence: Sequence
    first: int
    frame: Box
    shifts: list[Shift]
    """How far each picture is moved."""
    elsewhere: Sequence
    """What a cut shows."""

    @property
    def name(self) -> str:
        return f"{self.sequence.name} ({self.kind})"

    @cached_property
    def boxes(self) -> list[Box | None]:
        moved = map(_moved, _stretch(self.sequence, self.first), self.shifts)
        return [
            None if LEAD_FRAMES <= index < _BACK else box.intersection(self.frame)
            for index, box in enumerate(moved)
        ]

    def frames(self) -> Iterator[Pixels]:
        pictures = islice(self.sequence.frames(), self.first, self.first + LENGTH)
        others = cycle(self.elsewhere.frames())
        shots = zip(pictures, _stretch(self.sequence, self.first), self.shifts, strict=True)
        for index, (picture, box, shift) in enumerate(shots):
            gone = LEAD_FRAMES <= index < _BACK
            if gone and self.kind == "cut":
                yield np.asarray(cv2.resize(next(others), picture.shape[1::-1]), np.uint8)
            elif gone and self.kind == "cover":
                yield _covered(picture, box)
            elif index < _BACK and self.kind == "occluder":
                yield _covered(picture, box, _progress(index))
            else:
                yield _shifted(picture, box, shift)


def stage_absences(sequence: Sequence, elsewhere: Sequence, rounds: int) -> list[Absence]:
    """One of each kind per round. It takes `LENGTH` frames in a row that show the target."""
    height, width = next(sequence.frames()).shape[:2]
    frame, run, firsts = Box(0, 0, width, height), 0, []
    for index, box in enumerate(sequence.boxes):
        run = run + 1 if box and box.intersection(frame) else 0
        firsts += [index + 1 - LENGTH] if run >= LENGTH else []
    kinds = [kind for kind in KINDS if kind != "cut" or elsewhere.footage != sequence.footage]
    absences = []
    for number in range(rounds if firsts else 0):
        for kind in kinds:
            rng = Random(f"{sequence.name} {kind} {number}")
            first = rng.choice(firsts)
            boxes = _stretch(sequence, first)
            shifts = _pan_away(boxes[:_BACK], frame) if kind == "exit" else [(0, 0)] * _BACK
            left_at = _moved(boxes[LEAD_FRAMES - 1], shifts[LEAD_FRAMES - 1]).center
            shifts += [_displacement(rng, left_at, boxes[_BACK:], frame)] * RETURN_FRAMES
            absences.append(Absence(kind, sequence, first, frame, shifts, elsewhere))
    return absences


def _stretch(sequence: Sequence, first: int) -> list[Box]:
    return [box for box in sequence.boxes[first : first + LENGTH] if box]


def _moved(box: Box, shift: Shift) -> Box:
    return box._replace(x=box.x + shift[0], y=box.y + shift[1])


def _hull(boxes: list[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*(box.xyxy for box in boxes), strict=True)
    return Box.from_xyxy(min(lefts), min(tops), max(rights), max(bottoms))


def _pan_away(boxes: list[Box], frame: Box) -> list[Shift]:
    """A steady pan that takes the target out by the nearest edge, and keeps it out."""
    left, top, right, bottom = _hull(boxes[LEAD_FRAMES:]).xyxy
    ways = [(-right - 2, 0), (0, -bottom - 2), (frame.width - left + 2, 0)]
    dx, dy = min([*ways, (0, frame.height - top + 2)], key=lambda way: math.hypot(*way))
    return [(round(dx * share), round(dy * share)) for share in map(_progress, range(_BACK))]


def _progress(index: int) -> float:
    """How far a gradual going has come."""
    return min(max(1 + (index - LEAD_FRAMES) / _GOING_FRAMES, 0), 1)


def _displacement(rng: Random, left_at: Point, boxes: list[Box], frame: Box) -> Shift:
    """Keeps the boxes in the frame, a quarter of its diagonal from `left_at` if there is room."""
    left, top, right, bottom = _hull(boxes).xyxy
    ranges = (-left, frame.width - right), (-top, frame.height - bottom)
    shifts = [(round(rng.uniform(*ranges[0])), round(rng.uniform(*ranges[1]))) for _ in range(20)]
    enough = math.hypot(frame.width, frame.height) / 4
    return max(shifts, key=lambda s: min(math.dist(_moved(boxes[0], s).center, left_at), enough))


def _covered(picture: Pixels, box: Box, progress: float = 1) -> Pixels:
    """A patch from the largest strip beside the target, slid over it from the left."""
    height, width = picture.shape[:2]
    patch = Box.from_center(box.center, _OCCLUDER_SIZE * box.width, _OCCLUDER_SIZE * box.height)
    edges = np.add(patch.xyxy, (0, 0, 1, 1)).clip(0, (width, height) * 2)
    left, top, right, bottom = edges.astype(int)
    strips = picture[:top], picture[bottom:], picture[:, :left], picture[:, right:]
    strip = max(strips, key=lambda strip: strip.size)[: bottom - top, : right - left]
    covered = picture.copy()
    texture = strip if strip.size else np.full((1, 1, 3), 128, np.uint8)
    slid = round(progress * (right - left))
    resized = cv2.resize(texture, (right - left, bottom - top))
    covered[top:bottom, left : left + slid] = resized[:, right - left - slid :]
    return covered


def _shifted(picture: Pixels, box: Box, shift: Shift) -> Pixels:
    """What the shift uncovers is filled with a mirror image that lacks the target."""
    if shift == (0, 0):
        return picture
    matrix, size = np.column_stack([np.eye(2), shift]), picture.shape[1::-1]
    nearest = cv2.INTER_NEAREST
    shifted = cv2.warpAffine(
        _covered(picture, box), matrix, size, None, nearest, cv2.BORDER_REFLECT
    )
    cv2.warpAffine(picture, matrix, size, shifted, nearest, cv2.BORDER_TRANSPARENT)
    return np.asarray(shifted, np.uint8)
