"""Graph attention from template nodes to search nodes, and the head that reads a box from it.

Boxes here are (centre x, centre y, width, height) in crop pixels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.formats.designs import CROP_SIZES
from gatrack_model.networks.fast import corners
from gatrack_model.networks.fast.backbone import DETAIL_CHANNELS, FEATURE_CHANNELS, STRIDE, Backbone
from gatrack_model.networks.fast.judge import Identity, Judge, unit
from gatrack_model.networks.operators import Pooler, poolers

CROP_SIZE = CROP_SIZES["fast"]
GRID = CROP_SIZE // STRIDE
# About the side of a square target in its own crop; sizes are predicted relative to it.
TYPICAL_SIZE = 56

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
    match_values: Tensor  # (batch, HEADS, nodes, MATCH_VALUE + LABELS + 1), the mask last
    refine_keys: Tensor  # (batch, HEADS, nodes, REFINE_KEY)
    refine_values: Tensor  # (batch, HEADS, nodes, REFINE_VALUE)
    target_key: Tensor  # (batch, HEADS, 1, MATCH_KEY), the mean key of the target's nodes
    appearance: Tensor  # (batch, TEMPLATE_CELLS ** 2, CHANNELS), for the corner stage
    identity: Tensor  # (batch, IDENTITY)


class Recent(NamedTuple):
    """A crop that was tracked with confidence. Its box is our own, so it is only roughly right."""

    recent_keys: Tensor  # (batch, HEADS, nodes, MATCH_KEY)
    recent_labels: Tensor  # (batch, 1, nodes, RECENT_LABELS + 1), the mask last
    recent_key: Tensor  # (batch, HEADS, 1, MATCH_KEY), the mean key of the target's nodes
    usual_identity: Tensor  # (batch, IDENTITY), a running mean over such crops


class Expectation(NamedTuple):
    """What the target's motion says of it."""

    box: Tensor  # (batch, 4)
    spread: Tensor  # (batch, 1), how many crop pixels off its centre usually is
    in_sight: Tensor  # (batch, 1), 0 while the target is lost


class Nodes(NamedTuple):
    """One crop's nodes, before they meet a template or become one."""

    keys: Tensor  # (batch, HEADS, nodes, MATCH_KEY), of unit length
    content: Tensor  # (batch, nodes, WIDTH)
    traits: Tensor  # (batch, nodes, IDENTITY), which add up to an object's identity
    fine: Tensor  # The backbone's map of stride 8.
    finest: Tensor  # And of stride 4.


class Candidates(NamedTuple):
    """What each search node makes of the target."""

    logits: Tensor  # (batch, nodes)
    boxes: Tensor  # (batch, nodes, 4)
    mask: Tensor  # (batch, nodes, 1), the logit of the share of its cell that shows the target
    evidence: Tensor  # (batch, nodes, WIDTH)


class Finding(NamedTuple):
    """What a search makes of the target."""

    box: Tensor  # (batch, 4)
    overlap: Tensor  # (batch, 1), the logit of the box's IoU with the target
    chance: Tensor  # (batch, 1), the logit of the chance that the box is on the target
    clear: Tensor  # (batch, 1), and that it is, with nothing in front
    latest: Recent  # This crop, should it become the recent one.


def node_positions() -> Tensor:
    """(nodes, 2) crop pixels."""
    steps = torch.arange(GRID) * STRIDE + NODE_ORIGIN
    return torch.cartesian_prod(steps, steps).flip(1)


def coverage_of(offset: Tensor, half: Tensor) -> Tensor:
    """The share of each node's cell that lies in the box."""
    overlap = (half - offset).clamp(max=STRIDE / 2) + (half + offset).clamp(max=STRIDE / 2)
    return overlap.relu().prod(-1, keepdim=True) / STRIDE**2


def _centrality(squared_distance: Tensor) -> Tensor:
    return torch.exp(squared_distance / (-2 * 12.0**2))


def _label_marked(positions: Tensor, boxes: Tensor) -> Tensor:
    """Where each node lies relative to the box, as (batch, nodes, LABELS). Coverage is first."""
    offset, half = positions - boxes[:, None, :2], boxes[:, None, 2:] / 2
    coverage, centrality = coverage_of(offset, half), _centrality(offset.square().sum(-1, True))
    sides = torch.cat([half + offset, half - offset], -1) / (TYPICAL_SIZE / 2)
    geometry = torch.cat([offset / (half + STRIDE / 2), sides], -1)
    return torch.cat([coverage, centrality, coverage * geometry], -1)


def as_grid(nodes: Tensor) -> Tensor:
    return torch.unflatten(nodes, 1, (math.isqrt(nodes.shape[1]), -1))


def split_heads(nodes: Tensor) -> Tensor:
    return torch.unflatten(nodes, -1, (HEADS, -1)).transpose(1, 2)


def join_heads(nodes: Tensor) -> Tensor:
    return nodes.transpose(1, 2).flatten(2)


def _nearness(places: Tensor, expected: Expectation) -> Tensor:
    """From (batch, places, 2), at two scales. The tails are heavy, since cameras jolt."""
    squared = (places - expected.box[:, None, :2]).square().sum(-1, keepdim=True)
    scales = (torch.cat([2 * expected.spread, 6 * expected.spread], 1) + 6).square()[:, None]
    return scales / (scales + squared)


def _mean_key(keys: Tensor, coverage: Tensor) -> Tensor:
    return unit(coverage.transpose(2, 3) @ keys)


class GraphAttention(nn.Module):
    """Each search node gathers the template's values, weighted by the cosine of their keys.

    It also gives each node's strongest edge, which is weak for what the template never showed.
    """

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.full((HEADS, 1, 1), math.log(temperature)))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        edges = queries @ keys.transpose(2, 3)
        weights = (edges * self.log_temperature.exp()).softmax(-1)
        return weights @ values, edges.max(-1, keepdim=True).values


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
        self.positions = nn.Buffer(node_positions(), persistent=False)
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

        self.to_marked_mask = nn.Linear(WIDTH, 1)
        self.to_mask = nn.Linear(WIDTH, 1)
        self.from_masks = nn.Linear(4 * HEADS + 2, WIDTH, bias=False)
        self.identity = Identity()
        self.judge = Judge()
        with torch.no_grad():
            # Earlier model files lack these, and track as they did while they are zero.
            for layer in self.from_recall, self.to_marked_mask, self.to_mask, self.from_masks:
                for parameter in layer.parameters():
                    parameter.zero_()
            self.output.weight.mul_(0.1)
            self.output.bias.copy_(torch.tensor([-4.0, 0, 0, 0, 0]))
            self.from_match.weight.mul_(4)

    def encode(self, crops: Tensor) -> Nodes:
        features, fine, finest = self.backbone(crops)
        features = features.flatten(1, 2) * self.feature_scale + self.feature_shift
        keys = unit(split_heads(self.to_keys(features)))
        return Nodes(keys, self.to_content(features), self.identity.traits(features), fine, finest)

    def template(self, nodes: Nodes, boxes: Tensor) -> tuple[Template, Tensor]:
        """Keep every node, labelled as target or context, so background can match background.

        The second value is the logits of the target's mask, since a box holds background too.
        """
        labels = _label_marked(self.positions, boxes).to(nodes.content.dtype)
        coverage = labels[..., :1]
        appearance = split_heads(self.to_match_values(nodes.content) * coverage)
        described = self.template_mixer(nodes.content + self.embed_labels(4 * labels))
        logits = self.to_marked_mask(described)
        mask = logits.sigmoid()
        labels = torch.cat([labels, mask], -1)[:, None].expand(-1, HEADS, -1, -1)
        template = Template(
            match_keys=nodes.keys,
            match_values=torch.cat([appearance, labels], -1),
            refine_keys=unit(split_heads(self.to_refine_keys(described))),
            refine_values=split_heads(self.to_refine_values(described)),
            target_key=_mean_key(nodes.keys, (coverage * mask)[:, None]),
            appearance=self._appearance(nodes, _poolers(nodes, boxes, corners.TEMPLATE_CELLS)),
            identity=self.identity(
                nodes.traits, coverage * mask, self.positions - boxes[:, None, :2]
            ),
        )
        return template, logits

    def recent(self, nodes: Nodes, boxes: Tensor, mask: Tensor) -> Recent:
        """Context nodes also say where the target was from them, which holds in a pan.

        The mask keeps whatever passes in front from being remembered as the target.
        """
        center, size = boxes[:, None].chunk(2, -1)
        offset = self.positions - center
        squared_distance = offset.square().sum(-1, keepdim=True)
        coverage, centrality = coverage_of(offset, size / 2), _centrality(squared_distance)
        nearness = torch.exp(squared_distance / -(TYPICAL_SIZE**2))
        labels = coverage, centrality, nearness, offset / TYPICAL_SIZE * nearness, mask
        shown = coverage * mask
        return Recent(
            nodes.keys,
            torch.cat(labels, -1)[:, None],
            _mean_key(nodes.keys, shown[:, None].to(nodes.keys.dtype)),
            self.identity(nodes.traits, shown, offset),
        )

    def locate(
        self, nodes: Nodes, template: Template, recent: Recent, expected: Expectation
    ) -> Candidates:
        keys = nodes.keys
        matched, mark_edge = self.match(keys, template.match_keys, template.match_values)
        recalled, recent_edge = self.recall(keys, recent.recent_keys, recent.recent_labels)
        marked = torch.cat([matched[..., :-1], keys @ template.target_key.mT], -1)
        lately = torch.cat([recalled[..., :-1], keys @ recent.recent_key.mT], -1)
        masks = torch.cat([matched[..., -1:], recalled[..., -1:], mark_edge, recent_edge], -1)
        masks = torch.cat([join_heads(masks), _nearness(self.positions, expected)], -1)
        hidden = self.match_mixers(
            nodes.content
            + self.from_match(join_heads(marked))
            + self.from_recall(4 * join_heads(lately))
            + self.from_masks(8 * masks - 4)
        )

        queries = unit(split_heads(self.to_refine_queries(hidden)))
        refined, _ = self.refine(queries, template.refine_keys, template.refine_values)
        # The strongest evidence anywhere in the crop lets a weaker look-alike stand down.
        scene = self.from_scene(hidden.max(1, keepdim=True).values)
        hidden = self.refine_mixers(hidden + self.from_refine(join_heads(refined)) + scene)

        with torch.autocast(hidden.device.type, enabled=False):
            output, mask = self.output(hidden.float()), self.to_mask(hidden.float())
        centers = self.positions + output[..., 1:3] * STRIDE
        sizes = TYPICAL_SIZE * torch.exp(output[..., 3:].clamp(-4, 2) / 2)
        return Candidates(output[..., 0], torch.cat([centers, sizes], -1), mask, hidden)

    def decide(
        self,
        nodes: Nodes,
        template: Template,
        recent: Recent,
        expected: Expectation,
        candidates: Candidates,
    ) -> Finding:
        """Sharpens the best node's box, and judges it."""
        logits, boxes = candidates.logits.detach(), candidates.boxes.detach()
        best = self.positions[logits.argmax(1)]
        apart = (self.positions - best[:, None]).abs().amax(-1) > STRIDE
        weights = (logits.sigmoid().square() + 1e-12).masked_fill(apart, 0)
        box = (weights[..., None] * boxes).sum(1) / weights.sum(1, keepdim=True)

        evidence = as_grid(self.to_corner_evidence(candidates.evidence))
        poolers = _poolers(nodes, box, corners.CELLS)
        top = logits.amax(1, keepdim=True)
        box, overlap, summary = self.corners(
            self._appearance(nodes, poolers), poolers[0](evidence), template.appearance, box, top
        )

        found = box.detach()
        latest = self.recent(nodes, found, candidates.mask.detach().sigmoid())
        coverage, mask = latest.recent_labels[:, 0, :, 0], latest.recent_labels[:, 0, :, -1]
        keys = torch.cat([template.target_key, recent.recent_key], 2)
        identities = torch.stack([template.identity, recent.usual_identity], 1)
        cues = [
            torch.cat([overlap, top, (logits - 20 * coverage.sign()).amax(1, True)], 1).sigmoid(),
            (coverage * mask).sum(1, True) / (coverage.sum(1, True) + 1e-3),
            (keys @ latest.recent_key.mT).flatten(1),
            (identities @ latest.usual_identity[..., None]).flatten(1),
            (template.identity * recent.usual_identity).sum(1, True),
            _nearness(found[:, None, :2], expected)[:, 0],
            (found[:, 2:] / expected.box[:, 2:]).log().abs(),
            found[:, 2:] / CROP_SIZE,
            1 / (1 + expected.spread / 8),
            expected.in_sight,
        ]
        verdicts = overlap.detach() + self.judge(summary, torch.cat(cues, 1))
        return Finding(box, overlap, verdicts[:, :1], verdicts[:, 1:], latest)

    def _appearance(self, nodes: Nodes, poolers: list[Pooler]) -> Tensor:
        coarse, fine, finest = poolers
        detail = self.detail_to_appearance(torch.cat([fine(nodes.fine), finest(nodes.finest)], -1))
        content = coarse(as_grid(self.content_to_appearance(nodes.content)))
        appearance: Tensor = self.appearance_norm(detail + content)
        return appearance


def _poolers(nodes: Nodes, boxes: Tensor, cells: int) -> list[Pooler]:
    lattices = ((STRIDE, NODE_ORIGIN), (8, 0.5), (4, 0.5))
    return poolers(corners.region_around(boxes), cells, CROP_SIZE, lattices)
