"""The memory that a server's processes share: the ledger of limits, and each worker's crops."""

import math
import mmap
import os
import tempfile
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np

from gatrack.errors import ConfigurationError
from gatrack_model.backends.backend import MEGABYTE, Backend
from gatrack_model.tracking.values import Array
from gatrack_server.sessions.shares import Ledger, Tally

FOLDER = "/dev/shm"
# With these, the usual workers fit in the 64 MiB that a container has by default.
_MOST_LANES, _LANE_BYTES = 8, 1_600_000


class Layout(NamedTuple):
    workers: int
    owners: list[str]
    lanes: int
    """A worker has so many batches at the device at once, each of up to `rows` crops."""
    rows: int
    crop_size: int

    @classmethod
    def of(cls, backend: Backend, workers: int, owners: list[str]) -> "Layout":
        side = backend.model.crop_size
        rows = min(max(_LANE_BYTES // (3 * side**2), 1), backend.max_batch)
        return cls(workers, owners, min(max(backend.lanes, 2), _MOST_LANES), rows, side)

    @property
    def counts_shape(self) -> tuple[int, ...]:
        return len(Ledger._fields), self.workers, len(self.owners)

    @property
    def crops_shape(self) -> tuple[int, ...]:
        return self.workers, self.lanes, self.rows, self.crop_size, self.crop_size, 3

    @property
    def size(self) -> int:
        return 8 * math.prod(self.counts_shape) + math.prod(self.crops_shape)


class SharedMemory:
    """Its file has no name, so however the processes end, nothing is left behind."""

    def __init__(self, layout: Layout, descriptor: int) -> None:
        self.layout, self._descriptor = layout, descriptor
        memory = mmap.mmap(descriptor, layout.size)
        self._counts: Array = np.ndarray(layout.counts_shape, np.int64, memory)
        self.crops: Array = np.ndarray(layout.crops_shape, np.uint8, memory, self._counts.nbytes)

    @classmethod
    def create(cls, layout: Layout) -> "SharedMemory":
        try:
            with tempfile.TemporaryFile(dir=FOLDER) as file:
                # Otherwise a lack of room would show later, as a process killed by SIGBUS.
                os.posix_fallocate(file.fileno(), 0, layout.size)
                return cls(layout, os.dup(file.fileno()))
        except OSError as error:
            raise ConfigurationError(
                f"{layout.workers} workers need {math.ceil(layout.size / MEGABYTE):,} MB of shared "
                f"memory in {FOLDER}: {error.strerror}; give it more, as with Docker's --shm-size, "
                "or lower --workers"
            ) from error

    def ledger(self, worker: int) -> Ledger:
        return Ledger(*(Tally(self.layout.owners, counts, worker) for counts in self._counts))

    def clear(self, worker: int) -> None:
        """Give back all that a worker which has ended was counted as holding."""
        self._counts[:, worker] = 0

    def close(self) -> None:
        os.close(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (self.layout, DupFd(self._descriptor))


def _inherited(layout: Layout, descriptor: Any) -> SharedMemory:
    return SharedMemory(layout, descriptor.detach())
