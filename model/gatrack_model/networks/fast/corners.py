"""CGACD's second stage: a closer look at one coarse box, guided by correlation with the template.

It finds the box's two corners, and corrects its score. Boxes are centre and size, in crop pixels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

CELLS, TEMPLATE_CELLS = 16, 8
CHANNELS = 48
WIDTH = 32
_PRIOR_SIGMA_CELLS = 1.5


def region_around(boxes: Tensor) -> Tensor:
    """The margin grows with the box, and gives a thin one some context too."""
    return torch.cat([boxes[:, :2], 1.3 * boxes[:, 2:] + 16], 1)


class CornerStage(nn.Module):
    """With its two output layers at zero, it leaves box and score as they were."""

    def __init__(self) -> None:
        super().__init__()
        self.from_correlation = nn.Linear(TEMPLATE_CELLS**2, 2 * WIDTH)
        self.from_appearance = nn.Linear(CHANNELS, WIDTH)
        self.channel_gate = nn.Sequential(
            nn.Linear(2 * CHANNELS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
        )
        self.places = nn.Parameter(0.1 * torch.randn(CELLS**2, WIDTH))
        self.blocks = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        self.to_heatmaps = nn.Linear(WIDTH, 2, bias=False)
        self.judge = nn.Linear(2 * WIDTH + 2 * CHANNELS + 1, 2 * WIDTH)
        self.to_correction = nn.Linear(2 * WIDTH, 1)
        for parameter in *self.to_heatmaps.parameters(), *self.to_correction.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, appearance: Tensor, evidence: Tensor, template: Tensor, boxes: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, their logits, and a summary of what it saw.

        `appearance` and the first stage's `evidence` are pooled from around `boxes`.
        """
        pixelwise = appearance @ template.transpose(1, 2) * (2 / CHANNELS)
        matches, spatial_gate = self.from_correlation(pixelwise).split(WIDTH, -1)
        halved = functional.avg_pool2d(_as_image(appearance), 2).flatten(2)
        products = halved * template.transpose(1, 2)
        channelwise = torch.cat([products.mean(2), products.max(2).values / 4], 1)
        gate = spatial_gate.sigmoid() * self.channel_gate(channelwise).sigmoid()[:, None]
        attended = 4 * gate * self.from_appearance(appearance)

        image = _as_image(attended + matches + evidence + self.places)
        for block in self.blocks:
            image = image + block(functional.relu(image))
        cells = self.norm(image.permute(0, 2, 3, 1).flatten(1, 2))
        summary = [cells.mean(1), cells.max(1).values / 2, channelwise, logits.sigmoid()]
        verdict = functional.relu(self.judge(torch.cat(summary, 1)))
        with torch.autocast(cells.device.type, enabled=False):
            heatmaps = self.to_heatmaps(cells.float()).transpose(1, 2)
            logits = logits + self.to_correction(verdict.float())
            return _at_corners(boxes, heatmaps), logits, verdict


def _as_image(cells: Tensor) -> Tensor:
    return torch.unflatten(cells, 1, (CELLS, CELLS)).permute(0, 3, 1, 2)


def _at_corners(boxes: Tensor, heatmaps: Tensor) -> Tensor:
    """Soft-argmax, as the distance that each heatmap pulls a Gaussian about the coarse corner."""
    steps = torch.arange(CELLS, device=boxes.device) - (CELLS - 1) / 2
    cells = torch.stack([steps.repeat(CELLS), steps[:, None].expand(CELLS, CELLS).flatten()])
    cell_size = region_around(boxes)[:, None, 2:] / CELLS
    half = boxes[:, None, 2:] / (2 * cell_size)
    corners = torch.cat([-half, half], 1)
    prior = (corners @ cells - cells.square().sum(0) / 2) / _PRIOR_SIGMA_CELLS**2
    pulls = ((prior + heatmaps).softmax(-1) - prior.softmax(-1)) @ cells.T * cell_size
    sizes = (boxes[:, 2:] + pulls[:, 1] - pulls[:, 0]).clamp(min=1)
    return torch.cat([boxes[:, :2] + pulls.mean(1), sizes], 1)
