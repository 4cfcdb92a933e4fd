"""Random weights for the published networks, by the rule of the parity fixtures."""

import os
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from gatrack_model.formats.designs import FAMILIES
from gatrack_model.networks.building import build_network

REFERENCE = Path(os.environ.get("REFERENCE", Path(__file__).parents[2] / "shared" / "reference"))
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="needs the parity fixtures")

# By the end of a name: a factor, and then an offset.
ADJUSTMENTS = {
    "car_head.bbox_pred.weight": (0.25, 0),
    "car_head.bbox_pred.bias": (1, 3.3),
    "bn3.weight": (0.25, 0),
    "neck.downsample.1.weight": (0.25, 0),
    "backbone.conv1.weight": (0.01, 0),
    "loc.conv_kernel.weight": (0.01, 0),
    "conv_kernel.bias": (0.01, 0),
    "cls.conv_kernel.weight": (0.1, 0),
    "up2_l.3.weight": (4, 0),
    "up2_r.3.weight": (4, 0),
    "loc.adjust.bias": (1, 0.5),
}


def drawn(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    if len(shape) > 1:
        rows = rng.standard_normal(shape).reshape(shape[0], -1)
        values = (rows - rows.mean(1, keepdims=True)).reshape(shape) * (2.5 / rows.shape[1]) ** 0.5
    elif name.endswith(("weight", "running_var")):
        values = rng.uniform(0.8, 1.2, shape)
    else:
        values = 0.1 * rng.standard_normal(shape)
    factor, offset = next((a for end, a in ADJUSTMENTS.items() if name.endswith(end)), (1, 0))
    return torch.tensor(values * factor + offset, dtype=torch.float32)


@cache
def state_dict(family):
    tensors = build_network(FAMILIES[family]()).state_dict()
    return {name: drawn(name, tuple(tensor.shape)) for name, tensor in tensors.items()}
