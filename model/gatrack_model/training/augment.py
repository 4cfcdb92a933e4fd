"""Random changes of pose, shape and appearance that make one picture stand for many frames."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from gatrack.geometry import Box, Point
from gatrack.video import Pixels
from gatrack_model.networks.fast.network import CROP_SIZE
from gatrack_model.tracking.crops import PADDING_BGR, search_side, warp
from gatrack_model.training.tracks import Sighting

Matrix = NDArray[np.float64]

# Without a polygon, a rounded square predicts a rotated object's box better than its corners do.
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_ROUNDED_SQUARE = np.sign(_CIRCLE) * np.abs(_CIRCLE) ** 0.75
_PIXEL_GRID = np.dstack(np.meshgrid(*[np.arange(CROP_SIZE, dtype=np.float32)] * 2))


def random_pose(rng: Generator, strength: float) -> Matrix:
    """A 2x2 rotation, stretch and shear."""
    # Turning widens a box. If every view were turned, the network would learn to widen them all.
    turn = 1 if rng.random() < 0.4 else 0.15
    spread = (0.2 * turn, 0.1, 0.08 * turn)
    angle, stretch, shear = rng.normal(0, spread).clip(-0.5, 0.5) * strength
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return np.asarray(rotation @ [[math.exp(stretch), shear], [0, math.exp(-stretch)]])


def place(sighting: Sighting, pose: Matrix, center: Point, scale: float) -> tuple[Matrix, Box]:
    """The matrix that shows the posed object at `center` in a crop, and its box there.

    At a `scale` of 1 it has the size that the tracker's own crop would give it.
    """
    box = sighting.box
    rounded = _ROUNDED_SQUARE * (box.width / 2, box.height / 2) + box.center
    outline = (np.concatenate(sighting.polygons) if sighting.polygons else rounded) @ pose.T
    posed = Box.from_xyxy(*outline.min(0), *outline.max(0))
    zoom = scale * CROP_SIZE / search_side(posed.width, posed.height)
    matrix = np.column_stack([pose * zoom, np.subtract(center, np.multiply(posed.center, zoom))])
    return matrix, Box.from_center(center, posed.width * zoom, posed.height * zoom)


@dataclass(frozen=True)
class Sprite:
    """An object cut out of its photo, trimmed to its box."""

    pixels: Pixels
    alpha: NDArray[np.float32]

    def paste(self, crop: Pixels, center: Point) -> Box:
        height, width = self.alpha.shape
        x, y = round(center.x - width / 2), round(center.y - height / 2)
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + width, CROP_SIZE), min(y + height, CROP_SIZE)
        if right > left and bottom > top:
            inside = np.s_[top - y : bottom - y, left - x : right - x]
            alpha, behind = self.alpha[inside], crop[top:bottom, left:right]
            behind[:] = cv2.blendLinear(self.pixels[inside], behind, alpha, 1 - alpha)
        return Box(x, y, width, height)


def cut_out(image: Pixels, sighting: Sighting) -> Pixels:
    """The photo with the object's polygons as a fourth channel."""
    mask = np.zeros(image.shape[:2], np.uint8)
    for polygon in sighting.polygons:
        cv2.fillPoly(mask, [np.round((polygon - 0.5) * 8).astype(np.int32)], (255,), shift=3)
    return np.asarray(cv2.merge([image, mask]), np.uint8)


def draw_sprite(
    rng: Generator, cutout: Pixels, sighting: Sighting, pose: Matrix, scale: float, bend_px: float
) -> Sprite:
    """Pose a cut-out and bend it smoothly, as limbs and cloth move."""
    matrix, _ = place(sighting, pose, Point(CROP_SIZE / 2, CROP_SIZE / 2), scale)
    drawn: cv2.typing.MatLike = warp(cutout, matrix, CROP_SIZE, (0, 0, 0, 0))
    if bend_px:
        coarse = rng.normal(0, bend_px, (8, 8, 2)).astype(np.float32)
        field = cv2.resize(coarse, (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_CUBIC)
        columns, rows = cv2.split(_PIXEL_GRID + field)
        drawn = cv2.remap(drawn, columns, rows, cv2.INTER_LINEAR)
    x, y, width, height = cv2.boundingRect((drawn[..., 3] > 100).astype(np.uint8))
    drawn = drawn[y : y + max(height, 1), x : x + max(width, 1)]
    alpha = cv2.GaussianBlur(drawn[..., 3].astype(np.float32) / 255, (3, 3), 0.6)
    return Sprite(np.ascontiguousarray(drawn[..., :3], np.uint8), np.asarray(alpha, np.float32))


def cover(rng: Generator, crop: Pixels, area: Box, texture: Pixels) -> None:
    """Hide all of `area` behind a block, a post or a blob of `texture`."""
    shape, outline = rng.integers(3), _ROUNDED_SQUARE * rng.uniform(1.2, 1.5, (len(_ANGLES), 1))
    if shape:
        outline = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (1, 1 if shape == 1 else 20)
    mask = np.zeros(crop.shape[:2], np.float32)
    corners = outline * (area.width / 2, area.height / 2) + area.center
    cv2.fillPoly(mask, [np.round(corners).astype(np.int32)], (1,))
    alpha = cv2.blur(mask, (int(rng.choice((1, 3, 5))),) * 2)
    crop[:] = cv2.blendLinear(texture, crop, alpha, 1 - alpha)


def end_frame(rng: Generator, crop: Pixels, box: Box, beyond: float) -> Box | None:
    """Put an edge of the frame across the box, with this share of it outside. Gives the rest."""
    axis, near = int(rng.integers(2)), rng.random() < 0.5
    edge = box[axis] + box[axis + 2] * (beyond if near else 1 - beyond)
    edge = min(max(round(edge), 0), CROP_SIZE)
    crop.swapaxes(0, 1 - axis)[np.s_[:edge] if near else np.s_[edge:]] = PADDING_BGR
    inside = [-CROP_SIZE, -CROP_SIZE, 2 * CROP_SIZE, 2 * CROP_SIZE]
    inside[axis if near else axis + 2] = edge
    return box.intersection(Box.from_xyxy(*inside))


def recolour(image: Pixels, mixing: Matrix) -> Pixels:
    """Mix the three colour channels; a fourth stays as it is."""
    full = np.eye(image.shape[2])
    full[:3, :3] = mixing
    return np.asarray(cv2.transform(image, full), np.uint8)


def random_palette(rng: Generator) -> Matrix:
    """Colours for all views of an object, so that no object can be learned by heart."""
    choice = rng.random()
    if choice < 0.12:
        return np.tile([0.114, 0.587, 0.299], (3, 1))
    return np.eye(3)[rng.permutation(3)] if choice < 0.35 else np.eye(3)


def random_lighting(rng: Generator, palette: Matrix) -> Matrix:
    """A 3x4 transform of colours."""
    strength = 2.2 if rng.random() < 0.2 else 0.8
    tint = np.exp(rng.normal(0, 0.04 * strength, 3 if palette.max() == 1 else 1))
    gain, contrast = np.exp(rng.normal(0, (0.18 * strength, 0.12 * strength)))
    mixing = palette * (gain * contrast * tint).reshape(-1, 1)
    return np.column_stack([mixing, np.full(3, 115 * gain * (1 - contrast))])


def degrade(rng: Generator, crop: Pixels, lighting: Matrix, resolution: float) -> Pixels:
    """Lighting, blur, lost resolution and compression, as they vary between frames."""
    image: cv2.typing.MatLike = cv2.transform(crop, lighting)
    if rng.random() < 0.15:
        kernel = np.zeros((11, 11), np.float32)
        dx, dy = (int(reach) for reach in rng.integers(-5, 6, 2))
        cv2.line(kernel, (5 - dx, 5 - dy), (5 + dx, 5 + dy), (1,))
        image = cv2.filter2D(image, -1, kernel / kernel.sum())
    if resolution < 1:
        small = round(CROP_SIZE * resolution)
        image = cv2.resize(cv2.blur(image, (3, 3)), (small, small))
    if rng.random() < 0.3:
        _, jpeg = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 90))))
        image = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return np.asarray(cv2.resize(image, (CROP_SIZE, CROP_SIZE)), np.uint8)
