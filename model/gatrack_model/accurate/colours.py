"""A target's colours, as a check on its identity.

SAM finds objects well and tells them apart badly: with its target gone, it is sure of any
person who walks into the crop.
"""

import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 6
_RATE = 0.1


def histogram(crops: Tensor, logits: Tensor) -> Tensor:
    """The share of each mask that has each colour, as (batch, colours)."""
    cells = functional.adaptive_avg_pool2d(crops.permute(0, 3, 1, 2).float(), logits.shape[-1])
    # Each pixel is split between the two nearest levels, so that a small change stays small.
    levels = torch.arange(_LEVELS, device=crops.device).view(-1, 1)
    scaled = cells.flatten(2)[:, :, None] * ((_LEVELS - 1) / 255)
    blue, green, red = (1 - (scaled - levels).abs()).clamp(min=0).unbind(1)
    inside = (logits > 0).flatten(1)[:, None]
    counts = ((blue[:, :, None] * green[:, None]).flatten(1, 2) @ (red * inside).mT).flatten(1)
    return counts / counts.sum(1, keepdim=True).clamp(min=1e-6)


def first_record(seen: Tensor) -> Tensor:
    """(batch, 2, colours): the marked frame's histogram, and a running average."""
    return torch.stack([seen, seen], 1)


def updated(record: Tensor, seen: Tensor, wanted: Tensor) -> Tensor:
    return torch.stack([record[:, 0], record[:, 1].lerp(seen, _RATE * wanted[:, None])], 1)


def likeness(record: Tensor, seen: Tensor) -> Tensor:
    """The Bhattacharyya coefficient with the closer of the two: 1 if alike, 0 if disjoint."""
    return (record * seen[:, None]).sqrt().sum(-1).amax(1)
