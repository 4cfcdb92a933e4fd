"""CGACD (Du et al., CVPR 2020): a coarse box, then corners under correlation-guided attention."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.formats.designs import CROP_SIZES, CgacdDesign
from gatrack_model.formats.thresholds import PublishedThresholds
from gatrack_model.networks.model import State
from gatrack_model.networks.operators import correlate_channels, poolers
from gatrack_model.networks.published.backbones import as_images, resnet
from gatrack_model.networks.published.model import (
    STRIDE,
    WIDTH,
    PaperNetwork,
    at_peak,
    cell_positions,
    context_side,
    discount,
    windowed,
)

FIRST_CELL_PX = 31
DISTANCE_UNIT_PX = 64
HEATMAP_CELLS = 31
TEMPLATE_BINS, SEARCH_BINS = 5, 7


def pool(features: Tensor, boxes: Tensor, bins: int) -> Tensor:
    """Precise RoI pooling of one box in each map. A box includes its last pixel."""
    lows, highs = boxes[:, :2], boxes[:, 2:] + 1
    regions = torch.cat([(lows + highs) / 2, highs - lows], 1)
    [pooler] = poolers(regions, bins, STRIDE * features.shape[-1], [(STRIDE, 0.0)])
    return torch.unflatten(pooler(features.permute(0, 2, 3, 1)).mT, 2, (bins, bins))


def coarse_boxes(distances: Tensor) -> Tensor:
    """(batch, 4, rows, columns): each cell's box."""
    cells, pixels = cell_positions(FIRST_CELL_PX, distances.device), DISTANCE_UNIT_PX * distances
    return torch.cat([cells - pixels[:, :2], cells + pixels[:, 2:]], 1)


def squares_around(boxes: Tensor) -> Tensor:
    center = (boxes[:, :2] + boxes[:, 2:]) / 2
    half = context_side(boxes[:, 2:] - boxes[:, :2])[:, None] / 2
    return torch.cat([center - half, center + half], 1)


def _normalised(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU()]


class Correlator(nn.Module):
    """Turns a template into one filter for each output, and slides those over a search."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.conv_kernel = nn.Conv2d(WIDTH, outputs * WIDTH, 3)
        self.conv_search = nn.Conv2d(WIDTH, WIDTH, 3)
        self.adjust = nn.Conv2d(outputs, outputs, 1) if outputs > 1 else nn.Identity()

    def forward(self, search: Tensor, filters: Tensor) -> Tensor:
        maps = self.conv_search(search).flatten(0, 1)[None]
        kernels = filters.reshape(-1, WIDTH, *filters.shape[2:])
        scores = functional.conv2d(maps, kernels, groups=len(search))[0]
        adjusted: Tensor = self.adjust(torch.unflatten(scores, 0, (len(search), -1)))
        return adjusted.float()


class Attention(nn.Module):
    def __init__(self, kinds: str) -> None:
        super().__init__()
        self._spatial, self._channel = (kinds in (kind, "both") for kind in ("spatial", "channel"))
        if self._spatial:
            self.spatial_pool_agl, self.spatial_pool_agr = self._hourglass(), self._hourglass()
        if self._channel:
            self.channel_pool_ag = nn.Sequential(
                nn.Linear(WIDTH, WIDTH // 4), nn.ReLU(), nn.Linear(WIDTH // 4, WIDTH)
            )

    def forward(self, search: Tensor, template: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled search, gated for the top-left corner and for the bottom-right one."""
        gated = search
        if self._channel:
            scores = correlate_channels(search, template)
            summaries = torch.stack([scores.amax((2, 3)), scores.mean((2, 3))])
            gated = search * self.channel_pool_ag(summaries).sum(0).sigmoid()[..., None, None]
        if not self._spatial:
            return gated, gated
        likeness = torch.einsum("bct,bcyx->btyx", template.flatten(2), search)
        return gated * self.spatial_pool_agl(likeness), gated * self.spatial_pool_agr(likeness)

    @staticmethod
    def _hourglass() -> nn.Sequential:
        return nn.Sequential(
            *_normalised(nn.Conv2d(TEMPLATE_BINS**2, 32, 3)),
            *_normalised(nn.Conv2d(32, 32, 3)),
            *_normalised(nn.ConvTranspose2d(32, 32, 3)),
            nn.ConvTranspose2d(32, 1, 3),
            nn.Sigmoid(),
        )


class Corners(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__()
        for corner in "lr":
            for level, (inputs, outputs) in enumerate([(WIDTH, 64), (64, 32), (32, 1)]):
                last = _normalised(nn.Conv2d(inputs, outputs, 1))
                self[f"up{level}_{corner}"] = nn.Sequential(
                    *_normalised(nn.Conv2d(inputs, inputs, 3, padding=1)),
                    *(last if outputs > 1 else last[:1]),
                )

    def heatmaps(self, attended: tuple[Tensor, Tensor]) -> Tensor:
        """(batch, 2, HEATMAP_CELLS, HEATMAP_CELLS) logits."""
        heatmaps = []
        for corner, features in zip("lr", attended, strict=True):
            for level, side in enumerate((SEARCH_BINS, 15, HEATMAP_CELLS)):
                features = self[f"up{level}_{corner}"](functional.interpolate(features, side))
            heatmaps.append(features)
        return torch.cat(heatmaps, 1).float()

    def forward(self, attended: tuple[Tensor, Tensor]) -> Tensor:
        """(batch, 4): both corners, in heatmap cells."""
        heatmaps = self.heatmaps(attended)
        shares = heatmaps.flatten(2).softmax(-1).view(heatmaps.shape)
        marginals = torch.stack([shares.sum(2), shares.sum(3)], 2)
        return (marginals * torch.arange(HEATMAP_CELLS, device=shares.device)).sum(-1).flatten(1)


class Regression(nn.Module):
    """The ablation of `Corners`: the same four numbers, from fully connected layers."""

    def __init__(self) -> None:
        super().__init__()
        self.narrow = nn.Sequential(*_normalised(nn.Conv2d(2 * WIDTH, 128, 3)), nn.Flatten())
        self.read = nn.Sequential(nn.Linear(128 * 5 * 5, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 4))
        usual = HEATMAP_CELLS * torch.tensor([0.25, 0.25, 0.75, 0.75])
        self.usual = nn.Buffer(usual, persistent=False)

    def forward(self, attended: tuple[Tensor, Tensor]) -> Tensor:
        corners: Tensor = self.usual + self.read(self.narrow(torch.cat(attended, 1)))
        return corners


class Cgacd(PaperNetwork):
    crop_size = CROP_SIZES["cgacd"]

    def __init__(self, design: CgacdDesign) -> None:
        super().__init__()
        self.refines = design.second_stage != "none"
        self.backbone = resnet()
        narrow = nn.Sequential(nn.Conv2d(1024, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH))
        self.neck = nn.Sequential(OrderedDict(downsample=narrow))
        self.siamese = nn.ModuleDict({"cls": Correlator(1), "loc": Correlator(4)})
        if self.refines:
            self.attention = Attention(design.attention)
            self.cornerdet = Corners() if design.second_stage == "corners" else Regression()

    def features(self, crops: Tensor) -> Tensor:
        features: Tensor = self.neck(self.backbone(as_images(crops)))
        return features

    def template(self, crops: Tensor, boxes: Tensor) -> State:
        features = self.features(crops)
        central = features[..., 4:-4, 4:-4]
        filters = {name: self.get_submodule(f"siamese.{name}.conv_kernel") for name in self.siamese}
        pooled = pool(features, boxes, TEMPLATE_BINS)
        return {name: make(central) for name, make in filters.items()} | {"pooled": pooled}

    def coarse(self, features: Tensor, template: State) -> tuple[Tensor, Tensor]:
        """Each cell's logit (batch, rows, columns), and its distances to the four sides."""
        logits, distances = (part(features, template[name]) for name, part in self.siamese.items())
        return logits[:, 0], distances

    def corners(self, features: Tensor, pooled_template: Tensor, squares: Tensor) -> Tensor:
        attended = self.attention(pool(features, squares, SEARCH_BINS), pooled_template)
        corners: Tensor = self.cornerdet(attended)
        return corners

    def detect(
        self, crops: Tensor, priors: Tensor, template: State, limits: PublishedThresholds
    ) -> Tensor:
        features, expected = self.features(crops), priors[:, 2:4]
        logits, distances = self.coarse(features, template)
        boxes = coarse_boxes(distances)
        sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-8)
        merits = logits.sigmoid() * discount(sizes, expected[..., None, None], limits)
        cells = torch.cat([boxes, logits.sigmoid()[:, None], merits[:, None]], 1)
        chosen = at_peak(cells, windowed(merits, limits))
        box, score, merit = chosen[:, :4], chosen[:, 4:5], chosen[:, 5:]
        if self.refines:
            square = squares_around(box)
            cell_px = (square[:, 2:3] - square[:, :1]) / HEATMAP_CELLS
            corners = self.corners(features, template["pooled"], square)
            box = square[:, :2].repeat(1, 2) + corners * cell_px
        size = expected.lerp(box[:, 2:] - box[:, :2], limits.size_rate * merit)
        return torch.cat([(box[:, :2] + box[:, 2:]) / 2, size, score], 1)
