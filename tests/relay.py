"""A TCP relay on loopback that a test can cut, mute and point at another server."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, target):
        self.target = target
        self.muted = False
        """While set, what the server sends is lost."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._open = []
        self._cutting = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.append(self._listener)
        self.cut()

    def cut(self, new_target=None):
        with self._cutting:
            self.target = new_target or self.target
            ends, self._open = self._open, []
            for end in ends:
                with end, contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            self.muted = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._cutting:  # A handshake that is muted would stall gRPC for 20 s.
                    host, port = self.target.split(":")
                try:
                    far = socket.create_connection((host, int(port)))
                except OSError:
                    near.close()
                    continue
                self._open += near, far
                for ends in (near, far, False), (far, near, True):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, mutable):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not (mutable and self.muted):
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
