"""How boxes overlap. A result has a row for each of `boxes`, and a column for each of `others`."""

import numpy as np

from gatrack_model.tracking.values import Array


def ious(boxes: Array, others: Array) -> Array:
    shared = _shared_areas(boxes, others)
    overlaps: Array = shared / (boxes[:, 2:].prod(1)[:, None] + others[:, 2:].prod(1) - shared)
    return overlaps


def shares(boxes: Array, others: Array) -> Array:
    """How much of each box lies in each other one."""
    inside: Array = _shared_areas(boxes, others) / boxes[:, 2:].prod(1)[:, None]
    return inside


def crowding(tracks: Array) -> Array:
    """How much of each target the others in sight may hide, from 0 to 1."""
    covered = shares(tracks["box"], tracks["box"]) * ~tracks["lost"]
    np.fill_diagonal(covered, 0)
    return np.asarray(np.minimum(covered.sum(1), 1))


def _shared_areas(boxes: Array, others: Array) -> Array:
    (x, y, width, height), (left, top, across, down) = boxes.T[..., None], others.T
    widths = np.minimum(x + width, left + across) - np.maximum(x, left)
    heights = np.minimum(y + height, top + down) - np.maximum(y, top)
    areas: Array = np.maximum(widths, 0) * np.maximum(heights, 0)
    return areas
