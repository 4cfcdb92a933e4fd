"""Counting scarce things, across a server's processes, so that no token can take them all."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gatrack.errors import ServerFullError
from gatrack_model.tracking.values import Array


class Tally(NamedTuple):
    """What each owner holds in each process. A process changes only its own row."""

    owners: list[str]
    counts: Array
    row: int = 0

    @classmethod
    def private(cls, owners: Collection[str]) -> "Tally":
        return cls(list(owners), np.zeros((1, len(owners)), np.int64))


class Ledger(NamedTuple):
    sessions: Tally
    slots: Tally
    targets: Tally
    decoders: Tally

    @classmethod
    def private(cls, owners: Collection[str]) -> "Ledger":
        return cls(*(Tally.private(owners) for _ in cls._fields))


class Shares:
    """Half of the total is kept in equal parts, one for each token. The rest is for any."""

    def __init__(self, what: str, total: int, tally: Tally) -> None:
        self.what, self.total = what, total
        self._columns = {owner: column for column, owner in enumerate(tally.owners)}
        self._counts, self._own = tally.counts, tally.counts[tally.row]
        self._kept = total / (2 * len(tally.owners))

    @property
    def free(self) -> int:
        return max(self.total - int(self._counts.sum()), 0)

    @property
    def used_here(self) -> int:
        return int(self._own.sum())

    def check(self, owner: str | None, count: int) -> None:
        """Raises unless there is room. Without an owner, for a token that has nothing yet."""
        if count > 0:
            self._check(owner, count, self._counts.sum(0))

    def room(self, owner: str) -> int:
        """The most that `take` would grant."""
        held = self._counts.sum(0)
        free, own = self.total - int(held.sum()), held[self._columns[owner]]
        return int(min(free, max(max(self._kept, 1) - own, free - self._owed(owner, held))))

    def take(self, owner: str, count: int) -> None:
        """It counts first and checks after, so two processes never both get the last one."""
        if count:
            self.add(owner, count)
        if count > 0:
            held = self._counts.sum(0)
            held[self._columns[owner]] -= count
            try:
                self._check(owner, count, held)
            except ServerFullError:
                self.add(owner, -count)
                raise

    def add(self, owner: str, count: int) -> None:
        self._own[self._columns[owner]] += count

    @contextmanager
    def taking(self, owner: str, count: int) -> Iterator[None]:
        """They are given back if the block fails."""
        self.take(owner, count)
        try:
            yield
        except BaseException:
            self.add(owner, -count)
            raise

    @contextmanager
    def holding(self, owner: str, count: int = 1) -> Iterator[None]:
        """For the length of the block."""
        with self.taking(owner, count):
            yield
        self.add(owner, -count)

    def _check(self, owner: str | None, count: int, held: Array) -> None:
        if count > (free := self.total - int(held.sum())):
            raise ServerFullError(
                f"the server is full: {max(free, 0):,} of its {self.total:,} {self.what} are "
                f"free, and {count:,} more would be needed"
            )
        if owner is None or (own := held[self._columns[owner]]) + count <= max(self._kept, 1):
            return
        if count + self._owed(owner, held) > free:
            raise ServerFullError(
                f"this token has {own:,} of the server's {self.total:,} {self.what}, and "
                f"{count:,} more would take what is kept for other tokens; end some sessions"
            )

    def _owed(self, owner: str, held: Array) -> float:
        """What is kept for the other tokens, and not yet theirs."""
        return float(np.maximum(self._kept - np.delete(held, self._columns[owner]), 0).sum())


def most_for_one(total: int, owners: int) -> int:
    return max(total * (owners + 1) // (2 * owners), 1)
