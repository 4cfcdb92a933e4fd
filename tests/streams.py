"""Network cameras on loopback: a real RTSP server with a publisher, and HTTP."""

import base64
import contextlib
import itertools
import json
import socket
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av

from tools import _Program, free_port, tool
from videos import write_video

PASSWORD = "s3cr@t-w0rd"
RATE = 25


def there_and_back(length):
    return itertools.cycle([*range(length), *range(length - 2, 0, -1)])


class RtspCamera(_Program):
    """MediaMTX, fed with the frames there and back. `stop` is a SIGKILL."""

    def __init__(self, frames, folder, **encoding):
        self.port = free_port()
        self.url = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{self.port}/cam"
        self._frames, self._numbers = frames, there_and_back(len(frames))
        self._encoding = encoding
        self._settings = folder / "mediamtx.yml"
        users = [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}]},
        ]
        settings = {"rtspAddress": f"127.0.0.1:{self.port}", "rtspTransports": ["tcp"]}
        settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)
        settings |= {"logLevel": "error", "authInternalUsers": users, "paths": {"cam": {}}}
        self._settings.write_text(json.dumps(settings))

    def start(self):
        self._launch([tool("mediamtx"), self._settings])
        publishing = threading.Event()
        self._publisher = threading.Thread(target=self._publish, args=[publishing], daemon=True)
        self._publisher.start()
        assert publishing.wait(20)

    def stop(self):
        super().stop()
        self._publisher.join()

    def _publish(self, publishing):
        url, tcp = f"rtsp://127.0.0.1:{self.port}/cam", {"rtsp_transport": "tcp"}
        quick = {"preset": "ultrafast", "tune": "zerolatency", "g": "5", "threads": "1"}
        with contextlib.suppress(av.FFmpegError), av.open(url, "w", "rtsp", tcp) as container:
            stream = container.add_stream("libx264", RATE, options=quick | self._encoding)
            stream.height, stream.width = self._frames[0].shape[:2]
            began = time.monotonic()
            for tick, number in enumerate(self._numbers):
                frame = av.VideoFrame.from_ndarray(self._frames[number], format="bgr24")
                frame.pts, frame.time_base = tick, Fraction(1, RATE)
                for packet in stream.encode(frame):
                    container.mux(packet)
                    publishing.set()
                time.sleep(max(0, began + tick / RATE - time.monotonic()))


@contextlib.contextmanager
def http_server(answer, tls=None):
    """Gives the address, password included. `answer` takes the handler of each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            key = base64.b64encode(f"viewer:{PASSWORD}".encode()).decode()
            if self.headers["Authorization"] == f"Basic {key}":
                with contextlib.suppress(ConnectionError):
                    answer(self)
            else:
                self.begin(401, {"WWW-Authenticate": 'Basic realm="camera"'})

        def begin(self, status, headers):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            place = "https://%s@localhost" if tls else "http://%s@127.0.0.1"
            yield f"{place % ('viewer:' + PASSWORD.replace('@', '%40'))}:{server.server_port}"
        finally:
            server.shutdown()


def ts_parts(path, frames):
    """MPEG-TS, a picture at a time. Its clock says 10 a second, and every fifth is a keyframe."""
    options = {"g": "5", "bf": "0", "sc_threshold": "0"}
    write_video(path, frames, options=options, times_ms=range(0, 100 * len(frames), 100))
    with av.open(path) as container:
        places = [packet.pos for packet in container.demux() if packet.size]
    whole = path.read_bytes()
    return [whole[start:stop] for start, stop in itertools.pairwise([0, *places[1:], None])]


def play(parts, write, pause_s=0.02):
    with contextlib.suppress(OSError):
        for part in parts:
            write(part)
            time.sleep(pause_s)


@contextlib.contextmanager
def broadcast(scheme, parts, pause_s=0.02):
    def answer(request):
        request.begin(200, {})
        play(parts, request.wfile.write, pause_s)

    def over_tcp():
        with sender.accept()[0] as peer:
            play(parts, peer.sendall, pause_s)

    def over_udp():
        play(parts, lambda part: sender.sendto(part, ("127.0.0.1", port)), pause_s)

    if scheme == "http":
        with http_server(answer) as url:
            yield f"{url}/live"
        return
    port, is_udp = free_port(), scheme == "udp"
    sender = (
        socket.socket(type=socket.SOCK_DGRAM)
        if is_udp
        else socket.create_server(("127.0.0.1", port))
    )
    with sender:
        threading.Thread(target=over_udp if is_udp else over_tcp, daemon=True).start()
        yield f"{scheme}://127.0.0.1:{port}" + "?localaddr=127.0.0.1" * is_udp
