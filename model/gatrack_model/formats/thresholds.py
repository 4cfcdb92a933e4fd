"""Every number that a model's tracking is tuned by. A model file holds its own as one value.

Files before version 4 hold none, so what they get stays as it is when new weights ship.
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from gatrack_model.formats.designs import CgacdDesign, Design, SiamGatDesign

_DIVISORS = ("min_window_side", "context", "sweep_pitch")


@dataclass(frozen=True, kw_only=True)
class SearchThresholds:
    """For a model that can lose its target, and search for it again."""

    min_window_side: float
    """Any motion leaves a window that is too small; in a large one, a 4 px target is not known."""
    context: float = 1
    """The window's side, as a share of `search_side`."""
    size_rate: float
    """How much of a change in size is expected to last, at a score of 1."""
    lose_below: float = 0.1
    doubt_below: float = 0
    """A score below this adds the difference to a target's doubt, and one above takes it off."""
    most_doubt: float = 2
    """With more doubt than this, a target is lost."""
    regain_nearby_above: float
    regain_afar_above: float
    """The highest of the three scores, since a sweep of the frame meets many look-alikes."""
    confirm_above: float
    """From this score on, what a wide or cut-off window shows gets a second, better crop."""
    lost_widening: float
    """How many times as wide the windows get while a target is lost."""
    widening_searches: int = 1
    """Searches that the widening takes. Most losses are brief, so the sweep waits for them."""
    sweeps_per_return: int
    """Windows of the sweep between two at the last known place."""
    sweep_pitch: float
    """The distance between the windows of a sweep, as a share of their side."""
    searches_per_frame: int = 1
    """The most that one frame gets. Each may take a second crop to confirm it."""
    waiting_frames: float = 0
    """For so long, a lost target's first search in each frame is a close one where it should be."""
    merge_overlap: float
    """Above this IoU, two targets that were marked apart are on one object."""


@dataclass(frozen=True, kw_only=True)
class FastThresholds(SearchThresholds):
    min_window_side: float = 16
    context: float = 0.6
    size_rate: float = 0.6
    lose_below: float = 0.12
    doubt_below: float = 0.8
    regain_nearby_above: float = 0.75
    regain_afar_above: float = 0.95
    confirm_above: float = 0.1
    lost_widening: float = 2.7
    sweeps_per_return: int = 5
    sweep_pitch: float = 0.85
    searches_per_frame: int = 2
    waiting_frames: float = 30
    merge_overlap: float = 0.65

    after_cut_above: float = 0.995
    """The score that a target needs after a cut to another scene."""
    eager_frames: float = 60
    """After so long a lost target gets one search a frame, and after five times that, fewer."""
    erratic_widening: float = 1
    """How much wider a window gets for each of its sizes that a target is usually off by."""
    brightness: float = 0.48
    """A crop whose middle is darker than this share of white is brightened to it."""
    adapt_every: int = 6
    adapt_above: float = 0.6
    """Every so many frames, a crop with this chance of a clear view becomes the recent one."""
    identity_rate: float = 0.1
    """How fast the target's usual identity follows those crops."""


@dataclass(frozen=True, kw_only=True)
class AccurateThresholds(SearchThresholds):
    min_window_side: float = 48
    momentum: float = 0.5
    """How much of the last move is expected again."""
    size_rate: float = 0.25
    regain_nearby_above: float = 0.35
    regain_afar_above: float = 0.6
    confirm_above: float = 2e-4
    """A target that is small and off centre scores little, so even a faint trace is followed up."""
    lost_widening: float = 2.5
    widening_searches: int = 6
    sweeps_per_return: int = 3
    sweep_pitch: float = 0.7
    merge_overlap: float = 0.8

    colour_rate: float = 0.1
    """How fast the target's usual colours follow those seen."""
    return_likeness_from: float = 0.65
    return_likeness_to: float = 0.85
    """Over this range of likeness in colour, a lost target's top score goes from 0 to 1."""
    overlap_weight: float = 0.2
    resize_penalty: float = 0.2
    """What a mask gains by overlapping the expected box, and loses per e-fold change of area."""
    part_growth_penalty: float = 1
    """SAM rates a whole above its parts, so a target that is a part pays more for growing."""
    presence_offset: float = 2
    """SAM's presence logit stays a little above zero on clutter, and far above on the target."""
    tracked_likeness_from: float = 0.2
    tracked_likeness_to: float = 0.45
    strange_offset: float = 3.5
    """Below this range of likeness in colour, a target in sight needs this much more presence."""
    reliable_above: float = 0.45
    max_resize: float = 1.5
    """A frame is remembered above this score, if its area is within this factor of expected."""
    max_return_resize: float = 2.5
    """A lost target's score falls away beyond this factor of its area."""
    certain_above: float = 0.75
    rival_overlap: float = 0.7
    """A frame shows a look-alike if the target is certain, yet another mask overlaps it less."""
    min_piece_share: float = 0.15
    """A separate piece of a mask is kept if it has this share of the heaviest piece's weight."""
    min_box_overlap: float = 0.4
    """If the best mask's box overlaps a marked box by less, the box itself is the mask."""
    whole_coverage: float = 0.8
    whole_area_factor: float = 1.6
    whole_quality: float = 0.25
    """A whole covers this share of its part, is this much larger, and has this predicted IoU."""
    closer_view_penalty: float = 0.05
    """People click on an object far more often than on one of its parts, as close views find."""


@dataclass(frozen=True)
class PublishedThresholds:
    """The authors' three tracking parameters."""

    size_rate: float
    penalty: float
    window_influence: float


Thresholds = FastThresholds | AccurateThresholds | PublishedThresholds

SIAMGAT_PRESETS = {
    "otb": PublishedThresholds(0.28, 0.16, 0.40),
    "uav123": PublishedThresholds(0.24, 0.04, 0.04),
    "got10k": PublishedThresholds(0.70, 0.02, 0.35),
    "lasot": PublishedThresholds(0.35, 0.05, 0.18),
}


def default_thresholds(design: Design) -> Thresholds:
    if isinstance(design, SiamGatDesign):
        return SIAMGAT_PRESETS[design.preset]
    if isinstance(design, CgacdDesign):
        return PublishedThresholds(0.2, 0.055, 0.42)
    return FastThresholds()


def earlier_fast_thresholds(stored: dict[str, Any]) -> dict[str, Any]:
    """For weights from before version 5, given those thresholds that their file holds.

    Their score is the box's overlap, and their crops were 192 px wide at the same zoom.
    """
    scores = {"lose_below": 0.1, "regain_nearby_above": 0.55, "regain_afar_above": 0.65}
    scores["after_cut_above"] = scores["regain_afar_above"]
    usual = scores | {"confirm_above": 0.05, "adapt_above": 0.65, "size_rate": 0.6}
    kept = {name: stored[name] for name in stored.keys() & asdict(FastThresholds()).keys()}
    windows = {"context": 192 / 224, "min_window_side": 24}
    windows = {name: stored.get(name, side) * 128 / 192 for name, side in windows.items()}
    return usual | kept | windows | {"brightness": 0, "adapt_every": 1, "doubt_below": 0}


def parse_thresholds(design: Design, stored: dict[str, Any]) -> Thresholds:
    """The family's defaults, with those that a file holds. Raises ValueError, with the cause."""
    defaults = default_thresholds(design)
    kinds = {field.name: field.type for field in fields(defaults)}
    for name, value in stored.items():
        if name not in kinds:
            raise ValueError(f"{design.family} has no threshold {name!r}")
        if kinds[name] is int and not (type(value) is int and 1 <= value <= 100):
            raise ValueError(f"{name} is {value!r}, not a whole number from 1 to 100")
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value!r}, not a finite number from 0")
        if name in _DIVISORS and not value:
            raise ValueError(f"{name} must be above 0")
    thresholds = replace(defaults, **stored)
    if isinstance(thresholds, FastThresholds) and thresholds.brightness >= 1:
        raise ValueError("brightness must be below 1")
    return thresholds
