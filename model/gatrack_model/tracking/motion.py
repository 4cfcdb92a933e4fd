"""How targets move: their velocity, where they are expected, and how sure that is."""

import numpy as np

from gatrack import Box, Point
from gatrack_model.tracking.values import Array

COASTING_FRAMES = 30
"""A lost target is expected to keep its velocity for so long."""
# Spreads are in sizes of the target.
FIRST_SPREAD, _MOST_SPREAD = 0.15, 2.0
_SPREAD_PER_UNSEEN_FRAME = 0.03
_REACH, _MOST_GROWTH = 0.7, 2.0
_RATE = 0.22
# A detected target's velocity must carry it past others, so it is a mean over more frames.
_DETECTED_RATE, _FIRST_DETECTED_RATE = 0.08, 1 / 3


def centers(tracks: Array) -> Array:
    middles: Array = tracks["box"][:, :2] + tracks["box"][:, 2:] / 2
    return middles


def expected_centers(tracks: Array) -> Array:
    frames = np.minimum(tracks["unseen"], COASTING_FRAMES)[:, None]
    expected: Array = centers(tracks) + frames * tracks["velocity"]
    return expected


def expected_boxes(tracks: Array) -> Array:
    sizes = tracks["box"][:, 2:]
    return np.concatenate([expected_centers(tracks) - sizes / 2, sizes], 1)


def distances(tracks: Array, boxes: Array) -> Array:
    """From each target's expected box to each of `boxes`. Beyond 1, it cannot have got there."""
    sizes = np.sqrt(tracks["box"][:, 2:].prod(1))[:, None]
    offsets = boxes[:, :2] + boxes[:, 2:] / 2 - expected_centers(tracks)[:, None]
    reach = sizes * (_REACH + _SPREAD_PER_UNSEEN_FRAME * tracks["unseen"][:, None])
    growth = np.log(np.sqrt(boxes[:, 2:].prod(1)) / sizes) / np.log(_MOST_GROWTH)
    apart: Array = np.hypot(np.hypot(offsets[..., 0], offsets[..., 1]) / reach, growth)
    return apart


def coasting(track: Array) -> tuple[Point, Box | None]:
    """One lost target's velocity and expected box, while those still say something."""
    if track["unseen"][0] > COASTING_FRAMES:
        return Point(0, 0), None
    return Point(*track["velocity"][0].tolist()), Box(*expected_boxes(track)[0].tolist())


def spread(tracks: Array, local: Array) -> Array:
    """How far from its window's centre each target may be. Only a `local` one is expected there."""
    spreads: Array = tracks["spread"]
    if any(tracks["lost"].tolist()):
        spreads = spreads + _SPREAD_PER_UNSEEN_FRAME * tracks["lost"] * (tracks["unseen"] + 5)
        spreads = np.where(local, np.minimum(spreads, _MOST_SPREAD), _MOST_SPREAD)
    return spreads


def update(before: Array, after: Array) -> None:
    """Fills in the motion of `after`, once a frame's searches are over."""
    frames, found, was_lost = before["unseen"], ~after["lost"], before["lost"]
    move = (centers(after) - centers(before)) / frames[:, None]
    surprise, size = move - before["velocity"], before["box"][:, 2:]
    error = np.hypot(surprise[:, 0], surprise[:, 1]) / np.sqrt(size[:, 0] * size[:, 1])
    # A doubtful box may be sliding off with whatever hides the target.
    rates = _RATE * after["score"] ** 3
    if any(detected := after["detected"].tolist()):
        steady = (1 / (after["age"] + 1)).clip(_DETECTED_RATE, _FIRST_DETECTED_RATE)
        rates = np.where(detected, np.minimum(frames * steady, 0.7), rates)
    after["velocity"] += (found * rates)[:, None] * surprise
    after["spread"] += _RATE * found * (np.minimum(error, 1) - before["spread"])
    after["move"], after["unseen"] = move, frames * after["lost"]
    if any(was_lost.tolist()):
        returned = found & was_lost & ~after["detected"]
        # How it got there from afar, or from a hint, says nothing of how it moves now.
        far = np.abs(centers(after) - expected_centers(before)) > 2 * after["box"][:, 2:]
        after["velocity"][returned & (far.any(1) | (frames > COASTING_FRAMES) | (frames == 1))] = 0
        after["move"][returned], after["age"][returned] = 0, 0
        after["spread"][returned] = FIRST_SPREAD
