"""`fast` without the two ideas that it takes from SiamGAT, for measuring what they are worth."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.formats.designs import FastDesign
from gatrack_model.networks.fast import network
from gatrack_model.networks.fast.backbone import STRIDE
from gatrack_model.networks.fast.network import (
    HEADS,
    Candidates,
    Expectation,
    FastNetwork,
    Nodes,
    Recent,
    Template,
)
from gatrack_model.networks.operators import correlate_channels, poolers

_KERNEL_CELLS = 5


def build_fast(design: FastDesign) -> FastNetwork:
    if design.matching == "correlation":
        return CorrelationNetwork()
    return FixedAreaNetwork() if design.template_area == "fixed" else FastNetwork()


class FixedAreaNetwork(FastNetwork):
    """The target's nodes are those of a square about its centre, whatever its shape."""

    def template(self, nodes: Nodes, boxes: Tensor) -> tuple[Template, Tensor]:
        return super().template(nodes, _squares(boxes[:, :2], network.TYPICAL_SIZE))

    def recent(self, nodes: Nodes, boxes: Tensor, mask: Tensor) -> Recent:
        return super().recent(nodes, _squares(boxes[:, :2], network.TYPICAL_SIZE), mask)


class Correlation(nn.Module):
    """In the place of `GraphAttention`: the keys slide over the search as one rigid kernel."""

    def __init__(self, key_width: int, value_width: int) -> None:
        super().__init__()
        self.mix = nn.Linear(HEADS * key_width, HEADS * value_width)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        search, kernel = (
            network.as_grid(network.join_heads(part)).permute(0, 3, 1, 2)
            for part in (queries, keys)
        )
        scores = correlate_channels(functional.pad(search, [_KERNEL_CELLS // 2] * 4), kernel)
        mixed = network.split_heads(self.mix(2 * scores.flatten(2).transpose(1, 2)))
        # A kernel carries no mask, and has no edges.
        padded = functional.pad(mixed, (0, values.shape[-1] - mixed.shape[-1]))
        return padded, torch.zeros_like(mixed[..., :1])


class CorrelationNetwork(FixedAreaNetwork):
    def __init__(self) -> None:
        super().__init__()
        self.match = Correlation(network.MATCH_KEY, network.MATCH_VALUE + network.LABELS)
        self.recall = Correlation(network.MATCH_KEY, network.RECENT_LABELS)
        self.refine = Correlation(network.REFINE_KEY, network.REFINE_VALUE)

    def locate(
        self, nodes: Nodes, template: Template, recent: Recent, expected: Expectation
    ) -> Candidates:
        marked = template.match_values[:, 0, :, network.MATCH_VALUE + 1]
        template = template._replace(
            match_keys=self._kernel(template.match_keys, marked),
            refine_keys=self._kernel(template.refine_keys, marked),
        )
        recalled = self._kernel(recent.recent_keys, recent.recent_labels[:, 0, :, 1])
        return super().locate(nodes, template, recent._replace(recent_keys=recalled), expected)

    def _kernel(self, keys: Tensor, centrality: Tensor) -> Tensor:
        """The keys about the place that the nodes' labels give as the target's centre."""
        weights = centrality.float()[..., None] + 1e-12
        center = (weights * self.positions).sum(1) / weights.sum(1)
        grid = network.as_grid(network.join_heads(keys))
        region, lattice = _squares(center, _KERNEL_CELLS * STRIDE), (STRIDE, network.NODE_ORIGIN)
        [pool] = poolers(region, _KERNEL_CELLS, grid.shape[1] * STRIDE, [lattice])
        return network.split_heads(pool(grid))


def _squares(centers: Tensor, side: float) -> Tensor:
    return torch.cat([centers, torch.full_like(centers, side)], 1)
