"""A server of the program's own."""

import json
import os
import subprocess
import sys
import threading
from typing import Any

from gatrack.errors import ConfigurationError

_servers: dict[str, tuple[subprocess.Popen[str], str]] = {}
_starting = threading.Lock()


def local_server(**settings: Any) -> str:
    """The address of a private server with these settings of `gatrack serve`.

    Calls with the same settings share one, which ends with this program.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    flags = json.dumps({"max_message_mb": 2000} | given, sort_keys=True, default=os.fspath)
    with _starting:
        if flags not in _servers or _servers[flags][0].poll() is not None:
            _servers[flags] = _start(flags)
        return _servers[flags][1]


def _start(flags: str) -> tuple[subprocess.Popen[str], str]:
    # In this process a server would change the thread settings of the caller's PyTorch and OpenCV.
    # -P keeps the caller's own files from standing in for modules, and a session of its own keeps
    # Ctrl-C from it.
    command = [sys.executable, "-P", "-m", "gatrack_server.runtime.private", flags]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
    assert process.stdout
    report = json.loads(next((line for line in process.stdout if line.startswith("{")), "{}"))
    if "address" not in report:
        process.communicate()
        raise ConfigurationError(report.get("error", "the local server failed to start"))
    return process, report["address"]
