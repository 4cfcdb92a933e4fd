"""What the node cache holds for a target of `fast`: two flat rows, which snapshots store too."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Layout = dict[str, tuple[int, ...]]

TEMPLATE: Layout = {
    "match_keys": (2, 64, 64),
    "match_values": (2, 64, 33),
    "refine_keys": (2, 64, 32),
    "refine_values": (2, 64, 32),
    "target_key": (2, 1, 64),
    "appearance": (64, 48),
    "identity": (64,),
}
"""The fields of the network's `Template`, which a step only reads."""

EXPERIENCE: Layout = {
    "recent_keys": (2, 64, 64),
    "recent_labels": (1, 64, 6),
    "recent_key": (2, 1, 64),
    "usual_identity": (64,),
}
"""The fields of its `Recent`, which a step replaces."""

# Snapshots of version 1 hold the 12 x 12 nodes of larger crops, and what the deleted rules kept.
_EARLIER: dict[str, Layout] = {
    "template": {
        "match_keys": (2, 144, 64),
        "match_values": (2, 144, 32),
        "refine_keys": (2, 144, 32),
        "refine_values": (2, 144, 32),
        "target_key": (2, 1, 64),
        "appearance": (64, 48),
    },
    "experience": {
        "recent_keys": (2, 144, 64),
        "recent_labels": (1, 144, 5),
        "recent_key": (2, 1, 64),
        "rules": (994,),
    },
}
EARLIER_SHAPES = {name: [sum(map(math.prod, row.values()))] for name, row in _EARLIER.items()}


def upgraded(nodes: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The middle 8 x 8 nodes. The weights that made them read none of what is added as zeros."""
    rows = {}
    for name, layout in ("template", TEMPLATE), ("experience", EXPERIENCE):
        earlier = _EARLIER[name]
        parts = {part: np.zeros(shape, "f") for part, shape in layout.items()}
        stored = np.split(nodes[name], np.cumsum(list(map(math.prod, earlier.values())))[:-1])
        for (part, shape), values in zip(earlier.items(), stored, strict=True):
            if shape[1:2] == (144,):
                middle = values.reshape(shape[0], 12, 12, -1)[:, 2:-2, 2:-2]
                parts[part][..., : shape[2]] = middle.reshape(shape[0], 64, -1)
            elif part in parts:
                parts[part] = values
        rows[name] = np.concatenate([values.ravel() for values in parts.values()])
    return rows
