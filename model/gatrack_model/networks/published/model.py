"""What the two trackers' steps share, and the model that serves either in the PyTorch backend."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from gatrack.geometry import Box, Point
from gatrack_model.formats.thresholds import PublishedThresholds
from gatrack_model.networks.model import Outputs, State
from gatrack_model.tracking.marks import Prompt
from gatrack_model.tracking.published import TEMPLATE_SIZE

CELLS, STRIDE, WIDTH = 25, 8, 256


def discount(sizes: Tensor, expected: Tensor, limits: PublishedThresholds) -> Tensor:
    """For a change of scale or shape. Dimension 1 of both is width, height."""
    scale = context_side(sizes) / context_side(expected)
    shape = (expected[:, 0] / expected[:, 1]) / (sizes[:, 0] / sizes[:, 1])
    change = scale.maximum(1 / scale) * shape.maximum(1 / shape)
    return torch.exp(-limits.penalty * (change - 1))


def windowed(scores: Tensor, limits: PublishedThresholds) -> Tensor:
    hann = torch.hann_window(CELLS, periodic=False, device=scores.device)
    return (1 - limits.window_influence) * scores + limits.window_influence * hann.outer(hann)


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

    crop_size: int
    backbone: nn.Module

    @abstractmethod
    def template(self, crops: Tensor, boxes: Tensor) -> State:
        """All that a search needs of the marked crop."""

    @abstractmethod
    def detect(
        self, crops: Tensor, priors: Tensor, template: State, limits: PublishedThresholds
    ) -> Tensor:
        """The detections of `Outputs`, with the size already blended."""


class PaperModel:
    def __init__(
        self, network: PaperNetwork, limits: PublishedThresholds, device: torch.device, half: bool
    ) -> None:
        self._limits = limits
        self._network = network.requires_grad_(False).eval()
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Autocast's cache of weights would hold memory that belongs to a captured graph.
        self._precision = torch.autocast(device.type, torch.float16, half, cache_enabled=False)

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        middle, boxes = TEMPLATE_SIZE // 2, [prompt.box for prompt in prompts if prompt.box]
        centred = [Box.from_center(Point(middle, middle), *box[2:]).xyxy for box in boxes]
        marked = torch.tensor(centred, dtype=torch.float32, device=crops.device)
        with self._precision:
            state = self._network.template(crops[:, :TEMPLATE_SIZE, :TEMPLATE_SIZE], marked)
        detections = torch.tensor([(*box.center, *box[2:], 1.0) for box in boxes])
        return Outputs(detections, {name: part.float() for name, part in state.items()})

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        with self._precision:
            return Outputs(self._network.detect(crops, priors, state, self._limits), {})
