"""The HTTP port: Prometheus metrics, and /ready and /weight for proxies and probes."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler

_LOOP_TIMEOUT_S = 5


class Monitor(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family, *_, endpoint = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[
            0
        ]
        super().__init__(endpoint, _Handler)  # type: ignore[arg-type]
        self.registry = registry
        self.serving: Callable[[], bool] = lambda: False
        self.has_room: Callable[[], bool] = lambda: True
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def is_ready(self) -> bool:
        """A server whose event loop is stuck is not, although this thread still runs."""
        return self.serving() and self._ask_loop(self.serving)

    def weight(self) -> str:
        """For HAProxy's agent check. Never 0%: a full replica still ends and resumes sessions."""
        return "1%\n" if self.serving() and not self._ask_loop(self.has_room) else "100%\n"

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def _ask_loop(self, question: Callable[[], bool]) -> bool:
        answer: Future[bool] = Future()
        self._loop.call_soon_threadsafe(lambda: answer.set_result(question()))
        with suppress(TimeoutError):
            return answer.result(_LOOP_TIMEOUT_S)
        return False


class _Handler(MetricsHandler):
    server: Monitor
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):  # A proxy's check resets its connection.
            super().handle()

    def do_GET(self) -> None:  # noqa: N802
        if self.path == "/ready":
            self._reply(HTTPStatus.OK if self.server.is_ready() else HTTPStatus.SERVICE_UNAVAILABLE)
        elif self.path == "/weight":
            self._reply(HTTPStatus.OK, self.server.weight())
        else:
            self.registry = self.server.registry
            super().do_GET()

    def _reply(self, status: HTTPStatus, text: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())
