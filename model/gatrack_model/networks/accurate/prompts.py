"""From one target's prompt to the mask that its memory starts with."""

from typing import NamedTuple

import torch
from torch import Tensor

from gatrack.geometry import Box
from gatrack_model.formats.thresholds import AccurateThresholds
from gatrack_model.networks.accurate import outlines
from gatrack_model.networks.accurate.sam import (
    BOTTOM_RIGHT,
    MASK_STRIDE,
    NEGATIVE,
    POSITIVE,
    TOP_LEFT,
    Features,
    Masks,
    Sam,
)
from gatrack_model.tracking.marks import Click, Prompt


class Reading(NamedTuple):
    logits: Tensor  # (rows, columns), at MASK_STRIDE
    mask: Tensor  # (size, size), of 0 and 1
    pointer: Tensor
    score: Tensor


def read_prompt(
    sam: Sam, features: Features, prompt: Prompt, crop_size: int, limits: AccurateThresholds
) -> Reading:
    """`features` hold one crop."""
    new = sam.mean.new_tensor
    if prompt.mask is not None:
        return _as_given(sam, features, new(prompt.mask))
    masks = _ask(sam, features, prompt.box, prompt.clicks)
    logits = outlines.within(masks.logits[0], new(prompt.frame.xyxy), crop_size)
    merits = masks.quality[0] - _disobeyed(logits, prompt.clicks)
    if prompt.box is None:
        points = new([click.position for click in prompt.clicks if click.on_object])
        span = torch.cat([*points.aminmax(dim=0)])
        logits = outlines.without_strays(logits, span, crop_size, limits.min_piece_share)
        boxes = outlines.enclose(logits, crop_size)
        cut_off = (boxes[:, :2] < 2).any(1) | (boxes[:, 2:] > crop_size - 2).any(1)
        # What spans the frame, as sea or sky does, is seldom what a click means.
        spans = (outlines.sizes(boxes) > 0.95 * new(prompt.frame[2:])).any(1)
        merits = merits * _stability(logits) - cut_off.float() - spans / 2
        best = merits.argmax()
        return _predicted(logits[best], masks.pointers[0, best], merits[best])

    box = new(prompt.box.xyxy)
    logits = outlines.without_strays(logits, box, crop_size, limits.min_piece_share)
    fits = outlines.overlap(outlines.enclose(logits, crop_size), box)
    # Of two masks that fit, such as a head and its hair, the fuller one is meant.
    fills = (outlines.within(logits, box, crop_size) > 0).sum((1, 2)) * MASK_STRIDE**2
    best = (merits + 2 * fits + fills / prompt.box.area / 2).argmax()
    if fits[best] < limits.min_box_overlap and not prompt.clicks:
        filled = outlines.within(logits.new_full((crop_size, crop_size), 1), box, crop_size)
        return _as_given(sam, features, (filled > 0).float())
    # A caller's box says where the target ends, even if the object goes on. A click's is a guess.
    chosen = logits[best] if prompt.clicks else outlines.within(logits[best], box, crop_size)
    return _predicted(chosen, masks.pointers[0, best], new(1))


def is_part(sam: Sam, features: Features, logits: Tensor, limits: AccurateThresholds) -> Tensor:
    """For each mask, whether a click on it finds a much larger object around it."""
    inside, columns = logits > 0, logits.shape[-1]
    depth = torch.nn.functional.avg_pool2d(inside.float(), 7, 1, 3) + logits / 1000
    cell = depth.flatten(1).argmax(1, keepdim=True)
    deepest = (torch.cat([cell % columns, cell // columns], 1) + 0.5) * MASK_STRIDE
    middle = outlines.centers(outlines.enclose(logits, columns * MASK_STRIDE))[:, :2]
    labels = torch.full_like(cell, POSITIVE)
    found = _joined(*(sam.prompt(features, at[:, None], labels, True) for at in (deepest, middle)))
    around, area = found.logits > 0, inside.sum((1, 2))[:, None]
    encloses = (around & inside[:, None]).sum((2, 3)) > limits.whole_coverage * area
    is_larger = around.sum((2, 3)) > limits.whole_area_factor * area
    return (encloses & is_larger & (found.quality > limits.whole_quality)).any(1)


def _predicted(logits: Tensor, pointer: Tensor, score: Tensor) -> Reading:
    mask = outlines.enlarge(logits[None], len(logits) * MASK_STRIDE)[0] > 0
    return Reading(logits, mask.float(), pointer, score)


def _as_given(sam: Sam, features: Features, mask: Tensor) -> Reading:
    coarse = torch.nn.functional.avg_pool2d(mask[None], MASK_STRIDE)[0]
    # A mask thinner than a cell keeps the cells that it covers most.
    logits = (1 - 2 * coarse / coarse.max().clamp(min=1e-6)) * outlines.BACKGROUND
    return Reading(logits, mask, sam.pointer_of(features, mask[None])[0], mask.new_tensor(1))


def _ask(sam: Sam, features: Features, box: Box | None, clicks: tuple[Click, ...]) -> Masks:
    """SAM's three readings of an ambiguous prompt, and its one reading of a clear one."""
    points = [(*click.position, POSITIVE if click.on_object else NEGATIVE) for click in clicks]
    if box:
        points = [(*box.xyxy[:2], TOP_LEFT), (*box.xyxy[2:], BOTTOM_RIGHT), *points]
    rows = sam.mean.new_tensor([points])
    several = sam.prompt(features, rows[..., :2], rows[..., 2].long(), several=True)
    if len(points) == 1:
        return several
    return _joined(several, sam.prompt(features, rows[..., :2], rows[..., 2].long(), several=False))


def _joined(first: Masks, second: Masks) -> Masks:
    parts = (torch.cat(pair, 1) for pair in zip(first[:3], second[:3], strict=True))
    return Masks._make([*parts, first.presence])


def _disobeyed(logits: Tensor, clicks: tuple[Click, ...]) -> Tensor:
    """For each mask, the share of the clicks that fall on its wrong side."""
    wrong = logits.new_zeros(len(logits))
    for position, on_object in clicks:
        column, row = (min(int(value / MASK_STRIDE), logits.shape[-1] - 1) for value in position)
        wrong += ((logits[:, row, column] > 0) != on_object) / len(clicks)
    return wrong


def _stability(logits: Tensor) -> Tensor:
    """How little each mask changes with its threshold; 0 for an empty one."""
    return (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp(min=1)
