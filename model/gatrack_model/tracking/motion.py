"""How targets move: their velocity, where they are expected, and how sure that is."""

import numpy as np

from gatrack import Box, Point
from gatrack_model.tracking.values import Array

COASTING_FRAMES = 30
"""A lost target is expected to keep its velocity for so long."""
# Spreads are in sizes of the target.
FIRST_SPREAD, _MOST_SPREAD = 0.15, 2.0
_SPREAD_PER_UNSEEN_FRAME = 0.03
_RATE = 0.22


def centers(tracks: Array) -> Array:
    middles: Array = tracks["box"][:, :2] + tracks["box"][:, 2:] / 2
    return middles


def expected_centers(tracks: Array) -> Array:
    frames = np.minimum(tracks["unseen"], COASTING_FRAMES)[:, None]
    expected: Array = centers(tracks) + frames * tracks["velocity"]
    return expected


def coasting(track: Array) -> tuple[Point, Box | None]:
    """One lost target's velocity and expected box, while those still say something."""
    if track["unseen"][0] > COASTING_FRAMES:
        return Point(0, 0), None
    center, velocity = expected_centers(track)[0].tolist(), track["velocity"][0].tolist()
    return Point(*velocity), Box.from_center(Point(*center), *track["box"][0, 2:].tolist())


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
    after["velocity"] += (_RATE * found * after["score"] ** 3)[:, None] * surprise
    after["spread"] += _RATE * found * (np.minimum(error, 1) - before["spread"])
    after["move"], after["unseen"] = move, frames * after["lost"]
    if any(was_lost.tolist()):
        returned = found & was_lost
        # How it got there from afar, or from a hint, says nothing of how it moves now.
        far = np.abs(centers(after) - expected_centers(before)) > 2 * after["box"][:, 2:]
        after["velocity"][returned & (far.any(1) | (frames > COASTING_FRAMES) | (frames == 1))] = 0
        after["move"][returned], after["age"][returned] = 0, 0
        after["spread"][returned] = FIRST_SPREAD
