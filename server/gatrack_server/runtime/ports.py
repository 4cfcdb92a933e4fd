"""Claiming the server's ports, and naming what is in the way."""

import socket
from collections import Counter
from itertools import islice, takewhile
from pathlib import Path

from gatrack.errors import ConfigurationError

_LISTENING = "0A"


class Reservation:
    """Holds the gRPC port, which gRPC itself binds only once the model is warm.

    gRPC gives no reason for a failed bind, takes one bound address of several for success, and
    when workers share a port, would share it with a server that was there before.
    """

    def __init__(self, host: str, port: int) -> None:
        try:
            family, *_, endpoint = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.create_server(endpoint, family=family)
        except (OSError, UnicodeError) as error:
            raise cannot_listen(host, port, "--port", error) from error
        self.port: int = self._socket.getsockname()[1]

    def open_to_workers(self) -> None:
        """On Linux, a socket that is only bound keeps the system from handing the port out."""
        family, endpoint = self._socket.family, self._socket.getsockname()
        self._socket.close()
        self._socket = socket.socket(family)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(endpoint)

    def close(self) -> None:
        self._socket.close()


def listeners(port: int) -> int:
    """The most sockets that share this port at any one address. Linux only."""
    addresses: Counter[str] = Counter()
    for table in Path("/proc/net").glob("tcp*"):
        with table.open() as lines:
            rows = (line.split() for line in islice(lines, 1, None))
            # Listeners come first, and thousands of connections may follow.
            listening = takewhile(lambda row: row[3] == _LISTENING, rows)
            ours = (row[1] for row in listening if row[1].endswith(f":{port:04X}"))
            # An IPv6 socket may hold an IPv4 address, which is then its last eight digits.
            addresses.update(address.partition(":")[0][-8:] for address in ours)
    return max(addresses.values(), default=0)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def cannot_listen(host: str, port: int, flag: str, error: Exception) -> ConfigurationError:
    reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    return ConfigurationError(
        f"cannot listen on {join_address(host, port)}: {reason}; choose another {flag} or --host"
    )
