"""A generated clip with known boxes: a beach ball and a fish, before a camera that pans."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from gatrack.geometry import Box, Point
from gatrack.video import Pixels

WIDTH, HEIGHT = 640, 360
FRAME_RATE = 30
_SPRITE = 128
_PAN = 240


def generate_clip(frames: int = 240, seed: int = 0) -> Iterator[tuple[Pixels, dict[str, Box]]]:
    """Each frame, with the boxes of "ball" and "fish"."""
    scene, ball, fish = _scene(np.random.default_rng(seed)), _ball(), _fish()
    for index in range(frames):
        t = index / FRAME_RATE
        left = round(_PAN * (1 - math.cos(0.7 * t)) / 2)
        frame = scene[:, left : left + WIDTH].copy()
        rolling = Point(320 - 220 * math.cos(0.9 * t), 110 + 50 * math.sin(2.3 * t))
        swimming = Point(320 + 200 * math.cos(0.6 * t), 260 + 40 * math.sin(1.4 * t))
        boxes = {
            "ball": _put(frame, ball, rolling, 50 * t, 0.45 + 0.12 * math.sin(t)),
            "fish": _put(frame, fish, swimming, 18 * math.sin(2 * t), 0.7 - 0.15 * math.sin(t)),
        }
        yield frame, boxes


def _scene(rng: np.random.Generator) -> Pixels:
    """Blue water, mottled at several scales and strewn with pebbles."""
    size = (WIDTH + _PAN, HEIGHT)
    water = np.full((HEIGHT, WIDTH + _PAN, 3), (170, 130, 60), np.float32)
    for cells, strength in (4, 22), (16, 12), (64, 6):
        noise = rng.normal(0, strength, (cells, 2 * cells, 1)) * (1, 1, 0.7)
        water += cv2.resize(noise.astype(np.float32), size, interpolation=cv2.INTER_CUBIC)
    scene = water.clip(0, 255).astype(np.uint8)
    for _ in range(60):
        center, axes = rng.integers(0, size).tolist(), rng.integers(4, 18, 2).tolist()
        colour = (rng.integers(70, 170) + rng.integers(-20, 20, 3)).tolist()
        cv2.ellipse(scene, center, axes, rng.uniform(0, 180), 0, 360, colour, -1, cv2.LINE_AA)
    return scene


def _ball() -> Pixels:
    sprite = np.zeros((_SPRITE, _SPRITE, 4), np.uint8)
    white = (245, 245, 245)
    for index, colour in enumerate(
        [(40, 40, 230), white, (30, 210, 250), white, (60, 170, 40), white]
    ):
        cv2.ellipse(sprite, (64, 64), (60, 60), 60 * index, 0, 60, (*colour, 255), -1)
    cv2.circle(sprite, (64, 64), 11, (*white, 255), -1)
    return sprite


def _fish() -> Pixels:
    sprite = np.zeros((_SPRITE, _SPRITE, 4), np.uint8)
    cv2.fillPoly(sprite, [np.array([(90, 64), (124, 38), (124, 90)])], (10, 90, 230, 255))
    cv2.ellipse(sprite, (52, 64), (48, 30), 0, 0, 360, (20, 130, 255, 255), -1)
    for x, reach in (40, 27), (70, 26):
        cv2.ellipse(sprite, (x, 64), (6, reach), 0, 0, 360, (250, 250, 250, 255), -1)
    cv2.circle(sprite, (21, 57), 5, (20, 20, 20, 255), -1)
    return sprite


def _put(frame: Pixels, sprite: Pixels, center: Point, degrees: float, scale: float) -> Box:
    matrix = cv2.getRotationMatrix2D((_SPRITE / 2, _SPRITE / 2), degrees, scale)
    matrix[:, 2] += np.subtract(center, _SPRITE / 2)
    drawn = cv2.warpAffine(sprite, matrix, (WIDTH, HEIGHT))
    x, y, width, height = cv2.boundingRect((drawn[..., 3] > 127).astype(np.uint8))
    region = np.s_[y : y + height, x : x + width]
    frame[region] = drawn[region][..., :3] + frame[region] * (1 - drawn[region][..., 3:] / 255)
    return Box(x, y, width, height)
