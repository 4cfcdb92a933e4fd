"""The batched start and step functions. They keep no state: it goes in and comes out."""

from typing import Protocol

import torch
from torch import Tensor

from gatrack.errors import ModelFileError
from gatrack_model.fast.cpu_network import CpuNetwork
from gatrack_model.fast.network import CROP_SIZE, FastNetwork, Nodes, Template, node_positions
from gatrack_model.marks import Prompt
from gatrack_model.model_file import ModelFile
from gatrack_model.motion import Rules
from gatrack_model.seam import Outputs, State

RULES = Rules(
    CROP_SIZE,
    min_window_side=24,
    lose_below=0.2,
    regain_nearby_above=0.35,
    regain_afar_above=0.6,
    size_rate=0.6,
)
# How a node's score is discounted for a change of size, and for distance from the expected place.
SIZE_PENALTY = 0.25
DISTANCE_PENALTY = 0.6
DISTANCE_SIGMA_PX = 45.0
# Below this score from the first frame's nodes, recent ones get this vote. A frame that scores
# above the last replaces them.
UNSURE_BELOW = 0.6
RECENT_VOTE = 0.5
RECENT_MIN_SCORE = 0.55


class Network(Protocol):
    def encode(self, crops: Tensor) -> Nodes: ...
    def template(self, nodes: Nodes, boxes: Tensor) -> Template: ...
    def locate(self, nodes: Nodes, template: Template) -> tuple[Tensor, Tensor]: ...


class FastModel:
    rules = RULES
    reports_loss = True
    masks = False
    point_starts = False

    def __init__(self, network: Network, device: torch.device, half_precision: bool = False):
        self.device = device
        self._network = network
        self._half_precision = half_precision
        self._positions = node_positions().to(device)

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        detections = _detections_of(prompts, self.device)
        boxes = detections[:, :4].contiguous()
        with self._precision():
            nodes = self._network.encode(crops)
            state = self._network.template(nodes, boxes)._asdict() | _as_recent(nodes, boxes)
        return Outputs(detections, {name: part.float() for name, part in state.items()})

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        network = self._network
        with self._precision():
            nodes = network.encode(crops)
            logits, boxes = network.locate(
                nodes, Template(*map(state.__getitem__, Template._fields))
            )
            scores, discount = logits.sigmoid(), _discount(boxes, priors)
            unsure = scores.gather(1, (scores * discount).argmax(1, keepdim=True)) < UNSURE_BELOW
            # A CPU skips a vote that no row needs. A GPU would lose more by waiting to find out.
            if self.device.type != "cpu" or unsure.any():
                recent = Nodes(state["recent_keys"], state["recent_content"])
                # They vote on the position alone: sizes taught by our own boxes would drift.
                votes, _ = network.locate(nodes, network.template(recent, state["recent_box"]))
                scores = scores.lerp(votes.sigmoid(), RECENT_VOTE * unsure)
        box, score = self._choose(scores, boxes, discount)
        adapt = score * priors[:, 5:6] > RECENT_MIN_SCORE
        changes = {
            name: torch.where(adapt.view(-1, *[1] * (new.ndim - 1)), new, state[name])
            for name, new in _as_recent(nodes, box).items()
        }
        return Outputs(torch.cat([box, score], 1), changes)

    def _precision(self) -> torch.autocast:
        # Autocast's cache of weights would hold memory that belongs to a captured graph.
        return torch.autocast(
            self.device.type, torch.float16, self._half_precision, cache_enabled=False
        )

    def _choose(self, scores: Tensor, boxes: Tensor, discount: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest node's box, averaged with those of its neighbours, and its score."""
        best = (scores * discount).argmax(1)
        beside = (self._positions - self._positions[best][:, None]).abs().amax(-1) <= 16
        weights = scores.square() * beside + 1e-12 * beside
        box = (weights[..., None] * boxes).sum(1) / weights.sum(1, keepdim=True)
        return box, (scores * beside).amax(1, keepdim=True)


def _detections_of(prompts: list[Prompt], device: torch.device) -> Tensor:
    """The prompts' own boxes, with a score of 1."""
    boxes = [prompt.box for prompt in prompts if prompt.box]
    rows = [(*box.center, box.width, box.height, 1) for box in boxes]
    return torch.tensor(rows, dtype=torch.float32, device=device)


def _discount(boxes: Tensor, priors: Tensor) -> Tensor:
    expected, locality = priors[:, None, :4], priors[:, 4:5]
    resizing = (boxes[..., 2:] / expected[..., 2:]).log().abs().sum(-1)
    distance = (boxes[..., :2] - expected[..., :2]).square().sum(-1)
    remoteness = 1 - torch.exp(distance / (-2 * DISTANCE_SIGMA_PX**2))
    return torch.exp(-SIZE_PENALTY * resizing) * (1 - DISTANCE_PENALTY * locality * remoteness)


def _as_recent(nodes: Nodes, boxes: Tensor) -> State:
    """Most recent nodes are replaced before they ever vote, so they are kept unlabelled."""
    return {"recent_keys": nodes.keys, "recent_content": nodes.content, "recent_box": boxes}


def load_network(file: ModelFile) -> FastNetwork:
    network = FastNetwork()
    try:
        network.load_state_dict({name: torch.from_numpy(w) for name, w in file.weights.items()})
    except RuntimeError as error:
        raise ModelFileError(f"{file.name} does not fit the fast network: {error}") from error
    return network.requires_grad_(False).eval()


def load_model(
    file: ModelFile, device: torch.device, threads: int = 1, half_precision: bool | None = None
) -> FastModel:
    """Half precision is for CUDA, and only when asked for."""
    network = load_network(file)
    # On a CPU the runtime has the cores, and a second pool of threads would contend for them.
    torch.set_num_threads(1)
    if device.type == "cpu":
        return FastModel(CpuNetwork(file, threads), device)
    return FastModel(network.to(device), device, bool(half_precision))
