"""A target's state as two flat rows, since the cache pays for each tensor that it moves."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gatrack_model.formats.nodes import Layout


def pack(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.flatten(1).float() for part in parts], 1)


def unpack(rows: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Views of `rows`."""
    parts = torch.split(rows, [math.prod(shape) for shape in layout.values()], -1)
    named = zip(layout.items(), parts, strict=True)
    return {name: torch.unflatten(part, -1, shape) for (name, shape), part in named}
