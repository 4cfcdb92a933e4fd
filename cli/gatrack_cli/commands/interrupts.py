"""Ctrl-C, SIGTERM and SIGHUP, taken only where they cannot leave an output half written."""

import signal
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


class Interrupts:
    """Each raises KeyboardInterrupt. A second Ctrl-C is never held back."""

    def __init__(self) -> None:
        self._held = self._received = False
        usual = signal.SIG_DFL, signal.default_int_handler
        for number in signal.Signals:
            # One that the parent ignores, as under nohup, stays ignored.
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) in usual:
                signal.signal(number, self._receive)

    def hold(self) -> None:
        self._held = True

    def while_waiting(self, items: Iterator[T]) -> Iterator[T]:
        """Lets them through during the wait for each item, and holds them at all other times."""
        while True:
            self._held = False
            try:
                if self._received:
                    raise KeyboardInterrupt
                item = next(items, None)
            finally:
                self._held = True
            if item is None:
                return
            yield item

    def _receive(self, number: int, _frame: object) -> None:
        insisting = self._received and number == signal.SIGINT
        self._received = True
        if insisting or not self._held:
            self._held = True
            raise KeyboardInterrupt
