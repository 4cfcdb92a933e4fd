"""Calls between two processes of one server, over a pair of sockets."""

import asyncio
import logging
import pickle
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeVar

from gatrack.errors import GatrackError, InternalError, ServerUnavailableError

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Link:
    """One end. The other end names a method, which is called on the object that is served here.

    Plain methods run in order on the link's own thread, and may return a future. Coroutines run on
    the event loop. At least one end must send nothing from that thread, or both could fill up.
    """

    def __init__(self, end: socket.socket) -> None:
        self.closed: Future[None] = Future()
        self.closed.set_running_or_notify_cancel()
        self._socket = end
        self._sending = threading.Lock()
        self._numbers = count(1)
        self._asked: dict[int, Future[Any]] = {}

    def serve(self, served: object) -> None:
        """Begin to read. Until then no reply arrives either."""
        arguments = served, asyncio.get_running_loop()
        threading.Thread(target=self._read, args=arguments, daemon=True).start()

    def ask(self, method: Callable[..., Any], *arguments: object) -> Future[Any]:
        reply: Future[Any] = Future()
        reply.set_running_or_notify_cancel()
        self._asked[number := next(self._numbers)] = reply
        self._send(number, method, arguments)
        if self.closed.done():
            self._fail_all()
        return reply

    async def call(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        reply: T = await asyncio.wrap_future(self.ask(method, *arguments))
        return reply

    def tell(self, method: Callable[..., Any], *arguments: object) -> None:
        self._send(0, method, arguments)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, *message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            with self._sending:
                self._socket.sendall(data)
        except OSError:
            self.close()

    def _read(self, served: object, loop: asyncio.AbstractEventLoop) -> None:
        try:
            ended = suppress(EOFError, OSError, pickle.UnpicklingError)
            with ended, self._socket.makefile("rb") as messages:
                while True:
                    self._receive(served, loop, *pickle.load(messages))
        finally:
            with self._sending:
                self._socket.close()
            self.closed.set_result(None)
            self._fail_all()

    def _receive(
        self, served: object, loop: asyncio.AbstractEventLoop, number: int, method: Any, body: Any
    ) -> None:
        if method is None:
            reply = self._asked.pop(number)
            (reply.set_exception if isinstance(body, Exception) else reply.set_result)(body)
            return
        try:
            outcome = method(served, *body)
        except Exception as error:
            outcome = error
        if isinstance(outcome, Coroutine):
            outcome = asyncio.run_coroutine_threadsafe(outcome, loop)
        if isinstance(outcome, Future):
            outcome.add_done_callback(partial(self._reply_with, number))
        else:
            self._reply(number, outcome)

    def _reply_with(self, number: int, done: Future[Any]) -> None:
        self._reply(number, _gone() if done.cancelled() else done.exception() or done.result())

    def _reply(self, number: int, outcome: object) -> None:
        if isinstance(outcome, Exception) and not isinstance(outcome, GatrackError):
            logger.error("a call failed", exc_info=outcome, extra={"event": "call_failed"})
            outcome = InternalError("the server failed; its log has the details")
        if number:
            self._send(number, None, outcome)

    def _fail_all(self) -> None:
        with suppress(KeyError):
            while True:
                self._asked.popitem()[1].set_exception(_gone())


def _gone() -> ServerUnavailableError:
    return ServerUnavailableError("a process of the server has ended; try again")
