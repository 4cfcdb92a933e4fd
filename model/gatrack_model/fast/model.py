"""The batched start and step functions. They keep no state: it goes in and comes out."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gatrack.errors import ModelFileError
from gatrack_model.fast.cpu_network import CpuNetwork
from gatrack_model.fast.network import CROP_SIZE, FastNetwork, Nodes, Template, node_positions
from gatrack_model.model_file import ModelFile

State = dict[str, Tensor]
"""Tensors of fixed shapes, with one row per target when batched."""

# How a node's score is discounted for a change of size, and for distance from the expected place.
SIZE_PENALTY = 0.25
DISTANCE_PENALTY = 0.6
DISTANCE_SIGMA_PX = 45.0
# The vote of the recent nodes, and the score that a frame needs to replace them.
RECENT_VOTE = 0.5
RECENT_MIN_SCORE = 0.55


class Network(Protocol):
    def encode(self, crops: Tensor) -> Nodes: ...
    def template(self, nodes: Nodes, boxes: Tensor) -> Template: ...
    def locate(self, nodes: Nodes, template: Template) -> tuple[Tensor, Tensor]: ...


class Step(NamedTuple):
    detections: Tensor
    """(batch, 5): centre x, centre y, width and height in crop pixels, then the score."""
    changes: State
    """The parts of the state that the caller must replace if it accepts this step."""


class FastModel:
    crop_size = CROP_SIZE
    prior_size = 6
    reports_loss = True
    masks = False
    point_starts = False

    def __init__(self, network: Network, device: torch.device) -> None:
        self.device = device
        self._network = network
        self._positions = node_positions().to(device)

    def start(self, crops: Tensor, boxes: Tensor) -> State:
        """`crops` are (batch, size, size, 3) uint8 BGR; `boxes` are centre and size in them."""
        template = self._network.template(self._network.encode(crops), boxes)
        return _named("first", template) | _named("recent", template)

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Step:
        """`priors` are rows of `motion.Search.prior`."""
        nodes = self._network.encode(crops)
        recent = _template("recent", state)
        logits, boxes = self._network.locate(nodes, _template("first", state))
        # Recent nodes vote on the position alone: sizes taught by our own boxes would drift.
        recent_logits, _ = self._network.locate(nodes, recent)
        scores = logits.sigmoid().lerp(recent_logits.sigmoid(), RECENT_VOTE)
        box, score = self._choose(scores, boxes, priors)

        adapt = (score * priors[:, 5:] > RECENT_MIN_SCORE).view(-1, 1, 1, 1)
        current = self._network.template(nodes, box)
        kept = (torch.where(adapt, new, old) for new, old in zip(current, recent, strict=True))
        return Step(torch.cat([box, score], 1), _named("recent", Template(*kept)))

    def _choose(self, scores: Tensor, boxes: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest node's box, averaged with those of its neighbours, and its score."""
        expected, locality = priors[:, None, :4], priors[:, 4:5]
        resizing = (boxes[..., 2:] / expected[..., 2:]).log().abs().sum(-1)
        distance = (boxes[..., :2] - expected[..., :2]).square().sum(-1)
        remoteness = 1 - torch.exp(distance / (-2 * DISTANCE_SIGMA_PX**2))
        discount = torch.exp(-SIZE_PENALTY * resizing) * (
            1 - DISTANCE_PENALTY * locality * remoteness
        )
        best = (scores * discount).argmax(1)
        beside = (self._positions - self._positions[best][:, None]).abs().amax(-1) <= 16
        weights = scores.square() * beside + 1e-12 * beside
        box = (weights[..., None] * boxes).sum(1) / weights.sum(1, keepdim=True)
        return box, (scores * beside).amax(1, keepdim=True)


def _named(prefix: str, template: Template) -> State:
    return {f"{prefix}.{name}": part for name, part in template._asdict().items()}


def _template(prefix: str, state: State) -> Template:
    return Template(*(state[f"{prefix}.{name}"] for name in Template._fields))


def load_network(file: ModelFile) -> FastNetwork:
    network = FastNetwork()
    try:
        network.load_state_dict({name: torch.from_numpy(w) for name, w in file.weights.items()})
    except RuntimeError as error:
        raise ModelFileError(f"{file.name} does not fit the fast network: {error}") from error
    return network.requires_grad_(False).eval()


def load_model(file: ModelFile, device: torch.device, threads: int = 1) -> FastModel:
    network = load_network(file)
    return FastModel(
        CpuNetwork(file, threads) if device.type == "cpu" else network.to(device), device
    )
