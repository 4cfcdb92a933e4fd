"""The life of a target that a detection starts: it is refreshed, hidden, searched for and ended."""

from collections.abc import Collection
from itertools import count, islice

import numpy as np

from gatrack._frames import Lifetimes
from gatrack_model.tracking.overlaps import crowding, ious
from gatrack_model.tracking.values import Array

SEARCHED_FRAMES = 25
"""For so long a hidden target is searched for. After that, only a detection finds it."""
# Runs of the detector that may miss a target while the network is sure of it.
_PATIENCE = 5
_REFRESH_EVERY = 5
_MOST_CROWDING = 0.4
# A detection with a higher IoU may be a second box on a target, and makes a poor template anyway.
_TAKEN_OVERLAP = 0.4


def newcomers(tracks: Array, found: Array, matches: Array) -> Array:
    """The strong detections that show none of the targets in sight."""
    shown, new = tracks[~tracks["lost"]], found["strong"].copy()
    new[matches[(matches >= 0) & ~tracks["lost"]]] = False
    may_show = (shown["label"][:, None] == found["label"]) | ~shown["detected"][:, None]
    doubles = may_show & (ious(shown["box"], found["box"]) > _TAKEN_OVERLAP)
    rest: Array = found[new & ~doubles.any(0)]
    return rest


def new_ids(how_many: int, first: int, taken: Collection[str]) -> tuple[str, ...]:
    return tuple(islice((name for name in map(str, count(first)) if name not in taken), how_many))


def next_number(first: int, ids: Collection[str]) -> int:
    """Past these ids, so that none comes again. Counting would never reach a longer one."""
    numbers = (int(name) for name in ids if name.isascii() and name.isdecimal() and len(name) < 16)
    return max(first - 1, *numbers, 0) + 1


def are_disowned(tracks: Array) -> Array:
    """Those that the detector has missed too often, as a false detection would be."""
    missed = tracks["undetected"] > np.minimum(_PATIENCE, tracks["hits"] - 1)
    return np.asarray(missed & tracks["detected"])


def are_due_for_a_template(before: Array, tracks: Array) -> Array:
    """Those that have just had a detection, in clear view, and no new template for a while."""
    period = before["age"] // _REFRESH_EVERY
    stale = period > (before["age"] - before["unmatched"]) // _REFRESH_EVERY
    due = stale & (tracks["unmatched"] == 0) & (crowding(tracks) <= _MOST_CROWDING)
    return np.asarray(due & tracks["detected"] & ~tracks["lost"])


def are_over(tracks: Array, lifetimes: Lifetimes) -> Array:
    return np.asarray(tracks["detected"] & (tracks["unseen"] > lifetimes.forget_after_frames))
