"""Checks on the network's score, and when to learn from a crop.

A target that turns or folds up comes to look nothing like its mark, but does so gradually, while
one that is gone leaves a break. And a look-alike that turns up later is often of another colour.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks import colours
from gatrack_model.networks.colours import ramp

_COLOUR_CELLS = 10


class Identity(NamedTuple):
    usual_key: Tensor  # (batch, HEADS, 1, MATCH_KEY)
    usual_colours: Tensor  # (batch, 2, ...), a record for each of `Seen.colours`
    trust: Tensor  # (batch, 1)
    adapt_above: Tensor  # (batch, 1)


class Seen(NamedTuple):
    """What lies in a box."""

    key: Tensor
    colours: Tensor
    """As they are, and as they would be if the surroundings were of medium brightness."""

    @classmethod
    def of(cls, crops: Tensor, boxes: Tensor, key: Tensor) -> Self:
        steps = torch.linspace(-0.9, 0.9, _COLOUR_CELLS, device=crops.device)
        # The corners of a box are mostly background.
        weights = (1 - steps**2 - steps[:, None] ** 2).clamp(min=0).flatten()
        small = crops[:, 2::4, 2::4].permute(0, 3, 1, 2).float()
        spread = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
        center, size = (boxes[:, None, None] / crops.shape[1]).chunk(2, -1)
        places = 2 * center - 1 + size * spread
        cells = functional.grid_sample(small, places, align_corners=False).flatten(2)
        margin = small.shape[-1] // 4
        middle = small[..., margin:-margin, margin:-margin].flatten(1)
        gain = 110 / (middle.mean(1)[:, None, None] + 5)
        both = torch.stack([cells, (gain * cells).clamp(max=255)], 1)
        return cls(key.float(), colours.histogram(both, weights).float())


def first(seen: Seen, limits: FastThresholds) -> Identity:
    ones = torch.ones_like(seen.colours[:, 0, :1])
    return Identity(seen.key, colours.first_record(seen.colours), ones, limits.adapt_above * ones)


def checked(
    score: Tensor, known: Identity, seen: Seen, in_sight: Tensor, limits: FastThresholds
) -> Tensor:
    continuity = (known.usual_key * seen.key).sum(-1).mean(1)
    unbroken = (known.trust < 1) | (score >= limits.break_below)
    steadiness = ramp(continuity, limits.continuity_from, limits.continuity_to)
    least = limits.continuity_score * known.trust * unbroken * steadiness
    likeness = colours.likeness(known.usual_colours, seen.colours).amax(1, keepdim=True)
    most = ramp(likeness, limits.return_likeness_from, limits.return_likeness_to)
    return torch.where(in_sight, score.maximum(least), score.minimum(most))


def updated(
    known: Identity,
    seen: Seen,
    own_score: Tensor,
    score: Tensor,
    in_sight: Tensor,
    limits: FastThresholds,
) -> tuple[Identity, Tensor]:
    """And whether the crop becomes the recent one. `score` is the checked `own_score`."""
    adapt = in_sight & (score > known.adapt_above)
    rate = limits.key_rate * (in_sight & (score > limits.adapt_at_least_above))[..., None, None]
    sunk = (limits.sinking * known.adapt_above).clamp(min=limits.adapt_at_least_above)
    key = known.usual_key + rate * (seen.key - known.usual_key)
    after = Identity(
        key / key.norm(dim=-1, keepdim=True).clamp(min=1e-12),
        colours.updated(known.usual_colours, seen.colours, limits.colour_rate * adapt),
        torch.where(own_score > limits.sure_above, 1, limits.fading * known.trust),
        torch.where(adapt, limits.adapt_above, sunk),
    )
    return after, adapt
