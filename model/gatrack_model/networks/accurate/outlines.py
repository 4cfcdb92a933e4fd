"""Geometry of mask logits, on the device and with fixed shapes.

Boxes here are (left, top, right, bottom) in crop pixels. Leading dimensions broadcast.
"""

import torch
from torch import Tensor
from torch.nn import functional

BACKGROUND = -10.0


def corners(boxes: Tensor) -> Tensor:
    """From centre and size."""
    half = boxes[..., 2:] / 2
    return torch.cat([boxes[..., :2] - half, boxes[..., :2] + half], -1)


def centers(boxes: Tensor) -> Tensor:
    """To centre and size."""
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, sizes(boxes)], -1)


def sizes(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def overlap(boxes: Tensor, others: Tensor) -> Tensor:
    low = torch.maximum(boxes[..., :2], others[..., :2])
    high = torch.minimum(boxes[..., 2:], others[..., 2:])
    shared = (high - low).clamp(min=0).prod(-1)
    return shared / (sizes(boxes).prod(-1) + sizes(others).prod(-1) - shared).clamp(min=1e-6)


def enlarge(logits: Tensor, crop_size: int) -> Tensor:
    """(batch, rows, columns) to one logit per pixel of the crop."""
    return functional.interpolate(logits[:, None], crop_size, mode="bilinear")[:, 0]


def enclose(logits: Tensor, crop_size: int) -> Tensor:
    """The box around each mask. An empty mask's has no size."""
    profiles = torch.stack([logits.amax(-2), logits.amax(-1)], -2)
    # Interpolating the two profiles places the edges between cells, without enlarging the mask.
    fine = functional.interpolate(profiles.flatten(0, -3), crop_size, mode="linear")
    covered = fine.view(*profiles.shape[:-1], crop_size) > 0
    pixels = torch.arange(crop_size, device=logits.device)
    low = torch.where(covered, pixels, crop_size).amin(-1)
    high = torch.where(covered, pixels + 1, 0).amax(-1)
    return torch.cat([low.minimum(high), high], -1).float()


def within(logits: Tensor, boxes: Tensor, crop_size: int) -> Tensor:
    """The masks, cut off at the boxes' edges."""
    cells = _cell_centers(logits, crop_size)
    # The distance inside the box, taken as a logit, puts the cut exactly on the edge.
    depth = torch.minimum(cells - boxes[..., :2, None], boxes[..., 2:, None] - cells) * 4
    inside = torch.minimum(depth[..., 0, None, :], depth[..., 1, :, None])
    return torch.minimum(logits, inside.clamp(min=BACKGROUND))


def without_strays(logits: Tensor, expected: Tensor, crop_size: int, min_share: float) -> Tensor:
    """The masks without specks, and without far pieces where there is a near one.

    Pieces are told apart by the empty columns, and then the empty rows, between them. Unlike
    connected components, that takes a fixed few operations.
    """
    cells = _cell_centers(logits, crop_size)
    beyond = torch.maximum(expected[..., :2, None] - cells, cells - expected[..., 2:, None])
    reach = sizes(expected).prod(-1).sqrt().clamp(min=8)[..., None, None] / 4
    nearness = 1 / (1 + (beyond.clamp(min=0) / reach).square())
    weights = nearness[..., 0, None, :] * nearness[..., 1, :, None]
    for across in (-2, -1):
        lines = ((logits > 0) * weights).sum(across)
        pieces = (lines == 0).cumsum(-1)
        weight = ((pieces[..., None] == pieces[..., None, :]) * lines[..., None, :]).sum(-1)
        stray = (lines > 0) & (weight < min_share * weight.amax(-1, keepdim=True))
        logits = torch.where(stray.unsqueeze(across) & (logits > 0), BACKGROUND, logits)
    return logits


def _cell_centers(logits: Tensor, crop_size: int) -> Tensor:
    cells = logits.shape[-1]
    return (torch.arange(cells, device=logits.device) + 0.5) * (crop_size / cells)
