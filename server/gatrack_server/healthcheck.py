"""`python -m gatrack_server.healthcheck` exits with 0 if the server on this machine is serving."""

import sys
from http.client import HTTPConnection

from gatrack_server.runtime.settings import load_settings

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def main() -> None:
    settings = load_settings()
    host = _LOOPBACK_FOR.get(settings.host, settings.host)
    connection = HTTPConnection(host, settings.metrics_port, timeout=6)
    try:
        connection.request("GET", "/ready")
        status = connection.getresponse().status
    except OSError as error:
        sys.exit(f"port {settings.metrics_port}: {error}")
    if status != 200:
        sys.exit("not serving")


if __name__ == "__main__":
    main()
