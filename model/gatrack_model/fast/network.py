"""Graph attention from template nodes to search nodes, and the head that reads a box from it.

Boxes here are (centre x, centre y, width, height) in crop pixels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.fast import corners
from gatrack_model.fast.backbone import DETAIL_CHANNELS, FEATURE_CHANNELS, STRIDE, Backbone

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
    recent_box: Tensor  # (batch, 4)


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


def label_nodes(positions: Tensor, boxes: Tensor) -> Tensor:
    """Where each node lies relative to the box, as (batch, nodes, LABELS). Coverage is first."""
    offset, half = positions - boxes[:, None, :2], boxes[:, None, 2:] / 2
    overlap = (half - offset).clamp(max=STRIDE / 2) + (half + offset).clamp(max=STRIDE / 2)
    covered = overlap.clamp(min=0) / STRIDE
    coverage = covered[..., :1] * covered[..., 1:]
    centrality = torch.exp(-offset.square().sum(-1, keepdim=True) / (2 * 12.0**2))
    sides = torch.cat([half + offset, half - offset], -1) / (TYPICAL_SIZE / 2)
    geometry = torch.cat([offset / (half + STRIDE / 2), sides], -1)
    return torch.cat([coverage, centrality, coverage * geometry], -1)


def _label_recent(positions: Tensor, boxes: Tensor) -> Tensor:
    """Context nodes also say where the target was from them, which holds when the camera pans."""
    offset = (positions - boxes[:, None, :2]) / TYPICAL_SIZE
    nearness = torch.exp(-offset.square().sum(-1, keepdim=True))
    return torch.cat([label_nodes(positions, boxes)[..., :2], nearness, offset * nearness], -1)


def _as_grid(nodes: Tensor) -> Tensor:
    return torch.unflatten(nodes, 1, (math.isqrt(nodes.shape[1]), -1))


def _split_heads(nodes: Tensor) -> Tensor:
    return torch.unflatten(nodes, -1, (HEADS, -1)).transpose(1, 2)


def _join_heads(nodes: Tensor) -> Tensor:
    return nodes.transpose(1, 2).flatten(2)


def _unit(vectors: Tensor) -> Tensor:
    # The mean keeps the sum of squares inside half precision's range.
    length = torch.sqrt(vectors.square().mean(-1, keepdim=True) + 1e-4)
    return vectors / (length * math.sqrt(vectors.shape[-1]))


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
        grid = _as_grid(nodes).permute(0, 3, 1, 2)
        grid = grid + self.near(grid)
        spread = (grid + self.far(grid)).permute(0, 2, 3, 1).flatten(1, 2)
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

        self.match = GraphAttention(temperature=12)
        self.from_match = nn.Linear(HEADS * (MATCH_VALUE + LABELS + 1), WIDTH)
        self.recall = GraphAttention(temperature=16)
        self.from_recall = nn.Linear(HEADS * (RECENT_LABELS + 1), WIDTH, bias=False)
        self.match_mixers = nn.Sequential(Mixer(), Mixer())
        self.to_refine_queries = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HEADS * REFINE_KEY)
        )
        self.refine = GraphAttention(temperature=8)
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
        keys = _unit(_split_heads(self.to_keys(features)))
        return Nodes(keys, self.to_content(features), fine, finest)

    def template(self, nodes: Nodes, boxes: Tensor) -> Template:
        """Keep every node, labelled as target or context, so background can match background."""
        labels = label_nodes(self._positions_of(nodes), boxes).to(nodes.content.dtype)
        coverage = labels[..., :1]
        appearance = _split_heads(self.to_match_values(nodes.content) * coverage)
        described = self.template_mixer(nodes.content + self.embed_labels(4 * labels))
        return Template(
            match_keys=nodes.keys,
            match_values=torch.cat([appearance, labels[:, None].expand(-1, HEADS, -1, -1)], -1),
            refine_keys=_unit(_split_heads(self.to_refine_keys(described))),
            refine_values=_split_heads(self.to_refine_values(described)),
            target_key=_mean_key(nodes.keys, coverage[:, None]),
            appearance=self._appearance(nodes, boxes, corners.TEMPLATE_CELLS),
        )

    def locate(self, nodes: Nodes, template: Template, recent: Recent) -> Candidates:
        matched = self.match(nodes.keys, template.match_keys, template.match_values)
        likeness = nodes.keys @ template.target_key.transpose(2, 3)
        hidden = nodes.content + self.from_match(_join_heads(torch.cat([matched, likeness], -1)))
        hidden = self.match_mixers(hidden + self._recollection(nodes, recent))

        queries = _unit(_split_heads(self.to_refine_queries(hidden)))
        refined = self.refine(queries, template.refine_keys, template.refine_values)
        # The strongest evidence anywhere in the crop lets a weaker look-alike stand down.
        scene = self.from_scene(hidden.amax(1, keepdim=True))
        hidden = self.refine_mixers(hidden + self.from_refine(_join_heads(refined)) + scene)

        with torch.autocast(hidden.device.type, enabled=False):
            output = self.output(hidden.float())
        centers = self._positions_of(nodes) + output[..., 1:3] * STRIDE
        sizes = TYPICAL_SIZE * torch.exp(output[..., 3:].clamp(-4, 2) / 2)
        return Candidates(output[..., 0], torch.cat([centers, sizes], -1), hidden)

    def sharpen(
        self, nodes: Nodes, template: Template, candidates: Candidates, ranks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The box (batch, 4) and score logit (batch, 1) about the node of the highest rank."""
        logits, boxes = candidates.logits.detach(), candidates.boxes.detach()
        positions = self._positions_of(nodes)
        best = positions[ranks.argmax(1)]
        apart = (positions - best[:, None]).abs().amax(-1) > STRIDE
        logits = logits.masked_fill(apart, -100)
        weights = (logits.sigmoid().square() + 1e-12).masked_fill(apart, 0)
        box = (weights[..., None] * boxes).sum(1) / weights.sum(1, keepdim=True)

        evidence = _as_grid(self.to_corner_evidence(candidates.evidence))
        box, logit = self.corners(
            self._appearance(nodes, box, corners.CELLS),
            corners.pool(evidence, STRIDE, NODE_ORIGIN, corners.region_around(box), corners.CELLS),
            template.appearance,
            box,
            logits.amax(1, keepdim=True),
        )
        return box, logit

    def key_inside(self, nodes: Nodes, boxes: Tensor) -> Tensor:
        """The mean key of the nodes in each box, as (batch, HEADS, 1, MATCH_KEY)."""
        labels = label_nodes(self._positions_of(nodes), boxes)
        return _mean_key(nodes.keys, labels[:, None, :, :1])

    def _positions_of(self, nodes: Nodes) -> Tensor:
        side = math.isqrt(nodes.content.shape[1])
        return self.positions.view(GRID, GRID, 2)[:side, :side].flatten(0, 1)

    def _recollection(self, nodes: Nodes, recent: Recent) -> Tensor:
        keys = recent.recent_keys
        labels = _label_recent(self._positions_of(nodes), recent.recent_box).to(keys.dtype)[:, None]
        likeness = nodes.keys @ _mean_key(keys, labels[..., :1]).transpose(2, 3)
        recalled = torch.cat([self.recall(nodes.keys, keys, labels), likeness], -1)
        update: Tensor = self.from_recall(4 * _join_heads(recalled))
        return update

    def _appearance(self, nodes: Nodes, boxes: Tensor, cells: int) -> Tensor:
        regions = corners.region_around(boxes)
        detail = [
            corners.pool(grid, stride, 0.5, regions, cells)
            for grid, stride in ((nodes.fine, 8), (nodes.finest, 4))
        ]
        content = _as_grid(self.content_to_appearance(nodes.content))
        appearance: Tensor = self.appearance_norm(
            self.detail_to_appearance(torch.cat(detail, -1))
            + corners.pool(content, STRIDE, NODE_ORIGIN, regions, cells)
        )
        return appearance
