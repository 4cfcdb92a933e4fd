"""Dividing something scarce among tokens, so that none can take it all."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from gatrack.errors import ServerFullError


class Shares:
    """Half of it is kept in equal parts, one for each token. The rest goes to whoever asks."""

    def __init__(self, what: str, total: int, owners: Collection[str]) -> None:
        self.what, self.total = what, total
        self._held = dict.fromkeys(owners, 0)
        self._kept = total / (2 * len(owners))

    @property
    def used(self) -> int:
        return sum(self._held.values())

    def add(self, owner: str, count: int) -> None:
        self._held[owner] += count

    @contextmanager
    def holding(self, owner: str) -> Iterator[None]:
        self.check(owner, 1)
        self.add(owner, 1)
        try:
            yield
        finally:
            self.add(owner, -1)

    def check(self, owner: str, count: int) -> None:
        """Raises if `count` more would take what is kept for others. The total is not checked."""
        if count <= 0 or (held := self._held[owner]) + count <= max(self._kept, 1):
            return
        owed = sum(max(self._kept - n, 0) for other, n in self._held.items() if other != owner)
        if owed and self.used + count + owed > self.total:
            raise ServerFullError(
                f"this token has {held:,} of the server's {self.total:,} {self.what}, and "
                f"{count:,} more would take what is kept for other tokens; end some sessions"
            )


def most_for_one(total: int, owners: int) -> int:
    return max(total * (owners + 1) // (2 * owners), 1)
