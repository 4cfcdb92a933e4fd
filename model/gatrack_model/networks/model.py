"""What the PyTorch backend needs of a network. Every family fits this."""

from typing import NamedTuple, Protocol

from torch import Tensor

from gatrack_model.tracking.marks import Prompt

State = dict[str, Tensor]
"""What the node cache holds: tensors of fixed shapes, with one row per target."""


class Outputs(NamedTuple):
    detections: Tensor
    """(batch, 5): centre x, centre y, width and height in crop pixels, then the score."""
    changes: State
    """The parts of the state that are replaced if these outputs are accepted."""
    masks: Tensor | None = None
    """(batch, rows, columns) logits over the whole crop, at any resolution."""


class Network(Protocol):
    """Pure functions over batches of (batch, size, size, 3) uint8 BGR crops."""

    def start(self, crops: Tensor, prompts: list[Prompt], /) -> Outputs:
        """The changes are each target's whole state."""

    def step(self, crops: Tensor, priors: Tensor, state: State, /) -> Outputs:
        """`priors` are rows of `Prior`. The host must not wait for the device in here."""
