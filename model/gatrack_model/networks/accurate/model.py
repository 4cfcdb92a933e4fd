"""The batched start and step functions: which of SAM's masks to believe, and to remember."""

import math
from pathlib import Path

import torch
from torch import Tensor

from gatrack_model.networks import colours
from gatrack_model.networks.accurate import memory, outlines
from gatrack_model.networks.accurate.prompts import is_part, read_prompt
from gatrack_model.networks.accurate.sam import Features, Masks, Sam, load_library_model, pick
from gatrack_model.networks.colours import ramp
from gatrack_model.networks.model import Outputs, State
from gatrack_model.tracking.marks import Prompt
from gatrack_model.tracking.motion import Rules

CROP_SIZE = 320
RULES = Rules(
    CROP_SIZE,
    min_window_side=48,
    lose_below=0.1,
    regain_nearby_above=0.35,
    regain_afar_above=0.6,
    # A target that is small and off centre scores little, so even a faint trace is followed up.
    second_look_above=2e-4,
    size_rate=0.25,
    momentum=0.5,
    lost_widening=2.5,
    widening_searches=6,
    sweeps_per_return=3,
    outlines=True,
)
# What a mask gains by overlapping the expected box, and loses per e-fold change of its area.
OVERLAP_WEIGHT = 0.2
RESIZE_PENALTY = 0.2
# SAM rates a whole above its parts, so a target that is a part pays this much more for growing.
PART_GROWTH_PENALTY = 1.0
# SAM's presence logit stays a little above zero on clutter, and is far above it on the target.
PRESENCE_OFFSET = 2.0
# Colours go from strange to familiar over these ranges. With strange ones, a target in sight needs
# this much more presence, as a flash of light must not lose it; a lost one cannot be regained.
TRACKED_LIKENESS, RETURN_LIKENESS = (0.2, 0.45), (0.65, 0.85)
STRANGE_OFFSET = 3.5
# A frame is kept in memory above this score, if its box's area is within this factor of expected.
RELIABLE_ABOVE = 0.45
MAX_RESIZE = 1.5
# A lost target's score falls away beyond this factor of its area.
MAX_RETURN_RESIZE = 2.5
# A frame shows a look-alike if the target is certain, yet another mask's box overlaps it less.
CERTAIN_ABOVE = 0.75
RIVAL_OVERLAP = 0.7


class AccurateModel:
    rules = RULES
    lanes = 1
    reports_loss = True
    masks = True
    point_starts = True

    def __init__(self, sam: Sam, device: torch.device) -> None:
        self.device = device
        self._sam = sam

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        sam, features = self._sam, self._sam.encode(crops)
        # Prompts differ in length and padding would change their masks, so each is decoded alone.
        readings = [
            read_prompt(sam, Features(*(maps[row, None] for maps in features)), prompt, CROP_SIZE)
            for row, prompt in enumerate(prompts)
        ]
        logits, masks, pointers, scores = map(torch.stack, zip(*readings, strict=True))
        state = memory.first_state(*sam.remember(features, masks), pointers)
        state["colours"] = colours.first_record(colours.of_masks(crops, logits))
        state["is_part"] = is_part(sam, features, logits)[:, None]
        boxes = outlines.centers(outlines.enclose(logits, CROP_SIZE))
        return Outputs(torch.cat([boxes, scores[:, None]], 1), state, logits)

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        tracking = priors[:, 5] > 0
        features = self._sam.encode(crops)
        found = self._sam.search(features, memory.recall(state, tracking))
        found = found._replace(
            logits=outlines.within(found.logits, priors[:, None, 6:10], CROP_SIZE)
        )
        best, logits, box, growth = _choose(found, priors, state["is_part"])

        seen = colours.of_masks(crops, logits)
        likeness = colours.likeness(state["colours"], seen)
        doubt = PRESENCE_OFFSET + STRANGE_OFFSET * (1 - ramp(likeness, *TRACKED_LIKENESS))
        presence = torch.sigmoid(found.presence - doubt) * (logits.amax((1, 2)) > 0)
        score = presence * pick(found.quality, best)
        sized = (math.log(MAX_RETURN_RESIZE) + 1 - growth.abs()).clamp(0, 1)
        score = torch.where(tracking, score, score * sized * ramp(likeness, *RETURN_LIKENESS))

        rivals = outlines.enclose(torch.maximum(found.logits, logits[:, None]), CROP_SIZE)
        has_rival = outlines.overlap(rivals, box[:, None]).amin(1) < RIVAL_OVERLAP
        verdict = memory.Verdict(
            usable=tracking & (growth < math.log(MAX_RESIZE)),
            reliable=tracking & (growth.abs() < math.log(MAX_RESIZE)) & (score > RELIABLE_ABOVE),
            contested=has_rival & (score > CERTAIN_ABOVE),
        )
        frame = self._sam.remember(features, outlines.enlarge(logits, CROP_SIZE).sigmoid())
        changes = memory.admit(state, *frame, pick(found.pointers, best), verdict)
        changes["colours"] = colours.updated(state["colours"], seen, verdict.reliable)
        return Outputs(torch.cat([outlines.centers(box), score[:, None]], 1), changes, logits)


def _choose(found: Masks, priors: Tensor, part: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The best mask's index, logits and box, and the logarithm of its area over the expected."""
    expected, locality = outlines.corners(priors[:, None, :4]), priors[:, 4:5]
    logits = outlines.without_strays(found.logits, expected, CROP_SIZE)
    boxes = outlines.enclose(logits, CROP_SIZE)
    areas = outlines.sizes(boxes).prod(-1).clamp(min=1e-3)
    growth = torch.log(areas / outlines.sizes(expected).prod(-1))
    best = torch.argmax(
        found.quality
        + OVERLAP_WEIGHT * locality * outlines.overlap(boxes, expected)
        - RESIZE_PENALTY * growth.abs()
        - PART_GROWTH_PENALTY * part * growth.clamp(min=0),
        dim=1,
    )
    return best, pick(logits, best), pick(boxes, best), pick(growth, best)


def load_model(
    folder: Path, device: torch.device, threads: int = 1, half_precision: bool | None = None
) -> AccurateModel:
    """By default, half precision is for CPUs that have bfloat16 instructions."""
    if half_precision is None:
        half_precision = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    torch.set_num_threads(threads if device.type == "cpu" else 1)
    dtype = torch.bfloat16 if half_precision else torch.float32
    with torch.no_grad():
        sam = Sam(load_library_model(folder, CROP_SIZE), memory.FRAME_AGES, device, dtype)
    return AccurateModel(sam, device)
