"""The whole of a start and of a step, over flat tensors, so that each can be one graph.

After a change here or in the network, run scripts/export_graphs.py.
"""

import torch
from torch import Tensor

from gatrack_model.formats.nodes import EXPERIENCE, TEMPLATE
from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks.fast import state
from gatrack_model.networks.fast.judge import unit
from gatrack_model.networks.fast.network import Expectation, FastNetwork, Recent, Template
from gatrack_model.tracking.values import COLUMNS


def start(
    network: FastNetwork, limits: FastThresholds, crops: Tensor, boxes: Tensor
) -> tuple[Tensor, ...]:
    """The template and the experience."""
    template, recent, _ = learn(network, brightened(crops, limits), boxes)
    return state.pack(template), state.pack(recent)


def step(
    network: FastNetwork,
    limits: FastThresholds,
    crops: Tensor,
    priors: Tensor,
    marked: Tensor,
    experience: Tensor,
) -> tuple[Tensor, ...]:
    """The detections, and the new experience."""
    template = Template(**state.unpack(marked, TEMPLATE))
    recent = Recent(**state.unpack(experience, EXPERIENCE))
    expected = Expectation(
        priors[:, :4], priors[:, COLUMNS["spread"]], priors[:, COLUMNS["in_sight"]]
    )
    nodes = network.encode(brightened(crops, limits))
    candidates = network.locate(nodes, template, recent, expected)
    finding = network.decide(nodes, template, recent, expected, candidates)
    adapt = finding.clear.sigmoid() * priors[:, COLUMNS["adapting"]] > limits.adapt_above
    kept = remembered(recent, finding.latest, adapt, limits)
    return torch.cat([finding.box, finding.chance.sigmoid()], 1), state.pack(kept)


def brightened(crops: Tensor, limits: FastThresholds) -> Tensor:
    """Lifts the shadows of a dark crop, in which the backbone sees little. White stays white."""
    middle = crops[:, 36:96:8, 36:96:8].float().mean((1, 2, 3), keepdim=True) / 255
    wanted = limits.brightness
    lift = ((wanted - middle) / ((middle + 1e-3) * (1 - wanted))).clamp(0, 4)
    values = crops.float()
    return values / (values * (lift / (1 + lift) / 255) + 1 / (1 + lift))


def learn(network: FastNetwork, crops: Tensor, boxes: Tensor) -> tuple[Template, Recent, Tensor]:
    """A marked crop as the template and as the first recent crop, and the logits of its mask."""
    nodes = network.encode(crops)
    template, logits = network.template(nodes, boxes)
    return template, network.recent(nodes, boxes, logits.detach().float().sigmoid()), logits


def remembered(recent: Recent, latest: Recent, adapt: Tensor, limits: FastThresholds) -> Recent:
    usual = recent.usual_identity
    usual = unit(usual + limits.identity_rate * (latest.usual_identity - usual))
    return chosen(adapt, latest._replace(usual_identity=usual), recent)


def chosen(condition: Tensor, yes: Recent, no: Recent) -> Recent:
    """Row by row."""
    pairs = zip(yes, no, strict=True)
    return Recent(*(a.where(condition.view(-1, *[1] * (a.ndim - 1)), b) for a, b in pairs))
