"""The node cache and the model on their device. As many batches as it has lanes may overlap."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gatrack.geometry import Box, Point
from gatrack.video import Pixels
from gatrack_model.networks.model import Model, Outputs, State
from gatrack_model.tracking.marks import Prompt
from gatrack_model.tracking.motion import Prior


class StartJob(NamedTuple):
    crop: Pixels
    prompt: Prompt


class StepJob(NamedTuple):
    crop: Pixels
    prior: Prior
    slot: int


class Detection(NamedTuple):
    box: Box
    """In crop pixels."""
    score: float
    changes: State
    """Not in the cache until the caller writes them there."""
    mask: NDArray[np.float32] | None
    """Logits over the crop."""


def padded_sizes(max_batch: int) -> list[int]:
    """Powers of two, and the largest batch even where it is not one."""
    return [*(2**power for power in range((max_batch - 1).bit_length())), max_batch]


class _Input:
    """A batch input. On CUDA it has a fixed address, and is filled through pinned memory."""

    def __init__(self, filler: Tensor, rows: int, device: torch.device) -> None:
        self._filler = filler.numpy()
        self._buffers = None
        if device.type == "cuda":
            pinned = filler.expand(rows, *filler.shape).clone().pin_memory()
            self._buffers = pinned, pinned.to(device)

    def fill(self, rows: Sequence[object], size: int) -> Tensor:
        padded = [*rows, *[self._filler] * (size - len(rows))]
        if self._buffers is None:
            return torch.from_numpy(np.array(padded, self._filler.dtype))
        pinned, uploaded = (buffer[:size] for buffer in self._buffers)
        host = pinned.numpy()
        for index, row in enumerate(padded):
            host[index] = row
        return uploaded.copy_(pinned, non_blocking=True)


class Runner:
    def __init__(
        self,
        model: Model,
        slots: int,
        max_batch: int,
        *,
        cache_bytes: int = sys.maxsize,
        fixed_shapes: bool = False,
    ) -> None:
        """There are fewer slots if `cache_bytes` holds fewer.

        With `fixed_shapes`, steps are padded to a few sizes, each a captured graph on CUDA.
        """
        self.model = model
        self.max_batch = max_batch
        self._device = device = model.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # TF32, cuDNN's default, rounds coarsely enough for the batch size to show in boxes.
            torch.backends.cudnn.allow_tf32 = False

        side = model.rules.crop_size
        blank = np.zeros((side, side, 3), np.uint8)
        prior = Prior(side / 2, side / 2, 50, 50, 1, 1, 0, 0, side, side, 1)
        self._crops = _Input(torch.from_numpy(blank), max_batch, device)
        self._priors = _Input(torch.tensor(prior), max_batch, device)
        prompt = Prompt(Box(0, 0, side, side), Box(side / 4, side / 4, 50, 50))
        example = self.start([StartJob(blank, prompt)])[0].changes
        self.state_shapes = {name: list(part.shape) for name, part in example.items()}
        self.state_bytes = sum(part.nbytes for part in example.values())

        self.slots = slots = min(slots, cache_bytes // self.state_bytes)
        # Padding rows read a scratch slot, past those that are handed out.
        self._slots = _Input(torch.tensor(slots), max_batch, device)
        # Left empty, a CPU's cache takes up memory only as far as it is used.
        self._cache = {
            name: torch.empty(slots + 1, *part.shape, dtype=part.dtype, device=device)
            for name, part in example.items()
        }
        self.write({slots: example})
        self._fixed: dict[int, Callable[..., Outputs]] = {}
        if fixed_shapes:
            pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
            # The largest comes first, so that the others fit in the memory that it took.
            for size in reversed(padded_sizes(max_batch)):
                self._fixed[size] = self._capture(size, pool)
        self.step([StepJob(blank, prior, slots)])

    @torch.no_grad()
    def start(self, jobs: list[StartJob]) -> list[Detection]:
        """The changes are each target's whole state, on the host."""
        crops = self._crops.fill([job.crop for job in jobs], len(jobs))
        outputs = self.model.start(crops, [job.prompt for job in jobs])
        # A look without a box only finds the object's extent, so its state is not kept.
        states = [
            _host_copy(outputs.changes, row) if job.prompt.box else {}
            for row, job in enumerate(jobs)
        ]
        return _detections(outputs, states)

    @torch.no_grad()
    def step(self, jobs: list[StepJob]) -> list[Detection]:
        """Reads the cache and never writes it, so a step that is not committed leaves no trace."""
        size = min((size for size in self._fixed if size >= len(jobs)), default=len(jobs))
        outputs = self._fixed.get(size, self._step)(*self._inputs(jobs, size))
        # A frame may commit much later. A view would hold the whole batch until then, and a
        # captured graph would overwrite it.
        changes = [
            {name: part[row].clone() for name, part in outputs.changes.items()}
            for row in range(len(jobs))
        ]
        return _detections(outputs, changes)

    def write(self, states: dict[int, State]) -> None:
        """Replace the given parts of each slot's state."""
        for slot, state in states.items():
            for name, part in state.items():
                self._cache[name][slot] = part

    def read(self, slot: int) -> State:
        return _host_copy(self._cache, slot)

    def _inputs(self, jobs: list[StepJob], size: int) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self._crops.fill([job.crop for job in jobs], size),
            self._priors.fill([job.prior for job in jobs], size),
            self._slots.fill([job.slot for job in jobs], size),
        )

    def _step(self, crops: Tensor, priors: Tensor, slots: Tensor) -> Outputs:
        state = {name: part.index_select(0, slots) for name, part in self._cache.items()}
        return self.model.step(crops, priors, state)

    @torch.no_grad()
    def _capture(self, size: int, pool: "torch.cuda._POOL_HANDLE | None") -> Callable[..., Outputs]:
        if pool is None:
            return self._step
        inputs = self._inputs([], size)
        # Libraries set themselves up on first use, which must not happen inside a capture.
        warm_up = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(3):
                self._step(*inputs)
        torch.cuda.current_stream().wait_stream(warm_up)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            outputs = self._step(*inputs)

        def replay(*_at_their_fixed_addresses: Tensor) -> Outputs:
            graph.replay()
            return outputs

        return replay


def _detections(outputs: Outputs, changes: list[State]) -> list[Detection]:
    """One for each of `changes`, which leaves out the padding rows."""
    rows = outputs.detections[: len(changes)].tolist()
    masks = None if outputs.masks is None else outputs.masks[: len(changes)].cpu().numpy()
    return [
        Detection(
            Box.from_center(Point(x, y), width, height),
            score,
            changes[row],
            None if masks is None else masks[row],
        )
        for row, (x, y, width, height, score) in enumerate(rows)
    ]


def _host_copy(batch: State, row: int) -> State:
    return {name: part[row].to("cpu", copy=True) for name, part in batch.items()}
