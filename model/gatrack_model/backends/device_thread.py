"""One thread that does work in the order asked for."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Tasks = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class DeviceThread:
    """An executor would refuse work once the main thread has returned, while others still track."""

    def __init__(self) -> None:
        self._tasks = _Tasks()
        self._thread = threading.Thread(
            target=_work, args=[self._tasks], name="gatrack-device", daemon=True
        )
        self._thread.start()
        self.close = weakref.finalize(self, _stop, self._tasks, self._thread)
        """It finishes the work that it has. Being dropped, or Python's exit, closes it too."""

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if not (self.close.alive and self._thread.is_alive()):
            raise RuntimeError("the model is closed, or was loaded before this process forked")
        self._tasks.put((work, result := Future[T]()))
        return result


def _work(tasks: _Tasks) -> None:
    while task := tasks.get():
        try:
            task[1].set_result(task[0]())
        except Exception as error:
            task[1].set_exception(error)
        del task  # It would keep its backend in memory through the wait.
    while not tasks.empty():
        if task := tasks.get():
            task[1].set_exception(RuntimeError("the model is closed"))


def _stop(tasks: _Tasks, thread: threading.Thread) -> None:
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join()
