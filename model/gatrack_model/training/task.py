"""What the trainer needs of a family."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset


def to_device(batch: Any, device: torch.device) -> Any:
    """A tensor, or named tuples of them."""
    if isinstance(batch, Tensor):
        return batch.to(device)
    return batch._make(to_device(part, device) for part in batch)


class TrainingTask(nn.Module, ABC):
    """A network with its data, loss and schedule. It is a module so that DDP can wrap the loss."""

    max_gradient: ClassVar[float]
    figure_names: ClassVar[tuple[str, ...]]
    network: nn.Module
    batches: Dataset[Any]
    """Named tuples of tensors, by step."""
    fingerprint: int
    """Of the labels that they are drawn from."""

    @abstractmethod
    def initialise(self, device: torch.device) -> None:
        """Weights for a run that goes on from no model."""

    @abstractmethod
    def optimisers(self) -> list[torch.optim.Optimizer]:
        """At their peak rates. Afterwards, what is ever trained requires gradients."""

    @abstractmethod
    def schedule(self, done: float) -> float:
        """Prepares the step at this share of the run, and gives its share of the peak rates."""

    @abstractmethod
    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The loss, and the figures to show."""
