"""Two `gatrack serve` processes with a store behind them and the proxy in front."""

import contextlib
import subprocess
import urllib.request

import grpc
import psutil
import redis

from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.tracker_pb2_grpc import TrackerStub
from harness import GATRACK, eventually, scrape
from tools import Proxy, Valkey, free_port

SLOTS, SESSIONS, MAX_MESSAGE_MB = 64, 48, 4
GAUGES = "sessions", "streams", "targets", "queue_depth", "unsaved_seconds"
GAUGES += "frame_memory_bytes", "decoder_memory_bytes"


def own_memory_mb(pid=None):
    """Without the libraries' pages, which the system takes back as it likes."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / 1e6


class Replica:
    """It keeps its ports and its log over restarts."""

    def __init__(self, name, log, flags):
        self.name, self.log, self._flags = name, log, flags
        self.ports = free_port(), free_port()
        self.address = f"127.0.0.1:{self.ports[0]}"

    def start(self):
        ports = f"--port={self.ports[0]}", f"--metrics-port={self.ports[1]}"
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*GATRACK, "serve", *ports, *self._flags], stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def signal_all(self, number):
        """As when its machine freezes, or wakes."""
        for process in (parent := psutil.Process(self.process.pid)), *parent.children():
            process.send_signal(number)

    def is_ready(self):
        assert self.process.poll() is None, f"{self.name} has ended:\n{self.log.read_text()}"
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.ports[1]}/ready", timeout=10):
                return True
        except OSError:
            return False

    def metrics(self):
        return scrape(f"http://127.0.0.1:{self.ports[1]}/metrics")

    def metric(self, name, *labels):
        return self.metrics()[f"gatrack_{name}", *labels]

    def held(self):
        """The gauges that are not at rest."""
        metrics = self.metrics()
        values = {name: metrics[f"gatrack_{name}",] for name in (*GAUGES, "load")}
        values["slots"] = SLOTS - metrics["gatrack_free_slots",]
        # The load is a decaying mean, which takes seconds to round to zero.
        return {name: value for name, value in values.items() if value > 0.5 * (name == "load")}

    def memory_mb(self):
        return own_memory_mb(self.process.pid)


class Cluster:
    @classmethod
    @contextlib.contextmanager
    def start(cls, folder, *flags, **store_options):
        with contextlib.ExitStack() as stack:
            yield cls(stack, folder, flags, store_options)

    def __init__(self, stack, folder, flags, store_options):
        def run(program, name):
            program.output = stack.enter_context((folder / f"{name}.log").open("a"))
            return stack.enter_context(program)

        self.valkey = run(Valkey(**store_options), "valkey")
        self.store = stack.enter_context(redis.Redis.from_url(self.valkey.url))
        flags += "--device=cpu", "--threads=1", f"--max-message-mb={MAX_MESSAGE_MB}"
        flags += f"--max-targets={SLOTS}", f"--max-sessions={SESSIONS}"
        self.replicas = [
            Replica(name, folder / f"{name}.log", [f"--store={self.valkey.url}", *flags])
            for name in ("replica-1", "replica-2")
        ]
        for replica in self.replicas:
            replica.start()
            stack.callback(replica.kill)
            replica.channel = stack.enter_context(grpc.insecure_channel(replica.address))
        self.proxy = run(Proxy([replica.ports for replica in self.replicas]), "haproxy")
        self.address = self.proxy.address
        self.channel = stack.enter_context(grpc.insecure_channel(self.address))
        self.stub = TrackerStub(self.channel)
        self.wait_until_whole()

    def wait_until_whole(self):
        def in_use():
            metrics = scrape(f"http://{self.proxy.metrics_address}/metrics?scope=backend")
            return metrics["haproxy_backend_active_servers", "replicas"]

        eventually(lambda: all(r.is_ready() for r in self.replicas), 90, pause_s=0.1)
        eventually(lambda: in_use() == 2 and self.weights() == [100, 100], pause_s=0.1)

    def weights(self):
        metrics = scrape(f"http://{self.proxy.metrics_address}/metrics?scope=server")
        return [metrics["haproxy_server_weight", "replicas", r.name] for r in self.replicas]

    def total(self, name, *labels):
        return sum(replica.metric(name, *labels) for replica in self.replicas)

    def stored_frame(self, session_id):
        """The id of the last frame in its snapshot."""
        info = self.store.hget(f"gatrack:session:{session_id}", "info")
        return pb.SessionInfo.FromString(info).last_answer.frame_id if info else -1

    def stored_sessions(self):
        keys = self.store.scan_iter("gatrack:session:*", count=1000)
        return sum(self.store.hexists(key, "snapshot") for key in keys)

    def check_at_rest(self):
        """Every slot is free, every gauge is at zero, and nothing has been logged as a fault."""
        with contextlib.suppress(AssertionError):
            eventually(lambda: not any(r.held() for r in self.replicas), pause_s=0.1)
        assert [replica.held() for replica in self.replicas] == [{}, {}]
        for replica in self.replicas:
            log = replica.log.read_text()
            replica.log.write_text("")
            assert "Traceback" not in log, log
