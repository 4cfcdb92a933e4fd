"""What the network is trained to do: find the target, box it, mask it, and know if it has."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gatrack_model.networks.fast.network import Candidates, Finding
from gatrack_model.networks.operators import ramp

FIGURES = ("IoU", "followed", "wrong", "score error")
_IDENTITY_TEMPERATURE = 12


class Truth(NamedTuple):
    boxes: Tensor  # In crop pixels, cut off at the frame's edge.
    visible: Tensor  # From 0 to 1: whether enough of the target shows for it to be found.
    clear: Tensor  # And whether nearly all of it does.
    mask: Tensor  # (batch, nodes)
    mask_weights: Tensor


def overlaps(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of boxes given by centre and size."""
    lows = [box[..., :2] - box[..., 2:] / 2 for box in (boxes, others)]
    highs = [box[..., :2] + box[..., 2:] / 2 for box in (boxes, others)]
    shared = area(torch.minimum(*highs) - torch.maximum(*lows))
    hull = area(torch.maximum(*highs) - torch.minimum(*lows))
    union = area(boxes[..., 2:]) + area(others[..., 2:]) - shared
    return shared / union, shared / union - (hull - union) / hull


def area(sizes: Tensor) -> Tensor:
    return sizes[..., 0].clamp(min=0) * sizes[..., 1].clamp(min=0)


def mask_loss(logits: Tensor, truth: Truth) -> Tensor:
    """For each crop."""
    errors = functional.binary_cross_entropy_with_logits(
        logits[..., 0], truth.mask, reduction="none"
    )
    return (errors * truth.mask_weights).mean(1)


def search_loss(
    candidates: Candidates, finding: Finding, truth: Truth, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """For each crop, its loss, and the numerators and denominators of `FIGURES`."""
    cross_entropy = functional.binary_cross_entropy_with_logits
    logits, boxes, visible = candidates.logits, truth.boxes[:, None], truth.visible
    # A radius over half the stride gives even the thinnest object a node.
    distance = (positions - boxes[..., :2]) / (boxes[..., 2:] * 0.25).clamp(min=10)
    central = distance.abs().amax(-1) <= 1
    weights = (-distance.square().sum(-1)).softmax(-1) * visible[:, None]

    iou, generalised = overlaps(candidates.boxes, boxes)
    quality = iou.detach() * central * visible[:, None]
    focal = cross_entropy(logits, quality, reduction="none") * (logits.sigmoid() - quality).square()
    position = -(weights * logits.log_softmax(-1)).sum(1)
    box = (weights * (1 - generalised)).sum(1)

    final_iou, final_generalised = overlaps(finding.box, truth.boxes)
    final_iou = final_iou.detach()
    # The corners of a box on something else are out of the stage's sight.
    corners = (1 - final_generalised) * visible * (final_iou > 0.3)
    on_target = ramp(final_iou, 0.15, 0.45) * visible
    overlap = cross_entropy(finding.overlap[:, 0], final_iou * visible, reduction="none")
    chance = cross_entropy(finding.chance[:, 0], on_target, reduction="none")
    clear = cross_entropy(
        finding.clear[:, 0], ramp(final_iou, 0.45, 0.65) * truth.clear, reduction="none"
    )

    loss = 0.5 * focal.sum(1) + 0.35 * position + 3 * box + 2.5 * corners
    loss = loss + chance + 0.5 * (overlap + clear)
    score, ones = finding.chance[:, 0].detach().sigmoid(), torch.ones_like(visible)
    figures = [
        (final_iou * on_target, on_target),
        (on_target * (score > 0.5), visible),
        ((on_target == 0) * (score > 0.5) * ones, ones),
        ((score - on_target).square(), ones),
    ]
    counts = torch.stack([torch.stack(pair, 1) for pair in figures], 1)
    return loss + 2 * mask_loss(candidates.mask, truth), counts


def identity_loss(
    marked: Tensor, takes: Tensor, seen: Tensor, others: Tensor, is_other: Tensor
) -> Tensor:
    """For each crop: its mark must be nearer to what is `seen` than to other marks and `others`.

    `others` is (batch, any, IDENTITY), and counts where `is_other`. Marks of one take do not.
    """
    twins = (takes[:, None] == takes) & ~torch.eye(
        len(takes), dtype=torch.bool, device=takes.device
    )
    logits = (seen @ marked.mT).masked_fill(twins, -10)
    rivals = (others @ marked[..., None])[..., 0].masked_fill(~is_other, -10)
    logits = _IDENTITY_TEMPERATURE * torch.cat([logits, rivals], 1)
    return -logits.log_softmax(1).diagonal()
