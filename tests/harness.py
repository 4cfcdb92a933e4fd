"""Real servers on loopback, and a stream that speaks the contract without the SDK."""

import asyncio
import contextlib
import multiprocessing
import queue
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import Future
from dataclasses import dataclass

import grpc
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

import gatrack
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.tracker_pb2_grpc import TrackerStub
from gatrack_model.backends.backend import Backend
from gatrack_model.tracking.values import Step
from gatrack_server.runtime.server import run_server
from gatrack_server.runtime.settings import Settings

GATRACK = [sys.executable, "-m", "gatrack_cli"]


def gatrack_command(*arguments, **options):
    command = [*GATRACK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def eventually(condition, timeout_s=30, pause_s=0.01):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause_s)


def scrape(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def set_edit(name, box):
    return pb.Edit(target_id=name, set=pb.SetTarget(box=pb.Box(**gatrack.Box(*box)._asdict())))


def remove_edit(name):
    return pb.Edit(target_id=name, remove=pb.RemoveTarget())


def boxes_of(answer):
    assert answer.HasField("result"), answer
    return {
        t.target_id: gatrack.Box(t.box.x, t.box.y, t.box.width, t.box.height)
        for t in answer.result.targets
    }


class RawStream:
    def __init__(self, stub, session_id, mode=pb.STREAM_MODE_UNSPECIFIED, timeout_s=120, **claim):
        self.requests = queue.SimpleQueue()
        self.requests.put(pb.TrackRequest(open={"session_id": session_id, "mode": mode, **claim}))
        self.call = stub.Track(iter(self.requests.get, None), timeout=timeout_s)
        self.call.add_callback(self.half_close)
        self.opened = next(self.call).opened

    def send(self, **frame):
        self.requests.put(pb.TrackRequest(frame=pb.Frame(**frame)))

    def answer(self):
        return next(self.call).answer

    def ask(self, **frame):
        self.send(**frame)
        return self.answer()

    def half_close(self):
        self.requests.put(None)

    def finish(self):
        self.half_close()
        return [response.answer for response in self.call]


def one_for_each(pids, connect):
    """Connections that reach these workers, in order. `connect` makes one, and a call on it."""

    def peers(pid):
        return {each.raddr for each in psutil.Process(pid).net_connections()}

    found = {}
    while len(found) < len(pids):
        before, connection = {pid: peers(pid) for pid in pids}, connect()
        reached = next((pid for pid in pids if peers(pid) - before[pid]), None)
        if reached is None or found.setdefault(reached, connection) is not connection:
            connection.close()
    return [found[pid] for pid in pids]


def own_channel(address):
    channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
    HealthStub(channel).Check(HealthCheckRequest())
    return channel


class Clock:
    """Workers see it move too."""

    def __init__(self):
        self._shared = multiprocessing.RawValue("d")

    @property
    def now(self):
        return self._shared.value

    @now.setter
    def now(self, value):
        self._shared.value = value

    def __call__(self):
        return self.now


@contextlib.contextmanager
def background_server(settings, clock=time.monotonic):
    """On a thread of this process, where a test can reach into it."""
    started, stop = Future(), Future()

    async def serve():
        try:
            async with run_server(
                settings.model_copy(update={"metrics_port": 0}), clock=clock
            ) as s:
                started.set_result(s)
                await s.serve_until(asyncio.wrap_future(stop))
        except Exception as error:
            # A later failure has been logged, and reaches callers as UNAVAILABLE.
            if not started.done():
                started.set_exception(error)

    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    try:
        yield started.result()
    finally:
        stop.set_result(None)
        thread.join()


class Gate:
    """Holds the real backend before one of its steps."""

    def __init__(self, monkeypatch):
        self.reached, self.opened = threading.Event(), threading.Event()
        self._steps_left = None
        run = Backend.run

        def gated(backend, batch):
            if isinstance(batch, Step) and self._steps_left == 0:
                self.reached.set()
                self.opened.wait(60)
            elif isinstance(batch, Step) and self._steps_left:
                self._steps_left -= 1
            return run(backend, batch)

        monkeypatch.setattr(Backend, "run", gated)

    def close_after(self, steps):
        self._steps_left = steps


@dataclass
class Served:
    server: object
    stub: TrackerStub
    channel: grpc.Channel
    client: gatrack.Client
    clock: Clock

    @classmethod
    @contextlib.contextmanager
    def start(cls, **settings):
        clock = Clock()
        settings = Settings(**{"port": 0, "device": "cpu", "threads": 1, **settings})
        with (
            background_server(settings, clock) as server,
            grpc.insecure_channel(server.address) as channel,
            gatrack.Client(server.address, jpeg_quality=None, resume_s=0) as client,
        ):
            yield cls(server, TrackerStub(channel), channel, client, clock)

    def pids(self):
        return [child.process.pid for _, child in sorted(self.server.front.children.items())]

    def channels(self):
        """One to each worker."""
        return one_for_each(self.pids(), lambda: own_channel(self.server.address))

    def metric(self, name, **labels):
        return self.server.registry.get_sample_value(f"gatrack_{name}", labels)

    def start_session(self, jpeg, **boxes):
        frame = pb.Frame(encoded=jpeg, edits=[set_edit(*item) for item in boxes.items()])
        return self.stub.StartSession(pb.StartSessionRequest(frame=frame)).session_id

    def open(self, session_id, mode=pb.STREAM_MODE_UNSPECIFIED):
        return RawStream(self.stub, session_id, mode)

    def session(self, session_id):
        return self.stub.GetSession(pb.GetSessionRequest(session_id=session_id)).session


@dataclass
class ServerProcess:
    process: subprocess.Popen
    address: str
    metrics_url: str

    @classmethod
    @contextlib.contextmanager
    def start(cls, *flags):
        command = [*GATRACK, "serve", "--port=0", "--metrics-port=0", "--threads=1", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                lines = (re.search(r" at (\S+), with metrics at (\S+)", x) for x in process.stderr)
                yield cls(process, *next(filter(None, lines)).groups())
            finally:
                process.kill()

    def metrics(self):
        return scrape(self.metrics_url)
