"""The real programs that a deployment puts around the server, on loopback."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_given_ports = set()


def tool(*names):
    """The first of these programs that is installed."""
    paths = (shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name) for name in names)
    path = next(filter(None, paths), None)
    return path or pytest.skip(f"{names[0]} is not installed: run scripts/install-tools")


def free_port():
    """A caller may bind it much later, so it is new, and below those that the system gives out."""
    while True:
        if (port := random.SystemRandom().randrange(12_000, 32_000)) not in _given_ports:
            _given_ports.add(port)
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port


class _Program:
    """Runs while its `with` block does. Its output goes to pytest's capture, or to `output`."""

    output = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _launch(self, command, **options):
        options |= {"stdout": self.output, "stderr": self.output}
        self.process = subprocess.Popen(list(map(str, command)), **options)
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                with socket.create_connection(("127.0.0.1", self.port), 5) as connection:
                    if self._is_ready(connection):
                        return
            except OSError:
                pass
            time.sleep(0.01)
        self.stop()
        raise RuntimeError(f"{command[0]} did not start")

    def _is_ready(self, connection):
        return True


class Valkey(_Program):
    """`stop` is a SIGKILL. Further `options` go to the server: `Valkey(maxmemory="2mb")`."""

    def __init__(self, password=None, **options):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self._options = {"requirepass": password or "", **options}
        self._folder = None

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self, keep_data=True):
        if not (self._folder and keep_data):
            if self._folder:
                self._folder.cleanup()
            self._folder = tempfile.TemporaryDirectory(prefix="valkey-")
        # The log is written before each reply, so it survives a SIGKILL without any fsync.
        options = {"bind": "127.0.0.1", "port": self.port, "dir": self._folder.name, "save": ""}
        options |= {"appendonly": "yes", "appendfsync": "no", "loglevel": "warning"}
        # A rewrite forks a child, which a SIGKILL would leave behind.
        options |= {"auto-aof-rewrite-percentage": 0, **self._options}
        flags = [x for name, value in options.items() for x in (f"--{name}", value)]
        self._launch([tool("valkey-server", "redis-server"), *flags])

    def _is_ready(self, connection):
        password = self._options["requirepass"]
        connection.sendall(f"AUTH {password}\r\n".encode() * bool(password) + b"PING\r\nQUIT\r\n")
        with connection.makefile("rb") as replies:
            return b"+PONG" in replies.read()


class Proxy(_Program):
    """deploy/haproxy.cfg in front of two (gRPC port, metrics port) pairs."""

    def __init__(self, replicas, certificate=None):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.metrics_address = f"127.0.0.1:{free_port()}"
        self.environment = {
            "PROXY_ADDRESS": self.address,
            "PROXY_METRICS_ADDRESS": self.metrics_address,
        }
        if certificate:
            self.environment["PROXY_CERTIFICATE"] = str(certificate)
        for number, (port, metrics_port) in zip((1, 2), replicas, strict=True):
            self.environment[f"REPLICA_{number}"] = f"127.0.0.1:{port}"
            self.environment[f"REPLICA_{number}_METRICS_PORT"] = str(metrics_port)

    def start(self):
        command = [tool("haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        self._launch(command, env=os.environ | self.environment)
