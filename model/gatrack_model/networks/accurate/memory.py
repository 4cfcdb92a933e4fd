"""A target's memory as state of fixed shapes: which frames it keeps, and for how long."""

from typing import NamedTuple

import torch
from torch import Tensor

from gatrack_model.networks.accurate.sam import Memory
from gatrack_model.networks.model import State

# Neighbouring frames say the same, so beside the latest only every fifth is kept.
SPACING = 5
SPACED_FRAMES = 3
POINTERS = 16
# In order: the marked frame, one with a look-alike beside the target, the latest, the spaced ones.
FRAME_AGES = (0, 0, *range(1, SPACED_FRAMES + 2))
_LATEST = 1  # Among the frames after the marked one.


class Verdict(NamedTuple):
    """One flag of each kind per target."""

    usable: Tensor
    """Good enough to serve as the latest frame."""
    reliable: Tensor
    """Good enough to keep."""
    contested: Tensor
    """It tells the target from a look-alike."""


def first_state(keys: Tensor, values: Tensor, pointers: Tensor) -> State:
    """The state of targets that have only their marked frame."""
    batch, later = len(keys), len(FRAME_AGES) - 1
    return {
        "marked.keys": keys[:, None],
        "marked.values": values[:, None],
        "marked.pointer": pointers[:, None],
        "keys": keys.new_zeros(batch, later, *keys.shape[1:]),
        "values": values.new_zeros(batch, later, *values.shape[1:]),
        "valid": keys.new_zeros(batch, later, dtype=torch.bool),
        "pointers": pointers.new_zeros(batch, POINTERS - 1, pointers.shape[1]),
        "admitted": keys.new_zeros(batch, 1, dtype=torch.long),
    }


def recall(state: State, tracking: Tensor) -> Memory:
    """For a target that is not `tracking`, the latest frame shows it vanishing, and is left out."""
    admitted, valid = state["admitted"], state["valid"].clone()
    valid[:, _LATEST] &= tracking
    ages = torch.arange(POINTERS, device=admitted.device).expand(len(admitted), -1)
    return Memory(
        torch.cat([state["marked.keys"], state["keys"]], 1),
        torch.cat([state["marked.values"], state["values"]], 1),
        torch.cat([torch.ones_like(valid[:, :1]), valid], 1),
        torch.cat([state["marked.pointer"], state["pointers"]], 1),
        torch.where(ages == 0, (admitted + 1).clamp(max=POINTERS - 1), ages),
        ages <= admitted,
    )


def admit(state: State, keys: Tensor, values: Tensor, pointers: Tensor, verdict: Verdict) -> State:
    """The changes that add a frame to each target's memory, as far as its verdict allows."""
    usable, reliable, contested = (flags[:, None] for flags in verdict)
    on_beat = reliable & (state["admitted"] % SPACING == SPACING - 1)
    moves = torch.cat([on_beat & contested, usable, on_beat.expand(-1, SPACED_FRAMES)], 1)

    # The first three slots take the new frame, and each later one takes its neighbour's.
    slots = torch.arange(moves.shape[1], device=moves.device)
    sources = torch.where(moves, torch.where(slots < 3, len(slots), slots - 1), slots)
    firsts = (len(slots) + 1) * torch.arange(len(moves), device=moves.device)[:, None]

    def moved(old: Tensor, new: Tensor) -> Tensor:
        frames = torch.cat([old, new[:, None]], 1).flatten(0, 1)
        return frames.index_select(0, (firsts + sources).flatten()).view(old.shape)

    shifted = torch.cat([pointers[:, None], state["pointers"][:, :-1]], 1)
    return {
        "keys": moved(state["keys"], keys),
        "values": moved(state["values"], values),
        "valid": moved(state["valid"], verdict.usable),
        "pointers": torch.where(reliable[..., None], shifted, state["pointers"]),
        "admitted": state["admitted"] + reliable,
    }
