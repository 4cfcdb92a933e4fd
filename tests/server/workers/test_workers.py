"""Several workers around one device process. test_session_rules.py holds them to its rules too."""

import contextlib
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import gatrack
from faults.cameras import Camera, Cameras, Script
from gatrack.v1.tracker_pb2_grpc import TrackerStub
from gatrack_model.backends.backend import DeviceLostError, SlotPool
from gatrack_model.backends.onnx_runtime import OnnxBackend
from gatrack_model.tracking.values import Found
from gatrack_server.engine.capacity import Loads, Peers
from gatrack_server.runtime.server import usual_workers
from gatrack_server.workers import memory, supervisor
from gatrack_server.workers.device import Device, Seat
from harness import RawStream, Served, ServerProcess, eventually, gatrack_command, one_for_each
from tools import Valkey
from tracking import ACCURATE, FAST

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
SLOTS = 16


@pytest.fixture(scope="module")
def shared():
    with Served.start(workers=2, max_sessions=6, max_targets=SLOTS) as served:
        yield served


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def clients_of(served, stack):
    """One to each worker."""

    def connect():
        (client := gatrack.Client(served.server.address)).info()
        return client

    return list(map(stack.enter_context, one_for_each(served.pids(), connect)))


def test_a_session_goes_from_worker_to_worker_and_tracks_as_if_it_had_stayed(shared, stack, clip):
    clients, boxes = clients_of(shared, stack), [clip.ball[0], clip.fish[0]]
    with clients[0].start_session(clip.jpegs[0], boxes) as session:
        expected = [result.targets for result in session.track(clip.jpegs[1:9])]
    session, found = clients[0].start_session(clip.jpegs[0], boxes), []
    for index in range(1, 9):
        if index % 3:  # Otherwise it is taken from its stream.
            session.detach()
        session = clients[index % 2].attach(session.id)
        found.append(session.update(clip.jpegs[index]).targets)
    session.close()
    assert found == expected
    assert (shared.metric("free_slots"), shared.metric("sessions")) == (SLOTS, 0)


@pytest.mark.parametrize(("targets", "room"), [(0, 6), (5, 3)])
def test_limits_and_metrics_count_all_workers_together(shared, stack, clip, targets, room):
    def start(number):
        with contextlib.suppress(gatrack.ServerFullError):
            return clients[number % 2].start_session(clip.jpegs[0], [clip.ball[0]] * targets)

    clients = clients_of(shared, stack)
    with ThreadPoolExecutor(12) as threads:
        sessions = list(filter(None, threads.map(start, range(12))))
    sessions += filter(None, map(start, range(room)))
    assert len(sessions) == room == shared.metric("sessions") == shared.metric("streams")
    assert SLOTS - shared.metric("free_slots") == room * targets == shared.metric("targets")
    assert shared.metric("workers") == 2


def test_a_batch_holds_the_crops_of_several_workers(shared, gate, stack, clip):
    stubs = [TrackerStub(stack.enter_context(channel)) for channel in shared.channels()]
    ids = [shared.start_session(clip.jpegs[0], a=clip.ball[0]) for _ in range(3)]
    first, *others = map(RawStream, stubs * 2, ids)
    before = shared.metric("batch_size_count")
    gate.close_after(0)
    first.send(encoded=clip.jpegs[1])
    assert gate.reached.wait(30)
    for stream in others:
        stream.send(encoded=clip.jpegs[1])
    eventually(lambda: shared.server.front._device.depth == 2)
    gate.opened.set()
    assert [stream.answer() for stream in others] == [first.answer()] * 2
    assert shared.metric("batch_size_count") - before == 2
    for session_id in ids:
        shared.client.end_session(session_id)


def test_a_failed_batch_fails_only_its_frames(shared, clip, monkeypatch):
    with shared.client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        with monkeypatch.context() as patch, pytest.raises(gatrack.InternalError):
            patch.setattr(OnnxBackend, "step", lambda *_: np.ones(2**55))
            session.update(clip.jpegs[1])
        assert session.update(clip.jpegs[1]).box.iou(clip.ball[1]) > 0.7


def test_the_port_is_not_shared_in_silence(shared, caplog):
    port = int(shared.server.address.rpartition(":")[2])
    assert "already in use" in gatrack_command("serve", "--workers=2", f"--port={port}").stderr
    assert "another program" not in caplog.text
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        eventually(lambda: f"another program listens on port {port}" in caplog.text)


@pytest.mark.parametrize("stored", [False, True])
def test_a_killed_worker_is_replaced_and_costs_the_others_nothing(stack, clip, stored):
    store = {"store": stack.enter_context(Valkey()).url, "drain_delay_s": 0} if stored else {}
    served = stack.enter_context(Served.start(workers=2, max_targets=SLOTS, **store))
    (victim, spared), (doomed, safe) = served.pids(), clients_of(served, stack)
    script = Script(clip, clip.ball, clip.fish)
    own = doomed.start_session(clip.jpegs[0], [clip.ball[0]] * 8)
    filming = [Camera(client, script, live=False) for client in (safe, doomed if stored else safe)]
    with Cameras(filming) as cameras:
        counted = served.metric("frames_total", outcome="tracked")
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: served.metric("worker_restarts_total") == 1)
        assert served.metric("frames_total", outcome="tracked") >= counted
        eventually(lambda: served.metric("workers") == 2, pause_s=0.1)
        cameras.advance()
    cameras.verify()
    with own, contextlib.nullcontext() if stored else pytest.raises(gatrack.SessionNotFoundError):
        assert own.update(clip.jpegs[1]).targets["0"].box
    assert served.pids()[1] == spared
    eventually(lambda: served.metric("free_slots") == SLOTS)
    replacement = clients_of(served, stack)[0]
    with replacement.start_session(clip.jpegs[0], [clip.ball[0]] * SLOTS) as session:
        assert len(session.update(clip.jpegs[1]).targets) == SLOTS


def test_a_frozen_worker_is_replaced_and_a_lost_device_ends_them_all(serve, clip, monkeypatch):
    def lost(*_):
        raise DeviceLostError

    served = serve(workers=2)
    frozen = served.pids()[0]
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "_FROZEN_AFTER_S", 1)
        os.kill(frozen, signal.SIGSTOP)
        eventually(lambda: not psutil.pid_exists(frozen))
    eventually(lambda: served.metric("workers") == 2, pause_s=0.1)
    pids = served.pids()
    with served.client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        monkeypatch.setattr(OnnxBackend, "step", lost)
        with pytest.raises(gatrack.ServerUnavailableError):
            session.update(clip.jpegs[1])
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_device_process(clip, number, status):
    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    with ServerProcess.start("--workers=2") as server, gatrack.Client(server.address) as client:
        family = psutil.Process(server.process.pid).children()
        files = {
            m.path for p in family for m in p.memory_maps() if m.path.startswith(memory.FOLDER)
        }
        session = client.start_session(clip.jpegs[0], clip.ball[0])
        server.process.send_signal(number)
        assert server.process.wait(60) == status
        eventually(lambda: all(map(has_ended, family)))
        assert "Traceback" not in server.process.stderr.read()
        assert files and not any(map(os.path.exists, files))
        if not status:
            with pytest.raises(gatrack.ServerUnavailableError, match="stopping"):
                session.update(clip.jpegs[1])


def test_too_little_shared_memory_is_named(serve, monkeypatch):
    monkeypatch.setattr(memory.Layout, "size", 10**15)
    with pytest.raises(gatrack.ConfigurationError, match=r"MB of shared memory.*--shm-size"):
        serve(workers=2)


@pytest.mark.parametrize(
    ("device", "family", "threads", "workers"),
    [
        *[("cpu", "fast", *each) for each in [(2, 1), (7, 1), (16, 4), (192, 16)]],
        *[("cuda", "fast", *each) for each in [(2, 1), (16, 8), (192, 16)]],
        ("cpu", "accurate", 16, 1),
        ("cuda", "accurate", 192, 16),
    ],
)
def test_the_usual_workers_follow_the_cores_and_fit_a_container(device, family, threads, workers):
    model = {"fast": FAST, "accurate": ACCURATE}[family]
    sizes = (
        {"lanes": threads, "max_batch": 4} if device == "cpu" else {"lanes": 2, "max_batch": 256}
    )
    backend = SimpleNamespace(device=device, model=model, **sizes)
    assert usual_workers(backend, threads) == workers
    assert memory.Layout.of(backend, workers, [""]).size < 64 * 2**20


def test_the_load_is_that_of_the_busier_stage(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    loads = Loads(frames=4, targets=512, workers=8)
    with contextlib.ExitStack() as frames:
        for _ in range(12):
            frames.enter_context(loads.working(1))
        now[0] = 20
        assert (loads.mean(), loads.device.mean()) == (3, 0.023)
        loads.peers = Peers(device_load=5)
        assert loads.mean() == 5.023


def test_a_slot_is_not_given_away_while_a_step_of_its_last_owner_waits():
    seen = []
    backend = SimpleNamespace(lanes=1, scratch=2, pool=SlotPool(2), commit=len, batch_size=min)
    backend.run = lambda step: seen.append(step.slots) or Found(np.zeros((1, 5)), [], [])
    device = Device(backend, lambda *_: None, print)
    seat = Seat(device, np.zeros((2, 1, 1)))
    stepped, idle = seat.allocate(2)
    early = seat.step(0, np.zeros((1, 1)), [stepped], [])
    seat.leave()
    late = seat.step(1, np.zeros((1, 1)), [idle], [])
    assert backend.pool.free == 1
    with device:
        early.result(30), late.result(30)
        assert sorted(device.allocate(2)) == [0, 1]
    assert seen == [[stepped], [backend.scratch]]
