"""What the two trackers' steps share, and the model that serves either behind the seam."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from gatrack.geometry import Box, Point
from gatrack_model.networks.model import Outputs, State
from gatrack_model.tracking.marks import Prompt
from gatrack_model.tracking.steering import TEMPLATE_SIZE, PaperSteering

CELLS, STRIDE, WIDTH = 25, 8, 256


class Tuning(NamedTuple):
    size_rate: float
    penalty: float
    window_influence: float

    def discount(self, sizes: Tensor, expected: Tensor) -> Tensor:
        """For a change of scale or shape. Dimension 1 of both is width, height."""
        scale = context_side(sizes) / context_side(expected)
        shape = (expected[:, 0] / expected[:, 1]) / (sizes[:, 0] / sizes[:, 1])
        change = scale.maximum(1 / scale) * shape.maximum(1 / shape)
        return torch.exp(-self.penalty * (change - 1))

    def windowed(self, scores: Tensor) -> Tensor:
        hann = torch.hann_window(CELLS, periodic=False, device=scores.device)
        return (1 - self.window_influence) * scores + self.window_influence * hann.outer(hann)


def context_side(sizes: Tensor) -> Tensor:
    return (sizes + sizes.mean(1, keepdim=True)).prod(1).sqrt()


def cell_positions(first: float, device: torch.device) -> Tensor:
    """(2, CELLS, CELLS): the x and y of each cell of a head's map, in crop pixels."""
    steps = first + STRIDE * torch.arange(CELLS, device=device, dtype=torch.float32)
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"))


def at_peak(maps: Tensor, scores: Tensor) -> Tensor:
    """(batch, channels): what `maps` hold in the cell of the highest score."""
    best = scores.flatten(1).argmax(1)[:, None, None]
    return maps.flatten(2).take_along_dim(best, 2)[..., 0]


class PaperNetwork(nn.Module, ABC):
    """Crops are (batch, side, side, 3) uint8 BGR. Boxes are x1, y1, x2, y2 in crop pixels."""

    steering: ClassVar[PaperSteering]
    backbone: nn.Module

    @abstractmethod
    def template(self, crops: Tensor, boxes: Tensor) -> State:
        """All that a search needs of the marked crop."""

    @abstractmethod
    def detect(self, crops: Tensor, priors: Tensor, template: State) -> Tensor:
        """The detections of the seam, with the size already blended."""


class PaperModel:
    lanes = 1
    reports_loss = False
    masks = False
    point_starts = False

    def __init__(self, network: PaperNetwork, device: torch.device, half_precision: bool) -> None:
        self.device = device
        self.rules = network.steering
        self._network = network.requires_grad_(False).eval()
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Autocast's cache of weights would hold memory that belongs to a captured graph.
        self._precision = torch.autocast(
            device.type, torch.float16, half_precision and device.type != "cpu", cache_enabled=False
        )

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        middle, boxes = TEMPLATE_SIZE // 2, [prompt.box for prompt in prompts if prompt.box]
        centred = [Box.from_center(Point(middle, middle), *box[2:]).xyxy for box in boxes]
        marked = torch.tensor(centred, dtype=torch.float32, device=self.device)
        with self._precision:
            state = self._network.template(crops[:, :TEMPLATE_SIZE, :TEMPLATE_SIZE], marked)
        detections = torch.tensor([(*box.center, *box[2:], 1.0) for box in boxes])
        return Outputs(detections, {name: part.float() for name, part in state.items()})

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        with self._precision:
            return Outputs(self._network.detect(crops, priors, state), {})
