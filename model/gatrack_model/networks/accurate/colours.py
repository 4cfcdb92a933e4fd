"""A target's colours, as a check on its identity.

SAM finds objects well and tells them apart badly: with the target gone, it is sure of any person
who walks into the crop.
"""

import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 6
COLOURS = _LEVELS**3


def of_masks(crops: Tensor, logits: Tensor) -> Tensor:
    cells = functional.adaptive_avg_pool2d(crops.permute(0, 3, 1, 2).float(), logits.shape[-1])
    return histogram(cells.flatten(2), (logits > 0).flatten(1)[:, None])


def histogram(cells: Tensor, weights: Tensor) -> Tensor:
    """Each colour's share, as (..., colours), of weighted cells that are (..., 3, count)."""
    # Each pixel is split between the two nearest levels, so that a small change stays small.
    levels = torch.arange(_LEVELS, device=cells.device).view(-1, 1)
    scaled = cells[..., None, :] * ((_LEVELS - 1) / 255)
    blue, green, red = (1 - (scaled - levels).abs()).clamp(min=0).unbind(-3)
    pairs = (blue[..., None, :] * green[..., None, :, :]).flatten(-3, -2)
    counts = (pairs @ (red * weights).mT).flatten(-2)
    return counts / counts.sum(-1, keepdim=True).clamp(min=1e-6)


def first_record(seen: Tensor) -> Tensor:
    """(..., 2, colours): the marked frame's histogram, and a running average."""
    return torch.stack([seen, seen], -2)


def updated(record: Tensor, seen: Tensor, rates: Tensor) -> Tensor:
    marked, average = record.unbind(-2)
    return torch.stack([marked, average.lerp(seen, rates[..., None])], -2)


def likeness(record: Tensor, seen: Tensor) -> Tensor:
    """The Bhattacharyya coefficient with the closer of the two: 1 if alike, 0 if disjoint."""
    return (record * seen[..., None, :]).sqrt().sum(-1).amax(-1)
