"""SiamGAT (Guo et al., CVPR 2021): a masked template, graph attention, and an anchor-free head."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.formats.designs import CROP_SIZES, SiamGatDesign
from gatrack_model.formats.thresholds import PublishedThresholds
from gatrack_model.networks.model import State
from gatrack_model.networks.operators import correlate_channels
from gatrack_model.networks.published.backbones import AlexNet, Inception, as_images
from gatrack_model.networks.published.model import (
    CELLS,
    STRIDE,
    WIDTH,
    PaperNetwork,
    discount,
    windowed,
)
from gatrack_model.tracking.values import COLUMNS

FIRST_CELL_PX = 45
_TRUNCATING_PRESETS = ("otb", "uav123")
_TEMPLATE_CELLS = 13
# The fixed area is the central 7 x 7 cells.
_FIXED_MARGIN = 3
_ENLARGED, _ENLARGED_CENTER = 193, 98
_SCORE_OFFSET = 0.05
_USUAL_REACH_PX = 32


class Maps(NamedTuple):
    classes: Tensor  # (batch, 2, CELLS, CELLS): logits of background and foreground
    distances: Tensor  # (batch, 4, CELLS, CELLS): to the left, top, right and bottom
    centerness: Tensor  # (batch, 1, CELLS, CELLS) logits


def _mixer(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, WIDTH, 1), nn.BatchNorm2d(WIDTH), nn.ReLU())


class GraphAttention(nn.Module):
    search_margin = 4

    def __init__(self) -> None:
        super().__init__()
        self.support = nn.Conv2d(WIDTH, WIDTH, 1)
        self.query = nn.Conv2d(WIDTH, WIDTH, 1)
        self.g = _mixer(WIDTH)
        self.fi = _mixer(2 * WIDTH)

    def remember(self, template: Tensor) -> State:
        return {"keys": self.support(template).flatten(2), "values": self.g(template).flatten(2)}

    def forward(self, search: Tensor, template: State) -> Tensor:
        edges = self.query(search).flatten(2).mT @ template["keys"]
        gathered = torch.unflatten(template["values"] @ edges.softmax(-1).mT, 2, (CELLS, CELLS))
        fused: Tensor = self.fi(torch.cat([gathered, self.g(search)], 1))
        return fused


class Correlation(nn.Module):
    """The ablation of `GraphAttention`. Its kernel takes three more cells off each side."""

    search_margin = 1

    def __init__(self) -> None:
        super().__init__()
        self.fi = _mixer(WIDTH)

    def remember(self, template: Tensor) -> State:
        return {"kernel": _trimmed(template, _FIXED_MARGIN)}

    def forward(self, search: Tensor, template: State) -> Tensor:
        fused: Tensor = self.fi(correlate_channels(search, template["kernel"]))
        return fused


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cls_tower, self.bbox_tower = nn.Sequential(), nn.Sequential()
        for tower in [self.cls_tower, self.bbox_tower] * 4:
            tower.extend(
                [nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(32, WIDTH), nn.ReLU()]
            )
        self.cls_logits = nn.Conv2d(WIDTH, 2, 3, padding=1)
        self.bbox_pred = nn.Conv2d(WIDTH, 4, 3, padding=1)
        self.centerness = nn.Conv2d(WIDTH, 1, 3, padding=1)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.01)
            elif name.endswith("bias"):
                nn.init.constant_(parameter, math.log(_USUAL_REACH_PX) * ("bbox_pred" in name))

    def forward(self, fused: Tensor) -> Maps:
        evidence = self.cls_tower(fused)
        distances = self.bbox_pred(self.bbox_tower(fused)).float().exp()
        return Maps(self.cls_logits(evidence).float(), distances, self.centerness(evidence).float())


class SiamGat(PaperNetwork):
    crop_size = CROP_SIZES["siamgat"]
    backbone: Inception | AlexNet

    def __init__(self, design: SiamGatDesign) -> None:
        super().__init__()
        self._design = design
        self.backbone = Inception() if design.backbone == "inception" else AlexNet()
        self.attention = GraphAttention() if design.matching == "attention" else Correlation()
        self.car_head = Head()
        cells = torch.eye(CELLS)[None, None]
        enlarger = functional.interpolate(cells, (_ENLARGED, CELLS), mode="bicubic")[0, 0]
        self.enlarger = nn.Buffer(enlarger, persistent=False)

    def mask(self, boxes: Tensor) -> Tensor:
        """(batch, 13, 13): the template's cells that are kept."""
        edges = (boxes - 16) / STRIDE
        edges = edges.trunc() if self._design.preset in _TRUNCATING_PRESETS else edges.round()
        lows, highs = edges[:, :2, None], edges[:, 2:, None].clamp(max=_TEMPLATE_CELLS - 1)
        if self._design.template_area == "fixed":
            lows = torch.full_like(lows, _FIXED_MARGIN)
            highs = _TEMPLATE_CELLS - lows
        cells = torch.arange(_TEMPLATE_CELLS, device=boxes.device)
        columns, rows = ((cells >= lows) & (cells < highs)).unbind(1)
        return rows[:, :, None] & columns[:, None]

    def template_features(self, crops: Tensor, boxes: Tensor) -> Tensor:
        masked = self.backbone(as_images(crops)) * self.mask(boxes)[:, None]
        features: Tensor = self.backbone.channel_reduce(masked)
        return features

    def search_features(self, crops: Tensor) -> Tensor:
        trimmed = _trimmed(self.backbone(as_images(crops)), self.attention.search_margin)
        features: Tensor = self.backbone.channel_reduce(trimmed)
        return features

    def template(self, crops: Tensor, boxes: Tensor) -> State:
        return self.attention.remember(self.template_features(crops, boxes))

    def maps(self, crops: Tensor, template: State) -> Maps:
        maps: Maps = self.car_head(self.attention(self.search_features(crops), template))
        return maps

    def detect(
        self, crops: Tensor, priors: Tensor, template: State, limits: PublishedThresholds
    ) -> Tensor:
        maps = self.maps(crops, template)
        with torch.autocast(crops.device.type, enabled=False):
            return self.decode(maps, priors, limits)

    def decode(self, maps: Maps, priors: Tensor, limits: PublishedThresholds) -> Tensor:
        """The window picks a neighbourhood, and the best place in it gives the box."""
        expected, zoom, enlarger = priors[:, 2:4], priors[:, COLUMNS["zoom"]], self.enlarger
        foreground = maps.classes.softmax(1)[:, 1:] + _SCORE_OFFSET
        sizes = maps.distances[:, :2] + maps.distances[:, 2:]
        centerness = maps.centerness - maps.centerness.amin((2, 3), keepdim=True)
        centerness = centerness / centerness.amax((2, 3), keepdim=True).clamp(min=1e-20)
        merits = (foreground * centerness)[:, 0] * discount(
            sizes, expected[..., None, None], limits
        )

        rough = _peak(enlarger @ windowed(merits, limits) @ enlarger.T)
        column, row = (rough * (CELLS - 1) / _ENLARGED).round().long().unbind(1)
        reach = maps.distances[torch.arange(len(row), device=row.device), :, row, column]
        reach = reach.clamp(12, 55).minimum(torch.cat([rough, _ENLARGED - rough], 1)) // 2
        offsets = torch.arange(_ENLARGED, device=rough.device) - rough[..., None]
        columns, rows = ((offsets >= -reach[:, :2, None]) & (offsets <= reach[:, 2:, None])).unbind(
            1
        )
        place = _peak((enlarger @ merits @ enlarger.T) * (rows[:, :, None] & columns[:, None]))

        across, down = enlarger[place].unbind(1)
        read = torch.einsum("bcyx,by,bx->bc", torch.cat([sizes, foreground], 1), down, across)
        size, score = read[:, :2], read[:, 2:]
        # The released tracker compares frame pixels with crop pixels here, and was tuned so.
        rate = limits.size_rate * score * discount(size / zoom, expected, limits)[:, None]
        center = priors[:, :2] + place - _ENLARGED_CENTER
        return torch.cat(
            [center, expected.lerp(size, rate), (score - _SCORE_OFFSET).clamp(0, 1)], 1
        )


def _trimmed(features: Tensor, margin: int) -> Tensor:
    return features[..., margin:-margin, margin:-margin]


def _peak(enlarged: Tensor) -> Tensor:
    """(batch, 2): the column and row of each map's maximum."""
    index = enlarged.flatten(1).argmax(1)
    return torch.stack([index % _ENLARGED, index // _ENLARGED], 1)
