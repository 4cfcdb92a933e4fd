"""The whole of a start and of a step, over flat tensors, so that each can be one graph.

After a change here or in the network, run scripts/export_graphs.py.
"""

import torch
from torch import Tensor

from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks.fast import identity, state
from gatrack_model.networks.fast.identity import Identity
from gatrack_model.networks.fast.network import FastNetwork, Recent, Template


def start(
    network: FastNetwork, limits: FastThresholds, crops: Tensor, boxes: Tensor
) -> tuple[Tensor, ...]:
    """The template and the experience."""
    nodes = network.encode(crops)
    template = network.template(nodes, boxes)
    known = identity.first(identity.Seen.of(crops, boxes, template.target_key), limits)
    return state.pack(template), state.pack([*network.recent(nodes.keys, boxes), *known])


def step(
    network: FastNetwork,
    limits: FastThresholds,
    crops: Tensor,
    priors: Tensor,
    marked: Tensor,
    experience: Tensor,
) -> tuple[Tensor, ...]:
    """The detections, and the new experience."""
    template = Template(**state.unpack(marked, state.TEMPLATE))
    parts = state.unpack(experience, state.EXPERIENCE)
    recent = Recent(*(parts[name] for name in Recent._fields))
    known = Identity(*(parts[name] for name in Identity._fields))
    nodes = network.encode(crops)
    candidates = network.locate(nodes, template, recent)
    ranks = candidates.logits.sigmoid() * _discount(candidates.boxes, priors, limits)
    box, logit = network.sharpen(nodes, template, candidates, ranks)

    latest = network.recent(nodes.keys, box)
    seen = identity.Seen.of(crops, box, latest.recent_key)
    own_score, in_sight = logit.sigmoid(), priors[:, 5:6] > 0
    score = identity.checked(own_score, known, seen, in_sight, limits)
    known, adapt = identity.updated(known, seen, own_score, score, in_sight, limits)
    adapt = adapt[..., None, None]
    kept = (torch.where(adapt, new, old) for new, old in zip(latest, recent, strict=True))
    return torch.cat([box, score], 1), state.pack([*kept, *known])


def _discount(boxes: Tensor, priors: Tensor, limits: FastThresholds) -> Tensor:
    expected, locality = priors[:, None, :4], priors[:, 4:5]
    resizing = (boxes[..., 2:] / expected[..., 2:]).log().abs().sum(-1)
    distance = (boxes[..., :2] - expected[..., :2]).square().sum(-1)
    remoteness = 1 - torch.exp(distance / (-2 * limits.distance_sigma_px**2))
    nearness = 1 - limits.distance_penalty * locality * remoteness
    return torch.exp(-limits.size_penalty * resizing) * nearness
