"""Batched operators that several networks use. Regions are centre and size, in crop pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Pooler(NamedTuple):
    """Precise RoI pooling: each cell's exact mean of the bilinear surface through the samples."""

    across: Tensor  # (batch, 1, cells, side)
    down: Tensor  # (batch, cells, side)

    def __call__(self, grid: Tensor) -> Tensor:
        """From (batch, side, side, channels) to (batch, cells * cells, channels)."""
        rows = torch.unflatten(self.down @ grid.flatten(2), 2, (grid.shape[1], -1))
        return (self.across @ rows).flatten(1, 2)


def poolers(
    regions: Tensor, cells: int, crop_size: int, lattices: Sequence[tuple[int, float]]
) -> list[Pooler]:
    """One for each lattice: a stride, and the crop pixel of its first sample.

    Their weights are worked out side by side, since small operators cost the same at any size.
    """
    device = regions.device
    samples = [torch.arange(0, crop_size, stride, device=device) + at for stride, at in lattices]
    strides = [torch.full_like(row, step) for row, (step, _) in zip(samples, lattices, strict=True)]
    places, stride = torch.cat(samples), torch.cat(strides)
    center, size = regions[..., None, None].chunk(2, 1)
    fractions = torch.arange(cells + 1, device=device)[:, None] / cells - 0.5
    reach = ((center + size * fractions - places) / stride).clamp(-1, 1)
    swept = reach * (2 - reach.abs())  # Twice the integral of a sample's tent.
    weights = (swept[:, :, 1:] - swept[:, :, :-1]) * (cells / 2 * stride) / size
    sides = [len(row) for row in samples]
    across, down = (torch.split(part, sides, -1) for part in (weights[:, :1], weights[:, 1]))
    return list(map(Pooler, across, down))


def correlate_channels(maps: Tensor, kernels: Tensor) -> Tensor:
    """Depth-wise correlation: each channel of each map with that of its own kernel, unpadded."""
    filters = kernels.flatten(0, 1)[:, None]
    scores = functional.conv2d(maps.flatten(0, 1)[None], filters, groups=len(filters))
    return torch.unflatten(scores[0], 0, maps.shape[:2])


def ramp(values: Tensor, low: float, high: float) -> Tensor:
    """A weight that is 0 up to `low`, and 1 from `high` on."""
    return ((values - low) / (high - low)).clamp(0, 1)
