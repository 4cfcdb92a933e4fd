"""What passes between `FrameTracker`, the backends, and whoever drives them."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gatrack import Result, Target
from gatrack.video import Pixels
from gatrack_model.formats.designs import CROP_SIZES
from gatrack_model.formats.thresholds import AccurateThresholds, SearchThresholds, Thresholds
from gatrack_model.tracking.crops import Window
from gatrack_model.tracking.marks import Mark, Prompt

T = TypeVar("T")
Array = NDArray[Any]
Nodes = dict[str, Array]
"""What the node cache holds for one target: arrays of fixed shapes, by name."""

TRACK = np.dtype(
    [
        ("box", float, 4),  # Where it was last seen, at its smoothed size: x, y, width, height.
        ("shown", float, 4),  # What this frame's result gives, before the frame's edge cuts it.
        ("move", float, 2),  # Its last move.
        ("velocity", float, 2),  # A running mean of its moves, in pixels a frame.
        ("spread", float),  # A running mean of how far off it was from where expected, in sizes.
        ("score", float),
        ("doubt", float),  # By how much its latest scores have fallen short, in sum.
        ("lost", bool),
        ("unseen", int),  # Frames since it was last seen or hinted at.
        ("age", int),  # Frames since it was marked or found again.
        ("misses", int),  # Fruitless searches since it was last seen or hinted at.
        ("padding", int, 3),  # For the published trackers, the colour beyond the frame.
        ("companions", object),  # The ids of the targets that its mark overlapped.
        ("scene", object),  # The last frame of the scene that it was seen in, as a thumbnail.
        ("detected", bool),  # Whether a detection started it, and not a caller's mark.
        ("label", object),
        ("hits", int),  # The detections that it has had.
        ("undetected", int),  # Runs of the detector since its last detection.
        ("unmatched", int),  # Frames since then.
    ]
)
DETECTION = np.dtype(
    [
        ("box", float, 4),  # Whole where the frame's edge cuts it off, as a track's is.
        ("score", float),
        ("strong", bool),  # Whether it may start a target. A weak one only continues one.
        ("label", object),
        ("mark", object),
    ]
)


def blank_tracks(count: int) -> Array:
    tracks = np.zeros(count, TRACK)
    tracks["companions"], tracks["scene"], tracks["label"] = frozenset(), None, ""
    return tracks


def lose(before: Array, tracks: Array, row: int) -> None:
    """Takes back what this frame's search found of one target."""
    tracks[row] = before[row]
    tracks["lost"][row], tracks["score"][row] = True, 0
    tracks["misses"][row] += 1


class Prior(NamedTuple):
    """The columns of what a step is told beside its crop, in crop pixels."""

    center_x: float
    center_y: float
    width: float
    height: float
    locality: float  # 1 if the expected centre means anything, else 0.
    in_sight: float  # 0 if the target is lost, else 1.
    frame_left: float
    frame_top: float
    frame_right: float
    frame_bottom: float
    zoom: float  # Crop pixels to one of the frame.
    spread: float  # How far off the expected centre tends to be.
    adapting: float  # 1 if `fast` may make this crop its recent one, else 0.


COLUMNS = {name: slice(index, index + 1) for index, name in enumerate(Prior._fields)}
"""Each field of `Prior`, for rows of them."""


class Start(NamedTuple):
    """Asks the network to learn targets from their template crops."""

    crops: list[Pixels]
    prompts: list[Prompt]


class Step(NamedTuple):
    """Asks the network to find targets in their search crops."""

    crops: list[Pixels]
    priors: Array
    slots: list[int]


class Found(NamedTuple):
    """The network's answer, with a row for each crop."""

    boxes: Array  # Centre x, centre y, width and height in crop pixels, then the score.
    masks: list[Array]  # Logits over each crop, from a model that has masks.
    nodes: list[Nodes]  # From a start. A step's changes stay in the backend, staged.


Job = Generator[Start | Step, Found, T]
Cut = Callable[[list[Window]], list[Pixels]]
"""Gives the crops of some windows of the frame."""


class Plan(NamedTuple):
    """A session's targets once a frame's edits are applied."""

    ids: tuple[str, ...]
    tracks: Array
    marks: Mapping[int, Mark] = {}  # By row.
    detections: Array | None = None  # None if no detector ran.
    room: int = 0  # How many targets they may start.

    def with_room(self, free: int) -> "Plan":
        return self if self.room <= free else self._replace(room=max(free, 0))


class Update(NamedTuple):
    """All that one frame changes. Nothing has changed until it is committed."""

    results: dict[str, Target]
    tracks: Array
    marked: dict[str, Nodes]  # Of a target that a detection refreshes, only the template.
    staged: list[str]  # The targets whose last step the cache should keep.
    next_number: int  # The least id that a detection may give its target from now on.
    started: tuple[str, ...] = ()
    ended: tuple[str, ...] = ()
    unstarted: int = 0

    def within(self, most_targets: int) -> "Update":
        """Without the weakest newcomers, if another session has taken their room meanwhile."""
        kept = max(len(self.started) + most_targets - len(self.results), 0)
        if not (left_out := set(self.started[kept:])):
            return self
        return self._replace(
            results={name: each for name, each in self.results.items() if name not in left_out},
            tracks=self.tracks[[name not in left_out for name in self.results]],
            marked={name: each for name, each in self.marked.items() if name not in left_out},
            started=self.started[:kept],
            unstarted=self.unstarted + len(left_out),
        )

    def result(self, frame_id: int, timestamp: float | None) -> Result:
        changes = self.started, self.ended, self.unstarted
        return Result(frame_id, timestamp, self.results, (), *changes)


@dataclass(frozen=True)
class Model:
    """What tracking needs to know of a model."""

    name: str
    digest: str
    family: str
    thresholds: Thresholds

    @cached_property
    def crop_size(self) -> int:
        return CROP_SIZES[self.family]

    @cached_property
    def masks(self) -> bool:
        """Whether it takes masks and clicks. Its boxes are then exact, but end with the crop."""
        return isinstance(self.thresholds, AccurateThresholds)

    @property
    def reports_loss(self) -> bool:
        return isinstance(self.thresholds, SearchThresholds)
