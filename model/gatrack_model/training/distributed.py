"""The processes that train one model together. Under torchrun there are several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar, cast

import torch
from torch import distributed

from gatrack_model.backends.devices import choose_device

T = TypeVar("T")
# One machine may take far longer than another to read the labels of large datasets.
_PATIENCE = timedelta(hours=2)


class World(NamedTuple):
    """This process's rank, and the world size."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 reads or writes a checkpoint, so machines need no shared folder."""
        return self.rank == 0

    def shard(self, count: int) -> range:
        """This process's part of `count` things."""
        return range(self.rank, count, self.size)

    def broadcast(self, value: T) -> T:
        """The value that rank 0 gave."""
        values: list[object] = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return cast(T, values[0])


SINGLE_PROCESS = World()


@contextmanager
def process_group(device_name: str) -> Iterator[tuple[World, torch.device]]:
    device = choose_device(device_name)
    if not distributed.is_torchelastic_launched():
        yield SINGLE_PROCESS, device
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield World(distributed.get_rank(), distributed.get_world_size()), device
    # Not after an error: it could wait for the others, and torchrun ends them anyway.
    distributed.destroy_process_group()
