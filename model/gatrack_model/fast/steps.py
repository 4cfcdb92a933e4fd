"""The whole of a start and of a step, over flat tensors, so that each can be one graph.

After a change here or in the network, run scripts/export_graphs.py.
"""

from itertools import islice

import torch
from torch import Tensor

from gatrack_model.fast import identity
from gatrack_model.fast.identity import Identity
from gatrack_model.fast.network import FastNetwork, Recent, Template

CHANGING_PARTS = Recent._fields + Identity._fields
STATE_PARTS = Template._fields + CHANGING_PARTS
# How a node's score is discounted for a change of size, and for distance from the expected place.
SIZE_PENALTY = 0.25
DISTANCE_PENALTY = 0.6
DISTANCE_SIGMA_PX = 45.0


def start(network: FastNetwork, crops: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
    """The `STATE_PARTS`."""
    nodes = network.encode(crops)
    template = network.template(nodes, boxes)
    known = identity.first(identity.Seen.of(crops, boxes, template.target_key))
    return *template, nodes.keys.clone(), boxes.clone(), *known


def step(network: FastNetwork, crops: Tensor, priors: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    """The detections, and then the `CHANGING_PARTS`."""
    parts = iter(state)
    template = Template(*islice(parts, len(Template._fields)))
    recent, known = Recent(*islice(parts, len(Recent._fields))), Identity(*parts)
    nodes = network.encode(crops)
    candidates = network.locate(nodes, template, recent)
    ranks = candidates.logits.sigmoid() * _discount(candidates.boxes, priors)
    box, logit = network.sharpen(nodes, template, candidates, ranks)

    seen = identity.Seen.of(crops, box, network.key_inside(nodes, box))
    own_score, in_sight = logit.sigmoid(), priors[:, 5:6] > 0
    score = identity.checked(own_score, known, seen, in_sight)
    adapt = identity.adapts(known, score, in_sight)
    return (
        torch.cat([box, score], 1),
        torch.where(adapt[..., None, None], nodes.keys, recent.recent_keys),
        torch.where(adapt, box, recent.recent_box),
        *identity.updated(known, seen, own_score, score, in_sight),
    )


def _discount(boxes: Tensor, priors: Tensor) -> Tensor:
    expected, locality = priors[:, None, :4], priors[:, 4:5]
    resizing = (boxes[..., 2:] / expected[..., 2:]).log().abs().sum(-1)
    distance = (boxes[..., :2] - expected[..., :2]).square().sum(-1)
    remoteness = 1 - torch.exp(distance / (-2 * DISTANCE_SIGMA_PX**2))
    return torch.exp(-SIZE_PENALTY * resizing) * (1 - DISTANCE_PENALTY * locality * remoteness)
