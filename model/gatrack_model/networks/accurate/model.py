"""The batched start and step functions: which of SAM's masks to believe, and to remember."""

import math
from pathlib import Path

import torch
from torch import Tensor

from gatrack_model.formats.designs import CROP_SIZES
from gatrack_model.formats.thresholds import AccurateThresholds
from gatrack_model.networks.accurate import colours, memory, outlines
from gatrack_model.networks.accurate.prompts import is_part, read_prompt
from gatrack_model.networks.accurate.sam import Features, Masks, Sam, load_library_model, pick
from gatrack_model.networks.model import Outputs, State
from gatrack_model.networks.operators import ramp
from gatrack_model.tracking.marks import Prompt

CROP_SIZE = CROP_SIZES["accurate"]


class AccurateModel:
    def __init__(self, sam: Sam, limits: AccurateThresholds) -> None:
        self._sam = sam
        self._limits = limits

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        sam, limits, features = self._sam, self._limits, self._sam.encode(crops)
        # Prompts differ in length and padding would change their masks, so each is decoded alone.
        readings = [
            read_prompt(
                sam, Features(*(maps[row, None] for maps in features)), prompt, CROP_SIZE, limits
            )
            for row, prompt in enumerate(prompts)
        ]
        logits, masks, pointers, scores = map(torch.stack, zip(*readings, strict=True))
        state = memory.first_state(*sam.remember(features, masks), pointers)
        state["colours"] = colours.first_record(colours.of_masks(crops, logits))
        state["is_part"] = is_part(sam, features, logits, limits)[:, None]
        boxes = outlines.centers(outlines.enclose(logits, CROP_SIZE))
        return Outputs(torch.cat([boxes, scores[:, None]], 1), state, logits)

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        limits, tracking = self._limits, priors[:, 5] > 0
        features = self._sam.encode(crops)
        found = self._sam.search(features, memory.recall(state, tracking))
        found = found._replace(
            logits=outlines.within(found.logits, priors[:, None, 6:10], CROP_SIZE)
        )
        best, logits, box, growth = _choose(found, priors, state["is_part"], limits)

        seen = colours.of_masks(crops, logits)
        likeness = colours.likeness(state["colours"], seen)
        familiar = ramp(likeness, limits.tracked_likeness_from, limits.tracked_likeness_to)
        doubt = limits.presence_offset + limits.strange_offset * (1 - familiar)
        presence = torch.sigmoid(found.presence - doubt) * (logits.amax((1, 2)) > 0)
        score = presence * pick(found.quality, best)
        sized = (math.log(limits.max_return_resize) + 1 - growth.abs()).clamp(0, 1)
        alike = ramp(likeness, limits.return_likeness_from, limits.return_likeness_to)
        score = torch.where(tracking, score, score * sized * alike)

        rivals = outlines.enclose(torch.maximum(found.logits, logits[:, None]), CROP_SIZE)
        has_rival = outlines.overlap(rivals, box[:, None]).amin(1) < limits.rival_overlap
        verdict = memory.Verdict(
            usable=tracking & (growth < math.log(limits.max_resize)),
            reliable=tracking
            & (growth.abs() < math.log(limits.max_resize))
            & (score > limits.reliable_above),
            contested=has_rival & (score > limits.certain_above),
        )
        frame = self._sam.remember(features, outlines.enlarge(logits, CROP_SIZE).sigmoid())
        changes = memory.admit(state, *frame, pick(found.pointers, best), verdict)
        changes["colours"] = colours.updated(
            state["colours"], seen, limits.colour_rate * verdict.reliable
        )
        return Outputs(torch.cat([outlines.centers(box), score[:, None]], 1), changes, logits)


def _choose(
    found: Masks, priors: Tensor, part: Tensor, limits: AccurateThresholds
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The best mask's index, logits and box, and the logarithm of its area over the expected."""
    expected, locality = outlines.corners(priors[:, None, :4]), priors[:, 4:5]
    logits = outlines.without_strays(found.logits, expected, CROP_SIZE, limits.min_piece_share)
    boxes = outlines.enclose(logits, CROP_SIZE)
    areas = outlines.sizes(boxes).prod(-1).clamp(min=1e-3)
    growth = torch.log(areas / outlines.sizes(expected).prod(-1))
    best = torch.argmax(
        found.quality
        + limits.overlap_weight * locality * outlines.overlap(boxes, expected)
        - limits.resize_penalty * growth.abs()
        - limits.part_growth_penalty * part * growth.clamp(min=0),
        dim=1,
    )
    return best, pick(logits, best), pick(boxes, best), pick(growth, best)


def load_accurate(
    folder: Path, limits: AccurateThresholds, device: torch.device, half_precision: bool | None
) -> AccurateModel:
    """By default, half precision is for CPUs that have bfloat16 instructions."""
    if half_precision is None:
        half_precision = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    dtype = torch.bfloat16 if half_precision else torch.float32
    with torch.no_grad():
        sam = Sam(load_library_model(folder, CROP_SIZE), memory.FRAME_AGES, device, dtype)
    return AccurateModel(sam, limits)
