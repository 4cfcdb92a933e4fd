"""The node cache and the model on their device. All of it is used from one thread."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatrack.geometry import Box, Point
from gatrack.video import Pixels
from gatrack_model.fast.model import FastModel, State, Step


class StartJob(NamedTuple):
    crop: Pixels
    box: Box
    """In crop pixels."""


class StepJob(NamedTuple):
    crop: Pixels
    prior: tuple[float, ...]
    slot: int


class Detection(NamedTuple):
    box: Box
    """In crop pixels."""
    score: float
    changes: State
    """On the device, and not in the cache until the caller writes them there."""


def padded_sizes(max_batch: int) -> list[int]:
    """Powers of two, and the largest batch even where it is not one."""
    return [*(2**power for power in range((max_batch - 1).bit_length())), max_batch]


class _Input:
    """A batch input at a fixed address on the device, filled through pinned memory on CUDA."""

    def __init__(self, filler: Tensor, rows: int, device: torch.device) -> None:
        self._filler = filler.numpy()
        self._host = filler.expand(rows, *filler.shape).clone()
        if device.type == "cuda":
            self._host = self._host.pin_memory()
        self.tensor = self._host.to(device)

    def fill(self, rows: Sequence[object], size: int) -> None:
        host = self._host.numpy()
        for index, row in enumerate(rows):
            host[index] = row
        host[len(rows) : size] = self._filler
        if self.tensor is not self._host:
            self.tensor[:size].copy_(self._host[:size], non_blocking=True)


class Runner:
    def __init__(
        self,
        model: FastModel,
        slots: int,
        max_batch: int,
        *,
        half_precision: bool = False,
        fixed_shapes: bool = False,
    ) -> None:
        """With `fixed_shapes`, steps are padded to a few sizes, each a captured graph on CUDA."""
        self.model = model
        self.max_batch = max_batch
        self._device = device = model.device
        self._half_precision = half_precision
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # TF32, cuDNN's default, rounds coarsely enough for the batch size to show in boxes.
            torch.backends.cudnn.allow_tf32 = False

        side = model.crop_size
        blank = StartJob(np.zeros((side, side, 3), np.uint8), Box(side / 4, side / 4, 50, 50))
        self._crops = _Input(torch.from_numpy(blank.crop), max_batch, device)
        self._boxes = _Input(torch.ones(4), max_batch, device)
        self._priors = _Input(torch.ones(model.prior_size), max_batch, device)
        # Padding rows read a scratch slot, past those that are handed out.
        self._slots = _Input(torch.tensor(slots), max_batch, device)

        [example] = self.start([blank])
        self.state_bytes = sum(part.nbytes for part in example.values())
        # Left empty, a CPU's cache takes up memory only as far as it is used.
        self._cache = {
            name: torch.empty(slots + 1, *part.shape, dtype=part.dtype, device=device)
            for name, part in example.items()
        }
        self.write({slots: example})
        self._fixed: dict[int, Callable[[], Step]] = {}
        if fixed_shapes:
            pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
            # The largest comes first, so that the others fit in the memory that it took.
            for size in reversed(padded_sizes(max_batch)):
                self._fixed[size] = self._capture(size, pool)
        self.step([StepJob(blank.crop, (1.0,) * model.prior_size, slots)])

    @torch.no_grad()
    def start(self, jobs: list[StartJob]) -> list[State]:
        """Each new target's state, on the host."""
        size = len(jobs)
        self._crops.fill([job.crop for job in jobs], size)
        self._boxes.fill([(*job.box.center, job.box.width, job.box.height) for job in jobs], size)
        with self._precision():
            state = self.model.start(self._crops.tensor[:size], self._boxes.tensor[:size])
        return [_host_copy(state, row) for row in range(size)]

    @torch.no_grad()
    def step(self, jobs: list[StepJob]) -> list[Detection]:
        """Reads the cache and never writes it, so a step that is not committed leaves no trace."""
        size = min((size for size in self._fixed if size >= len(jobs)), default=len(jobs))
        self._crops.fill([job.crop for job in jobs], size)
        self._priors.fill([job.prior for job in jobs], size)
        self._slots.fill([job.slot for job in jobs], size)
        detections, changes = self._fixed[size]() if self._fixed else self._step(size)
        return [
            Detection(
                Box.from_center(Point(x, y), width, height),
                score,
                {name: part[row] for name, part in changes.items()},
            )
            for row, (x, y, width, height, score) in enumerate(detections[: len(jobs)].tolist())
        ]

    def write(self, states: dict[int, State]) -> None:
        """Replace the given parts of each slot's state."""
        for slot, state in states.items():
            for name, part in state.items():
                self._cache[name][slot] = part

    def read(self, slot: int) -> State:
        return _host_copy(self._cache, slot)

    def _step(self, size: int) -> Step:
        slots = self._slots.tensor[:size]
        state = {name: part.index_select(0, slots) for name, part in self._cache.items()}
        with self._precision():
            return self.model.step(self._crops.tensor[:size], self._priors.tensor[:size], state)

    def _precision(self) -> torch.autocast:
        # Autocast's cache of weights would hold memory that belongs to a captured graph.
        return torch.autocast(
            self._device.type, torch.float16, self._half_precision, cache_enabled=False
        )

    @torch.no_grad()
    def _capture(self, size: int, pool: "torch.cuda._POOL_HANDLE | None") -> Callable[[], Step]:
        if pool is None:
            return lambda: self._step(size)
        # Libraries set themselves up on first use, which must not happen inside a capture.
        warm_up = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(3):
                self._step(size)
        torch.cuda.current_stream().wait_stream(warm_up)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            detections, changes = self._step(size)

        def replay() -> Step:
            graph.replay()
            # The next replay overwrites the outputs, and a frame may commit later than that.
            return Step(detections, {name: part.clone() for name, part in changes.items()})

        return replay


def _host_copy(batch: State, row: int) -> State:
    return {name: part[row].to("cpu", torch.float32, copy=True) for name, part in batch.items()}
