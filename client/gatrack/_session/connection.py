"""What both clients know about their server: its address, credentials and patience."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import grpc

from gatrack._results import ServerInfo
from gatrack._session.conversation import Conversation, pause_s
from gatrack._session.encoding import Encoder
from gatrack._session.shrinking import check_max_side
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
DEFAULT_RESUME_S = 45.0
DEFAULT_REPLAY_MB = 256.0
# By whether the caller uses TLS: how gRPC reports a server that differs, and what that means.
_TLS_MISMATCHES = {
    True: ("WRONG_VERSION_NUMBER", "it does not use TLS"),
    False: ("Socket closed", "if it uses TLS, so must the caller"),
}


@dataclass(frozen=True)
class Tls:
    """PEM files: the authority to trust in place of the usual ones, and a client's certificate."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None


@dataclass
class Connection:
    address: str
    timeout_s: float
    connect_timeout_s: float
    jpeg_quality: int | None
    token: str | None = field(repr=False)
    tls: Tls | bool | None
    resume_s: float
    replay_mb: float
    max_side: int | None
    closed: bool = False
    _reached: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!https?:|grpcs?:)\S+:\d+", self.address):
            raise InvalidInputError(f"the address must be HOST:PORT, not {self.address!r}")
        for timeout_s in (self.timeout_s, self.connect_timeout_s):
            if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
                raise InvalidInputError(f"a timeout must be finite and above 0, not {timeout_s}")
        if self.jpeg_quality is not None and self.jpeg_quality not in range(1, 101):
            raise InvalidInputError(f"jpeg_quality must be 1 to 100, not {self.jpeg_quality}")
        check_max_side(self.max_side)
        for name, value in ("resume_s", self.resume_s), ("replay_mb", self.replay_mb):
            if not isinstance(value, int | float) or not value >= 0:
                raise InvalidInputError(f"{name} must be 0 or more, not {value}")
        if self.token is not None:
            self.token = str(self.token).strip()
            if not re.fullmatch(r"[!-~]+", self.token):
                raise InvalidInputError("a token must be ASCII letters, digits and signs")
            if self.tls is None and not self._is_loopback:
                raise InvalidInputError(
                    f"the token would travel to {self.address} in the clear; "
                    "give tls=True, or tls=False on a network that you trust"
                )

    @cached_property
    def credentials(self) -> grpc.ChannelCredentials | None:
        if not self.tls:
            return None
        tls = self.tls if isinstance(self.tls, Tls) else Tls()
        if bool(tls.cert) != bool(tls.key):
            raise InvalidInputError("a client's certificate needs both cert and key")
        return grpc.ssl_channel_credentials(*map(_read_pem, (tls.ca, tls.key, tls.cert)))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    @property
    def _is_loopback(self) -> bool:
        return bool(re.match(r"(localhost|127(\.\d+){3}|\[::1\]):", self.address))

    @property
    def options(self) -> list[tuple[str, int]]:
        return [
            # gRPC would send even loopback traffic to $http_proxy.
            ("grpc.enable_http_proxy", int(not self._is_loopback)),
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

    def encoder(self, info: ServerInfo) -> Encoder:
        return Encoder(info, self.jpeg_quality, self.max_side)

    def conversation(self, session_id: str, live: bool, encoder: Encoder) -> Conversation:
        if not isinstance(session_id, str):
            raise InvalidInputError(f"a session's id is a string, not {type(session_id).__name__}")
        return Conversation(session_id, live, self.resume_s, self.replay_mb * 1e6, encoder.restore)

    @contextmanager
    def call(self, light: bool) -> Iterator[float]:
        """Wraps a call, so that only gatrack's errors come out of it, and gives its timeout.

        A `light` one costs the server nothing, so silence means that it is unreachable.
        """
        if self.closed:
            raise SessionClosedError("the client is closed")
        try:
            yield self.connect_timeout_s if light else self.timeout_s
        except grpc.RpcError as error:
            if light and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise ServerUnavailableError(
                    f"cannot reach the server at {self.address}: "
                    f"no answer within {self.connect_timeout_s:g} s"
                ) from error
            problem = error_from_call(error, self.address)
            sign, hint = _TLS_MISMATCHES[bool(self.tls)]
            if not self._reached and sign in str(problem):
                problem = type(problem)(f"{problem}; {hint}")
            raise problem from error
        self._reached = True

    def pause_or_raise(self, error: ServerUnavailableError, began: float) -> float:
        """A server that answered before may be restarting; one that never did is not waited for."""
        waited_s = time.monotonic() - began
        if not self._reached or waited_s >= self.connect_timeout_s:
            self._reached = False
            raise error
        return pause_s(waited_s)

    def timed_out(self) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"the server at {self.address} did not answer within {self.timeout_s:g} s"
        )


def _read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    if "-----BEGIN" in str(path):
        raise InvalidInputError("Tls takes the paths of PEM files, not their contents")
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    if b"-----BEGIN" not in data:
        raise InvalidInputError(f"{path} is not a PEM file")
    return data
