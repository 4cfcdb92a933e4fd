"""Checks on the network's score, and when to learn from a crop.

A target that turns or folds up comes to look nothing like its mark, but does so gradually, while
one that is gone leaves a break. And a look-alike that turns up later is often of another colour.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from gatrack_model.networks import colours
from gatrack_model.networks.colours import ramp

# Over this range of likeness to its last few frames, a target in sight earns up to this score.
CONTINUITY = (0.74, 0.9)
CONTINUITY_SCORE = 0.5
_KEY_RATE = 0.3
# That fades with each frame since the network was sure, or drift would be followed for ever.
SURE_ABOVE = 0.5
FADING = 0.995
# A fall from sure to below this is a break, however alike the place still looks.
BREAK_BELOW = 0.15
# Over this range of likeness in colour, the most that a lost target can score goes from 0 to 1.
RETURN_LIKENESS = (0.5, 0.85)
_COLOUR_CELLS = 10
# The score that makes a crop the recent one. It sinks while none reaches it, so that a lasting
# change is learned, but a passing one is not.
ADAPT_ABOVE, ADAPT_AT_LEAST_ABOVE = 0.65, 0.3
SINKING = 0.95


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


def first(seen: Seen) -> Identity:
    ones = torch.ones_like(seen.colours[:, 0, :1])
    return Identity(seen.key, colours.first_record(seen.colours), ones, ADAPT_ABOVE * ones)


def checked(score: Tensor, known: Identity, seen: Seen, in_sight: Tensor) -> Tensor:
    continuity = (known.usual_key * seen.key).sum(-1).mean(1)
    unbroken = (known.trust < 1) | (score >= BREAK_BELOW)
    least = CONTINUITY_SCORE * known.trust * unbroken * ramp(continuity, *CONTINUITY)
    likeness = colours.likeness(known.usual_colours, seen.colours).amax(1, keepdim=True)
    most = ramp(likeness, *RETURN_LIKENESS)
    return torch.where(in_sight, score.maximum(least), score.minimum(most))


def updated(
    known: Identity, seen: Seen, own_score: Tensor, score: Tensor, in_sight: Tensor
) -> tuple[Identity, Tensor]:
    """And whether the crop becomes the recent one. `score` is the checked `own_score`."""
    adapt = in_sight & (score > known.adapt_above)
    rate = _KEY_RATE * (in_sight & (score > ADAPT_AT_LEAST_ABOVE))[..., None, None]
    sunk = (SINKING * known.adapt_above).clamp(min=ADAPT_AT_LEAST_ABOVE)
    key = known.usual_key + rate * (seen.key - known.usual_key)
    after = Identity(
        key / key.norm(dim=-1, keepdim=True).clamp(min=1e-12),
        colours.updated(known.usual_colours, seen.colours, adapt),
        torch.where(own_score > SURE_ABOVE, 1, FADING * known.trust),
        torch.where(adapt, ADAPT_ABOVE, sunk),
    )
    return after, adapt
