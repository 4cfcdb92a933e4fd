"""What the server needs of a model. Every family fits this, so the server never asks which."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gatrack_model.tracking.marks import Prompt
from gatrack_model.tracking.motion import Steering

State = dict[str, Tensor]
"""Tensors of fixed shapes, with one row per target when batched."""


class Outputs(NamedTuple):
    detections: Tensor
    """(batch, 5): centre x, centre y, width and height in crop pixels, then the score."""
    changes: State
    """The parts of the state that the caller must replace if it accepts these outputs."""
    masks: Tensor | None = None
    """(batch, rows, columns) logits over the whole crop, at any resolution."""


class Model(Protocol):
    """Pure functions over batches of (batch, size, size, 3) uint8 BGR crops."""

    device: torch.device
    lanes: int
    """How many batches it can run at once, each from a thread of its own. On CUDA, one."""
    reports_loss: bool
    masks: bool
    point_starts: bool

    @property
    def rules(self) -> Steering: ...

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        """The changes are each target's whole state."""

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        """`priors` are rows of `motion.Prior`. The host must not wait for the device in here."""
