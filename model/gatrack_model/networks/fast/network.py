"""Graph attention from template nodes to search nodes, and the head that reads a box from it.

Boxes here are (centre x, centre y, width, height) in crop pixels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.networks.fast import corners
from gatrack_model.networks.fast.backbone import DETAIL_CHANNELS, FEATURE_CHANNELS, STRIDE, Backbone
from gatrack_model.networks.operators import Pooler, poolers

# The side of the crops in training. Any smaller multiple of the stride works too.
CROP_SIZE = 224
GRID = CROP_SIZE // STRIDE
# The side of a square target in its own crop; sizes are predicted relative to it.
TYPICAL_SIZE = CROP_SIZE / 4

WIDTH = 96
HEADS = 2
MATCH_KEY, MATCH_VALUE = 64, 24
REFINE_KEY, REFINE_VALUE = 32, 32
LABELS = 8
RECENT_LABELS = 5
# Padded strided convolutions look left of their cell's middle.
NODE_ORIGIN = STRIDE / 4


class Template(NamedTuple):
    """All that a step needs of a template: computed once, then cached."""

    match_keys: Tensor  # (batch, HEADS, nodes, MATCH_KEY)
    match_values: Tensor  # (batch, HEADS, nodes, MATCH_VALUE + LABELS)
    refine_keys: Tensor  # (batch, HEADS, nodes, REFINE_KEY)
    refine_values: Tensor  # (batch, HEADS, nodes, REFINE_VALUE)
    target_key: Tensor  # (batch, HEADS, 1, MATCH_KEY), the mean key of the target's nodes
    appearance: Tensor  # (batch, TEMPLATE_CELLS ** 2, CHANNELS), for the corner stage


class Recent(NamedTuple):
    """A crop that was tracked with confidence. Its box is our own, so it is only roughly right."""

    recent_keys: Tensor  # (batch, HEADS, nodes, MATCH_KEY)
    recent_labels: Tensor  # (batch, 1, nodes, RECENT_LABELS)
    recent_key: Tensor  # (batch, HEADS, 1, MATCH_KEY), the mean key of the nodes in the box


class Nodes(NamedTuple):
    """One crop's nodes, before they meet a template or become one."""

    keys: Tensor  # (batch, HEADS, nodes, MATCH_KEY), of unit length
    content: Tensor  # (batch, nodes, WIDTH)
    fine: Tensor  # The backbone's map of stride 8.
    finest: Tensor  # And of stride 4.


class Candidates(NamedTuple):
    """What each search node makes of the target."""

    logits: Tensor  # (batch, nodes)
    boxes: Tensor  # (batch, nodes, 4)
    evidence: Tensor  # (batch, nodes, WIDTH)


def node_positions() -> Tensor:
    """(nodes, 2) crop pixels."""
    steps = torch.arange(GRID) * STRIDE + NODE_ORIGIN
    return torch.cartesian_prod(steps, steps).flip(1)


def _coverage(offset: Tensor, half: Tensor) -> Tensor:
    """The share of each node's cell that lies in the box."""
    overlap = (half - offset).clamp(max=STRIDE / 2) + (half + offset).clamp(max=STRIDE / 2)
    return overlap.relu().prod(-1, keepdim=True) / STRIDE**2


def _centrality(squared_distance: Tensor) -> Tensor:
    return torch.exp(squared_distance / (-2 * 12.0**2))


def _label_marked(positions: Tensor, boxes: Tensor) -> Tensor:
    """Where each node lies relative to the box, as (batch, nodes, LABELS). Coverage is first."""
    offset, half = positions - boxes[:, None, :2], boxes[:, None, 2:] / 2
    coverage, centrality = _coverage(offset, half), _centrality(offset.square().sum(-1, True))
    sides = torch.cat([half + offset, half - offset], -1) / (TYPICAL_SIZE / 2)
    geometry = torch.cat([offset / (half + STRIDE / 2), sides], -1)
    return torch.cat([coverage, centrality, coverage * geometry], -1)


def as_grid(nodes: Tensor) -> Tensor:
    return torch.unflatten(nodes, 1, (math.isqrt(nodes.shape[1]), -1))


def split_heads(nodes: Tensor) -> Tensor:
    return torch.unflatten(nodes, -1, (HEADS, -1)).transpose(1, 2)


def join_heads(nodes: Tensor) -> Tensor:
    return nodes.transpose(1, 2).flatten(2)


def _unit(vectors: Tensor) -> Tensor:
    # The mean keeps the sum of squares inside half precision's range.
    width = vectors.shape[-1]
    return functional.rms_norm(vectors, (width,), vectors.new_full((width,), width**-0.5), 1e-4)


def _mean_key(keys: Tensor, coverage: Tensor) -> Tensor:
    return _unit(coverage.transpose(2, 3) @ keys)


class GraphAttention(nn.Module):
    """Each search node gathers the template's values, weighted by the cosine of their keys."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.full((HEADS, 1, 1), math.log(temperature)))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        edges = (queries * self.log_temperature.exp()) @ keys.transpose(2, 3)
        return edges.softmax(-1) @ values


class Mixer(nn.Module):
    """A residual block that passes messages between neighbouring nodes of one crop."""

    def __init__(self) -> None:
        super().__init__()
        # Two 3x3 kernels reach as far as one 5x5, and train four times as fast on a CPU.
        self.near = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.far = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.widen = nn.Linear(WIDTH, 2 * WIDTH)
        self.narrow = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, nodes: Tensor) -> Tensor:
        grid = as_grid(nodes).permute(0, 3, 1, 2)
        # With its shortcut in the kernel, each layer is one operator.
        shortcut = functional.pad(nodes.new_ones(1, 1, dtype=torch.float32), (1, 1, 1, 1))
        for layer in self.near, self.far:
            grid = functional.conv2d(grid, layer.weight + shortcut, layer.bias, 1, 1, groups=WIDTH)
        spread = grid.permute(0, 2, 3, 1).flatten(1, 2)
        update: Tensor = self.narrow(functional.relu(self.widen(self.norm(spread))))
        return nodes + update


class FastNetwork(nn.Module):
    """Holds weights only: templates are arguments and return values.

    The first attention matches appearance alone, with the marked crop and with a recent one. The
    second asks the marked crop again, once the search nodes have pooled those answers with their
    neighbours.
    """

    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.feature_scale = nn.Buffer(torch.ones(FEATURE_CHANNELS))
        self.feature_shift = nn.Buffer(torch.zeros(FEATURE_CHANNELS))
        self.positions = nn.Buffer(node_positions())
        self.to_keys = nn.Linear(FEATURE_CHANNELS, HEADS * MATCH_KEY)
        self.to_content = nn.Linear(FEATURE_CHANNELS, WIDTH)

        self.to_match_values = nn.Linear(WIDTH, HEADS * MATCH_VALUE)
        self.embed_labels = nn.Linear(LABELS, WIDTH)
        self.template_mixer = nn.Sequential(Mixer(), nn.LayerNorm(WIDTH))
        self.to_refine_keys = nn.Linear(WIDTH, HEADS * REFINE_KEY)
        self.to_refine_values = nn.Linear(WIDTH, HEADS * REFINE_VALUE)

        self.match: nn.Module = GraphAttention(temperature=12)
        self.from_match = nn.Linear(HEADS * (MATCH_VALUE + LABELS + 1), WIDTH)
        self.recall: nn.Module = GraphAttention(temperature=16)
        self.from_recall = nn.Linear(HEADS * (RECENT_LABELS + 1), WIDTH, bias=False)
        self.match_mixers = nn.Sequential(Mixer(), Mixer())
        self.to_refine_queries = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HEADS * REFINE_KEY)
        )
        self.refine: nn.Module = GraphAttention(temperature=8)
        self.from_refine = nn.Linear(HEADS * REFINE_VALUE, WIDTH)
        self.from_scene = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
        self.refine_mixers = nn.Sequential(Mixer(), Mixer(), nn.LayerNorm(WIDTH))
        self.output = nn.Linear(WIDTH, 5)

        self.detail_to_appearance = nn.Linear(DETAIL_CHANNELS, corners.CHANNELS)
        self.content_to_appearance = nn.Linear(WIDTH, corners.CHANNELS)
        self.appearance_norm = nn.LayerNorm(corners.CHANNELS)
        self.to_corner_evidence = nn.Linear(WIDTH, corners.WIDTH)
        self.corners = corners.CornerStage()
        with torch.no_grad():
            self.from_recall.weight.zero_()
            self.output.weight.mul_(0.1)
            self.output.bias.copy_(torch.tensor([-4.0, 0, 0, 0, 0]))
            self.from_match.weight.mul_(4)

    def encode(self, crops: Tensor) -> Nodes:
        features, fine, finest = self.backbone(crops)
        features = features.flatten(1, 2) * self.feature_scale + self.feature_shift
        keys = _unit(split_heads(self.to_keys(features)))
        return Nodes(keys, self.to_content(features), fine, finest)

    def template(self, nodes: Nodes, boxes: Tensor) -> Template:
        """Keep every node, labelled as target or context, so background can match background."""
        labels = _label_marked(self.positions_of(nodes.keys), boxes).to(nodes.content.dtype)
        coverage = labels[..., :1]
        appearance = split_heads(self.to_match_values(nodes.content) * coverage)
        described = self.template_mixer(nodes.content + self.embed_labels(4 * labels))
        return Template(
            match_keys=nodes.keys,
            match_values=torch.cat([appearance, labels[:, None].expand(-1, HEADS, -1, -1)], -1),
            refine_keys=_unit(split_heads(self.to_refine_keys(described))),
            refine_values=split_heads(self.to_refine_values(described)),
            target_key=_mean_key(nodes.keys, coverage[:, None]),
            appearance=self._appearance(nodes, _poolers(nodes, boxes, corners.TEMPLATE_CELLS)),
        )

    def recent(self, keys: Tensor, boxes: Tensor) -> Recent:
        """Context nodes also say where the target was from them, which holds in a pan."""
        center, size = boxes[:, None, None].chunk(2, -1)
        offset = self.positions_of(keys) - center
        squared_distance = offset.square().sum(-1, keepdim=True)
        coverage = _coverage(offset, size / 2).to(keys.dtype)
        nearness = torch.exp(squared_distance / -(TYPICAL_SIZE**2))
        labels = coverage, _centrality(squared_distance), nearness, offset / TYPICAL_SIZE * nearness
        return Recent(keys, torch.cat(labels, -1), _mean_key(keys, coverage))

    def locate(self, nodes: Nodes, template: Template, recent: Recent) -> Candidates:
        matched = self.match(nodes.keys, template.match_keys, template.match_values)
        likeness = nodes.keys @ template.target_key.transpose(2, 3)
        hidden = nodes.content + self.from_match(join_heads(torch.cat([matched, likeness], -1)))
        hidden = self.match_mixers(hidden + self._recollection(nodes, recent))

        queries = _unit(split_heads(self.to_refine_queries(hidden)))
        refined = self.refine(queries, template.refine_keys, template.refine_values)
        # The strongest evidence anywhere in the crop lets a weaker look-alike stand down.
        scene = self.from_scene(hidden.amax(1, keepdim=True))
        hidden = self.refine_mixers(hidden + self.from_refine(join_heads(refined)) + scene)

        with torch.autocast(hidden.device.type, enabled=False):
            output = self.output(hidden.float())
        centers = self.positions_of(nodes.keys) + output[..., 1:3] * STRIDE
        sizes = TYPICAL_SIZE * torch.exp(output[..., 3:].clamp(-4, 2) / 2)
        return Candidates(output[..., 0], torch.cat([centers, sizes], -1), hidden)

    def sharpen(
        self, nodes: Nodes, template: Template, candidates: Candidates, ranks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The box (batch, 4) and score logit (batch, 1) about the node of the highest rank."""
        logits, boxes = candidates.logits.detach(), candidates.boxes.detach()
        positions = self.positions_of(nodes.keys)
        best = positions[ranks.argmax(1)]
        apart = (positions - best[:, None]).abs().amax(-1) > STRIDE
        logits = logits.masked_fill(apart, -100)
        weights = (logits.sigmoid().square() + 1e-12).masked_fill(apart, 0)
        box = (weights[..., None] * boxes).sum(1) / weights.sum(1, keepdim=True)

        evidence = as_grid(self.to_corner_evidence(candidates.evidence))
        poolers = _poolers(nodes, box, corners.CELLS)
        box, logit = self.corners(
            self._appearance(nodes, poolers),
            poolers[0](evidence),
            template.appearance,
            box,
            logits.amax(1, keepdim=True),
        )
        return box, logit

    def positions_of(self, keys: Tensor) -> Tensor:
        side = math.isqrt(keys.shape[2])
        return self.positions.view(GRID, GRID, 2)[:side, :side].flatten(0, 1)

    def _recollection(self, nodes: Nodes, recent: Recent) -> Tensor:
        keys, labels, mean_key = recent
        likeness = nodes.keys @ mean_key.transpose(2, 3)
        recalled = torch.cat([self.recall(nodes.keys, keys, labels), likeness], -1)
        update: Tensor = self.from_recall(4 * join_heads(recalled))
        return update

    def _appearance(self, nodes: Nodes, poolers: list[Pooler]) -> Tensor:
        coarse, fine, finest = poolers
        detail = self.detail_to_appearance(torch.cat([fine(nodes.fine), finest(nodes.finest)], -1))
        content = coarse(as_grid(self.content_to_appearance(nodes.content)))
        appearance: Tensor = self.appearance_norm(detail + content)
        return appearance


def _poolers(nodes: Nodes, boxes: Tensor, cells: int) -> list[Pooler]:
    lattices = ((STRIDE, NODE_ORIGIN), (8, 0.5), (4, 0.5))
    return poolers(corners.region_around(boxes), cells, 8 * nodes.fine.shape[1], lattices)
