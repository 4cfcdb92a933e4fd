"""A target's state as two flat rows, since the cache pays for each tensor that it moves."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gatrack_model.formats.designs import CROP_SIZES
from gatrack_model.networks.colours import COLOURS
from gatrack_model.networks.fast import corners, network
from gatrack_model.networks.fast.backbone import STRIDE
from gatrack_model.networks.fast.network import HEADS, MATCH_KEY

NODES = (CROP_SIZES["fast"] // STRIDE) ** 2

Layout = dict[str, tuple[int, ...]]

TEMPLATE: Layout = {
    "match_keys": (HEADS, NODES, MATCH_KEY),
    "match_values": (HEADS, NODES, network.MATCH_VALUE + network.LABELS),
    "refine_keys": (HEADS, NODES, network.REFINE_KEY),
    "refine_values": (HEADS, NODES, network.REFINE_VALUE),
    "target_key": (HEADS, 1, MATCH_KEY),
    "appearance": (corners.TEMPLATE_CELLS**2, corners.CHANNELS),
}
"""The fields of `Template`, which a step only reads."""

EXPERIENCE: Layout = {
    "recent_keys": (HEADS, NODES, MATCH_KEY),
    "recent_labels": (1, NODES, network.RECENT_LABELS),
    "recent_key": (HEADS, 1, MATCH_KEY),
    "usual_key": (HEADS, 1, MATCH_KEY),
    "usual_colours": (2, 2, COLOURS),
    "trust": (1,),
    "adapt_above": (1,),
}
"""The fields of `Recent` and then of `Identity`, which a step replaces."""


def pack(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.flatten(1).float() for part in parts], 1)


def unpack(rows: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Views of `rows`."""
    parts = torch.split(rows, [math.prod(shape) for shape in layout.values()], -1)
    named = zip(layout.items(), parts, strict=True)
    return {name: torch.unflatten(part, -1, shape) for (name, shape), part in named}
