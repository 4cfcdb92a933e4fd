"""What both clients know about their server: its address, timeouts and channel options."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc

from gatrack.errors import (
    DeadlineExceededError,
    InvalidInputError,
    ServerUnavailableError,
    SessionClosedError,
)
from gatrack.v1.status import error_from_call

DEFAULT_ADDRESS = "localhost:50051"
DEFAULT_TIMEOUT_S = 60.0
DEFAULT_CONNECT_TIMEOUT_S = 5.0
DEFAULT_JPEG_QUALITY = 95


@dataclass
class Connection:
    address: str
    timeout_s: float
    connect_timeout_s: float
    jpeg_quality: int | None
    closed: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!https?:|grpcs?:)\S+:\d+", self.address):
            raise InvalidInputError(f"the address must be HOST:PORT, not {self.address!r}")
        for timeout_s in (self.timeout_s, self.connect_timeout_s):
            if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
                raise InvalidInputError(f"a timeout must be finite and above 0, not {timeout_s}")
        if self.jpeg_quality is not None and self.jpeg_quality not in range(1, 101):
            raise InvalidInputError(f"jpeg_quality must be 1 to 100, not {self.jpeg_quality}")

    @property
    def options(self) -> list[tuple[str, int]]:
        is_loopback = re.match(r"localhost:|127\.|\[::1\]", self.address)
        return [
            # gRPC would send even loopback traffic to $http_proxy.
            ("grpc.enable_http_proxy", int(not is_loopback)),
            # Notice a restarted server within a second, not after gRPC's two minutes.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # The masks of many targets can outgrow gRPC's 4 MB.
            ("grpc.max_receive_message_length", 1_000_000_000),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.keepalive_timeout_ms", 60_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]

    @contextmanager
    def call(self) -> Iterator[None]:
        """Wraps a call, so that only gatrack's errors come out of it."""
        if self.closed:
            raise SessionClosedError("the client is closed")
        try:
            yield
        except grpc.RpcError as error:
            raise error_from_call(error, self.address) from error

    @contextmanager
    def first_contact(self) -> Iterator[None]:
        """Wraps a call that costs the server nothing, so that silence means it is unreachable."""
        try:
            with self.call():
                yield
        except DeadlineExceededError as error:
            raise ServerUnavailableError(
                f"cannot reach the server at {self.address}: "
                f"no answer within {self.connect_timeout_s:g} s"
            ) from error

    def timed_out(self) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"the server at {self.address} did not answer within {self.timeout_s:g} s"
        )
