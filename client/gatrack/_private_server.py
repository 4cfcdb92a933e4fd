"""A server of the program's own, in a child process."""

import json
import os
import subprocess
import sys
import threading
from typing import Any, Self

from gatrack.errors import ConfigurationError


class PrivateServer:
    """It takes the settings of `gatrack serve`, listens on loopback, and ends with this program."""

    def __init__(self, **settings: Any) -> None:
        # -P keeps the caller's own files from standing in for modules, and a session of its own
        # keeps Ctrl-C from it.
        command = [sys.executable, "-P", "-m", "gatrack_server.runtime.private", _text(settings)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
        )
        lines = self.process.stdout or ()
        report = json.loads(next((line for line in lines if line.startswith("{")), "{}"))
        if "address" not in report:
            self.close()
            raise ConfigurationError(report.get("error", "the local server failed to start"))
        self.address: str = report["address"]
        self.metrics_url: str = report["metrics_url"]

    def close(self) -> None:
        self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_servers: dict[str, PrivateServer] = {}
_starting = threading.Lock()


def local_server(**settings: Any) -> str:
    """The address of a private server with these settings of `gatrack serve`.

    Calls with the same settings share one, which ends with this program.
    """
    settings |= {"workers": 1, "max_message_mb": settings.get("max_message_mb") or 2000}
    with _starting:
        if (key := _text(settings)) not in _servers or _servers[key].process.poll() is not None:
            _servers[key] = PrivateServer(**settings)
        return _servers[key].address


def _text(settings: dict[str, Any]) -> str:
    given = {name: value for name, value in settings.items() if value is not None}
    return json.dumps(given, sort_keys=True, default=os.fspath)
