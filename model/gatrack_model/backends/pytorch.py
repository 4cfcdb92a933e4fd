"""Any model in PyTorch, on CUDA or a CPU.

One thread of its own does all that touches the network or the cache, in the order asked for. The
callers' threads only upload, so one batch goes up while another runs.
"""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from gatrack._settings import TrackingSettings
from gatrack_model.backends.backend import (
    Backend,
    DeviceLostError,
    Parked,
    blank_start,
    blank_step,
    parked,
)
from gatrack_model.backends.device_thread import DeviceThread
from gatrack_model.networks.model import Network, Outputs
from gatrack_model.tracking.values import Array, Found, Model, Nodes, Start, Step

Column = Array | list[Array] | list[int]
_CUDA_BATCH, _CPU_BATCH_PER_THREAD = 64, 4
# Its step is hundreds of small kernels, whose launches only a larger batch can hide.
_CUDA_BATCH_OF_FAST = 256


def padded_sizes(max_batch: int) -> list[int]:
    """Powers of two, and the largest batch even where it is not one."""
    return [*(2**power for power in range((max_batch - 1).bit_length())), max_batch]


class TorchBackend(Backend):
    side_by_side = False

    def __init__(
        self,
        model: Model,
        load: Callable[[], Network],
        device: torch.device,
        settings: TrackingSettings,
    ) -> None:
        """With `settings.cuda_graphs`, steps are padded to a few sizes, each a graph on CUDA."""
        self.device, self._place, self._on_cuda = device.type, device, device.type == "cuda"
        self.lanes = 2 if self._on_cuda else 1
        on_cuda = _CUDA_BATCH_OF_FAST if model.family == "fast" else _CUDA_BATCH
        usual = on_cuda if self._on_cuda else _CPU_BATCH_PER_THREAD * settings.threads
        self.max_batch = settings.max_batch or usual
        self._runtime = torch.get_device_module(device)
        self._uploads = self._runtime.Stream(device) if self._on_cuda else None
        # Changes to the cache, and reads of it, that the device has yet to make.
        self._pending: deque[Callable[[], None]] = deque()
        self._committed: list[int] = []
        self._order = threading.Lock()
        self._thread = DeviceThread()
        callers_threads = torch.get_num_threads()
        try:
            self._thread.submit(partial(self._set_up, model, load, settings)).result()
        finally:
            # Each thread has its own count, but a new one starts from the last that was set.
            torch.set_num_threads(callers_threads)

    def start(self, batch: Start) -> Found:
        return self._on_device(self._start, batch, batch.crops)

    def step(self, batch: Step) -> Found:
        return self._on_device(self._step, batch, batch.crops, batch.priors, batch.slots)

    def commit(self, slots: list[int]) -> None:
        """It goes along with the next work, in one copy with all other commits since the last."""
        with self._order:
            self._committed += slots

    def read(self, slots: dict[str, int]) -> Parked:
        nodes = Parked()
        self._queue(lambda: nodes.set_result({n: _row(self._cache, s) for n, s in slots.items()}))
        self._thread.submit(self._catch_up)
        return nodes

    def write(self, slots: dict[str, int], nodes: Parked) -> None:
        def upload() -> None:
            for name, parts in nodes.result(timeout=0).items():
                for part, values in parts.items():
                    self._cache[part][slots[name]] = _tensor(values)

        self._queue(upload)
        self._thread.submit(self._catch_up)

    def close(self) -> None:
        self._thread.close()
        for held in self._cache, self._staged, self._graphs:
            held.clear()

    def _set_up(
        self, model: Model, load: Callable[[], Network], settings: TrackingSettings
    ) -> None:
        torch.set_grad_enabled(False)  # Like the next two, this holds for this thread alone.
        torch.get_num_threads()  # A thread's first call takes the shared count, so it comes first.
        torch.set_num_threads(1 if self._on_cuda else settings.threads)
        self._runtime.set_device(self._place)
        self._network = load()
        start, step = blank_start(model, 1), blank_step(model, 1, 0)
        crops, priors = self._upload(step.crops, step.priors)
        first = self._network.start(crops, start.prompts).changes
        changes = self._network.step(crops, priors, first).changes
        super().__init__(model, nodes := _row(first, 0), settings)

        def rows_like(parts: dict[str, Tensor]) -> dict[str, Tensor]:
            # Left empty, a CPU's rows take up memory only as far as they are used.
            return {n: first[n].new_empty(self.scratch + 1, *first[n].shape[1:]) for n in parts}

        self._cache, self._staged = rows_like(first), rows_like(changes)
        self.write({"": self.scratch}, parked({"": nodes}))
        self._catch_up()
        self._graphs: dict[int, Callable[[], Outputs]] = {}
        if settings.cuda_graphs:
            step = blank_step(model, self.max_batch, self.scratch)
            self._inputs = self._upload(step.crops, step.priors, step.slots)
            pool = torch.cuda.graph_pool_handle() if self._on_cuda else None
            # The largest comes first, so that the others fit in the memory that it took. A pool
            # shares memory only among graphs that were captured on one stream.
            stream = self._runtime.Stream()
            for size in reversed(padded_sizes(self.max_batch)):
                stage = partial(self._stage, *(each[:size] for each in self._inputs))
                self._graphs[size] = _captured(stage, pool, stream) if pool else stage

    def _upload(self, *columns: Column) -> list[Tensor]:
        """On a stream of its own, which does not wait for the batch that is running."""
        if self._uploads is None:
            return [_gathered(column, pinned=False) for column in columns]
        with torch.cuda.device(self._place), torch.cuda.stream(self._uploads):
            tensors = [_gathered(each, True).to(self._place, non_blocking=True) for each in columns]
        self._uploads.synchronize()
        return tensors

    def _on_device(self, run: Callable[..., Found], batch: Start | Step, *columns: Column) -> Found:
        def work(*inputs: Tensor) -> Found:
            self._catch_up()
            return run(batch, *inputs)

        try:
            inputs = self._upload(*columns)  # They must outlive the work, which ends in a download.
            self._queue(None)
            return self._thread.submit(partial(work, *inputs)).result()
        except Exception as failure:
            # Its locals hold device memory, and the lack of that may be the very failure.
            traceback.clear_frames(failure.__traceback__)
            try:
                # An error that has ruined a CUDA context is raised again by every later call.
                self._runtime.synchronize(self._place)
            except RuntimeError as error:
                raise DeviceLostError(f"the device {self._place} is lost") from error
            raise

    def _start(self, batch: Start, crops: Tensor) -> Found:
        outputs = self._network.start(crops, batch.prompts)
        # A view without a box only finds the object's extent, so its nodes are not kept.
        nodes = [_row(outputs.changes, n) if p.box else {} for n, p in enumerate(batch.prompts)]
        return _found(outputs, len(crops), nodes)

    def _step(self, batch: Step, *inputs: Tensor) -> Found:
        if not self._graphs:
            return _found(self._stage(*inputs), len(batch.slots), [])
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed[: len(given)] = given
        self._inputs[-1][len(batch.slots) :] = self.scratch
        size = min(size for size in self._graphs if size >= len(batch.slots))
        return _found(self._graphs[size](), len(batch.slots), [])

    def _stage(self, crops: Tensor, priors: Tensor, slots: Tensor) -> Outputs:
        nodes = {name: part.index_select(0, slots) for name, part in self._cache.items()}
        outputs = self._network.step(crops, priors, nodes)
        detections = outputs.detections
        for name, staged in self._staged.items():
            staged.index_copy_(0, slots, change := outputs.changes[name].to(staged.dtype))
            if change.is_floating_point():
                sound = change.isfinite().reshape(len(slots), -1).all(1, keepdim=True)
                detections = detections.where(sound, torch.nan)
        return outputs._replace(detections=detections, changes={})

    def _keep(self, slots: list[int]) -> None:
        # In batches, so that this needs no more memory than a step does.
        for index in torch.split(torch.tensor(slots, device=self._place), self.max_batch):
            for name, staged in self._staged.items():
                self._cache[name].index_copy_(0, index, staged.index_select(0, index))

    def _queue(self, change: Callable[[], None] | None) -> None:
        """After the commits so far."""
        with self._order:
            if self._committed:
                self._pending.append(partial(self._keep, self._committed))
                self._committed = []
            if change:
                self._pending.append(change)

    def _catch_up(self) -> None:
        # One that fails is tried again before the next batch, so no step reads a stale slot.
        while self._pending:
            self._pending[0]()
            self._pending.popleft()


def _captured(
    step: Callable[[], Outputs], pool: "torch.cuda._POOL_HANDLE", stream: torch.cuda.Stream
) -> Callable[[], Outputs]:
    # Libraries set themselves up on first use, which must not happen inside a capture.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # A program that tracks in process may be using the GPU from its own threads meanwhile.
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        outputs = step()

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


def _gathered(column: Column, pinned: bool) -> Tensor:
    """In one call, however many rows there are."""
    first = torch.from_numpy(np.array(column[0]))
    tensor = torch.empty(len(column), *first.shape, dtype=first.dtype, pin_memory=pinned)
    if isinstance(column, list) and first.ndim:
        np.concatenate(column, out=tensor.flatten(0, 1).numpy())
    else:
        tensor.numpy()[:] = column
    return tensor


def _found(outputs: Outputs, rows: int, nodes: list[Nodes]) -> Found:
    masks = [] if outputs.masks is None else [*map(np.copy, _array(outputs.masks[:rows].float()))]
    return Found(_array(outputs.detections[:rows].float()), masks, nodes)


def _row(parts: dict[str, Tensor], row: int) -> Nodes:
    return {name: _array(part[row]) for name, part in parts.items()}


def _array(tensor: Tensor) -> Array:
    """A copy on the host. Neither library converts bfloat16 by itself."""
    host = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if host.dtype == torch.bfloat16:
        return np.ndarray(host.shape, ml_dtypes.bfloat16, host.view(torch.int16).numpy())
    return host.numpy()


def _tensor(array: Array) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
