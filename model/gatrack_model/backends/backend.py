"""What tracking needs of a backend, and a session's share of its node cache.

A step reads the cache and stages its changes beside it. Only a commit moves them in, so a frame
that fails or is given up leaves no trace.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from gatrack import Box
from gatrack._settings import TrackingSettings
from gatrack.errors import ConfigurationError, InternalError, ServerFullError
from gatrack_model.tracking.marks import Prompt
from gatrack_model.tracking.values import Found, Model, Nodes, Prior, Start, Step, Update

MEGABYTE = 1_000_000

Rows = TypeVar("Rows", bound=tuple[Any, ...])
Parked = Future[dict[str, Nodes]]
"""The nodes of a session's targets, in host memory or on their way there."""


class DeviceLostError(InternalError):
    """Nothing that the device holds can be trusted any more. Any other error fails one batch."""


class Backend(ABC):
    """Takes and returns NumPy arrays and slot numbers.

    `commit`, `read` and `write` never wait for the device. They take effect in the order asked for,
    and before any later batch, so a slot can be given away as soon as its last use is asked for.
    """

    device: str
    """cpu or cuda."""
    lanes: int
    """How many threads may call `run` at once, to some gain. No two may step the same slot."""
    side_by_side = True
    """Whether lanes compute at once. If not, one only uploads while another computes."""
    max_batch: int

    def __init__(self, model: Model, example: Nodes, settings: TrackingSettings) -> None:
        """There are fewer slots than `settings.max_targets` if their memory holds fewer."""
        self.model = model
        self.shapes = {name: list(part.shape) for name, part in example.items()}
        self.slot_bytes = sum(part.nbytes for part in example.values())
        if not (room := settings.session_memory_mb * MEGABYTE // self.slot_bytes):
            raise ConfigurationError(
                f"--session-memory-mb {settings.session_memory_mb} holds no target: "
                f"this model needs {self.slot_bytes / MEGABYTE:.1f} MB for each"
            )
        self.pool = SlotPool(min(settings.max_targets, room))
        self.scratch = self.pool.size
        """A slot past those that are handed out, for rows that belong to no target."""

    def batch_size(self, crops: int, free_lanes: int) -> int:
        """How many of the crops that are ready to take, leaving as many for each other lane."""
        return min(-(-crops // (free_lanes if self.side_by_side else 1)), self.max_batch)

    def run(self, batch: Start | Step) -> Found:
        return self.start(batch) if isinstance(batch, Start) else self.step(batch)

    @abstractmethod
    def start(self, batch: Start) -> Found: ...

    @abstractmethod
    def step(self, batch: Step) -> Found:
        """Its changes replace any that are staged for the same slots.

        A row whose changes are not finite gets a box that is not finite either.
        """

    @abstractmethod
    def commit(self, slots: list[int]) -> None:
        """Keep what is staged for these slots."""

    @abstractmethod
    def read(self, slots: dict[str, int]) -> Parked: ...

    @abstractmethod
    def write(self, slots: dict[str, int], nodes: Parked) -> None:
        """`nodes` is done, or comes from an earlier `read`."""

    @abstractmethod
    def close(self) -> None:
        """Free the node cache. No batch may be running."""

    def warm_up(self) -> None:
        """Run the largest batches, so that a lack of memory shows now and not under load."""
        self.start(blank_start(self.model, self.max_batch))
        self.step(blank_step(self.model, self.max_batch, self.scratch))


class SlotPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def check(self, count: int) -> None:
        if count > self.free:
            raise ServerFullError(
                f"the server is full: {count:,} more targets were asked for, "
                f"and {self.free:,} of its {self.size:,} slots are free"
            )

    def allocate(self, count: int) -> list[int]:
        """All of the slots, or none."""
        self.check(count)
        return [self._free.pop() for _ in range(count)]

    def release(self, slots: Collection[int]) -> None:
        self._free += slots


class Slots:
    """One session's slots. The sessions of one backend must take turns at these methods."""

    def __init__(self, backend: Backend) -> None:
        self.by_target: dict[str, int] = {}
        self._backend = backend

    def commit(self, update: Update) -> None:
        """Apply a frame to all of the session's targets, or raise and apply it to none."""
        if update.marked or update.ended or len(update.results) != len(self.by_target):
            self._assign(update.results)
            marked = {name: self.by_target[name] for name in update.marked}
            self._backend.write(marked, parked(update.marked))
        self._backend.commit([self.by_target[name] for name in update.staged])

    def read(self) -> Parked:
        """The targets' nodes as of the last commit."""
        return self._backend.read(self.by_target)

    def load(self, ids: Collection[str], nodes: Parked) -> None:
        self._assign(ids)
        self._backend.write(self.by_target, nodes)

    def release(self) -> None:
        self._assign(())

    def _assign(self, ids: Collection[str]) -> None:
        pool, before = self._backend.pool, self.by_target
        kept = {name: before[name] for name in ids if name in before}
        added = [name for name in ids if name not in kept]
        spare = [slot for name, slot in before.items() if name not in kept]
        if len(added) > len(spare):
            spare += pool.allocate(len(added) - len(spare))
        elif len(added) < len(spare):
            pool.release(spare[len(added) :])
        self.by_target = kept | dict(zip(added, spare, strict=False))


def finite(found: Found) -> Found:
    """One frame's answer, which fails that frame if the network's numbers have overflowed."""
    nodes = (values for each in found.nodes for values in each.values())
    if not all(np.isfinite(values).all() for values in chain([found.boxes], found.masks, nodes)):
        raise InternalError(
            "the model gave a NaN or an infinity, so the frame was not applied; if that recurs, "
            "check its weights, or serve it with --no-half-precision"
        )
    return found


def part(whole: Rows, rows: slice) -> Rows:
    """Some rows of a batch, or of its answer."""
    return type(whole)(*[column[rows] for column in whole])


def joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    columns = (
        [*chain(*each)] if isinstance(each[0], list) else np.concatenate(each)
        for each in zip(*parts, strict=True)
    )
    return type(parts[0])(*columns)


def parked(nodes: dict[str, Nodes]) -> Parked:
    (done := Parked()).set_result(nodes)
    return done


def blank_start(model: Model, rows: int) -> Start:
    side = model.crop_size
    prompt = Prompt(Box(0, 0, side, side), Box(side / 4, side / 4, 50, 50))
    return Start([np.zeros((side, side, 3), np.uint8)] * rows, [prompt] * rows)


def blank_step(model: Model, rows: int, slot: int) -> Step:
    side = model.crop_size
    priors = np.array(
        [Prior(side / 2, side / 2, 50, 50, 1, 1, 0, 0, side, side, 1, 5, 1)] * rows, "f"
    )
    return Step(blank_start(model, rows).crops, priors, [slot] * rows)
