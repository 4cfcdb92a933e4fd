"""Sessions that end in every way, and callers that stop without ending theirs."""

import itertools
import signal
import subprocess
import sys
import threading
import time
from statistics import median

import grpc
import psutil
import pytest

from faults.cluster import SLOTS, Cluster, own_memory_mb
from gatrack import Frame, RemoveTarget, SessionNotFoundError, SetTarget
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.tracker_pb2_grpc import TrackerStub
from harness import RawStream, eventually, remove_edit, set_edit

IDLE_S = 3
SESSIONS_PER_S = 2.5
FATES = "ended", "live", "moved", "detached", "idle", "cut", "unopened"


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, workers):
    folder = tmp_path_factory.mktemp("forgetful")
    # On a busy machine the store's log of slow commands fills up, which would pass for a leak.
    store = {"appendonly": "no", "slowlog-max-len": 0}
    with Cluster.start(folder, workers, f"--idle-timeout-s={IDLE_S}", **store) as cluster:
        yield cluster


def start_raw(cluster, clip):
    frame = pb.Frame(encoded=clip.jpegs[0], edits=[set_edit("a", clip.ball[0])])
    return cluster.stub.StartSession(pb.StartSessionRequest(frame=frame)).session_id


def live_one_life(fate, cluster, client, clip):
    """Gives the session if its stream is still attached."""
    if fate in ("cut", "unopened"):
        session_id = start_raw(cluster, clip)
        if fate == "cut":
            stream = RawStream(cluster.stub, session_id)
            assert stream.ask(encoded=clip.jpegs[1]).HasField("result")
            stream.send(encoded=clip.jpegs[2])
            stream.call.cancel()
        return None
    session = client.start_session(clip.jpegs[0], clip.ball[0], live=fate == "live")
    swap = Frame(clip.jpegs[1], edits=[SetTarget("b", clip.fish[1]), RemoveTarget("0")])
    assert list(session.track([swap, clip.jpegs[2]]))[-1].box.iou(clip.fish[2]) > 0.5
    if fate in ("moved", "detached"):
        session.detach()
    if fate == "moved":
        session = client.attach(session.id)
        assert session.update(clip.jpegs[3]).box
    if fate == "idle":
        return session
    session.close()
    return None


def run_round(count, pause_s, cluster, sdks, clip):
    began, idle = time.monotonic(), []
    for number, fate in zip(range(count), itertools.cycle(FATES)):
        time.sleep(max(began + number * pause_s - time.monotonic(), 0))
        idle.append(live_one_life(fate, cluster, sdks[number % 2], clip))
    eventually(lambda: not cluster.stored_sessions(), pause_s=0.25)
    cluster.check_at_rest()
    for session in filter(None, idle):
        with session, pytest.raises(SessionNotFoundError):
            session.update(clip.jpegs[3])


def memory_mb(cluster):
    store = cluster.store.info("memory")
    return {replica.name: replica.memory_mb() for replica in cluster.replicas} | {
        # Its connections' buffers come and go with the size of their last request.
        "store": (store["used_memory"] - store["mem_clients_normal"]) / 1e6,
        "client": own_memory_mb(),
    }


@pytest.mark.timeout(0)  # Each wait has its own limit.
def test_soak(request, cluster, clients, clip, report):
    minutes = request.config.getoption("--soak-minutes")
    count, pause_s = (16 * len(FATES), 1 / SESSIONS_PER_S) if minutes else (2 * len(FATES), 0)
    sdks = [clients(cluster.address, number) for number in range(2)]
    began, samples, threads = time.monotonic(), [], []
    while not samples or time.monotonic() - began < 60 * minutes:
        run_round(count, pause_s, cluster, sdks, clip)
        samples.append(memory_mb(cluster))
        threads.append(threading.active_count())
        if minutes:
            sizes = ", ".join(f"{name} {size:.2f}" for name, size in samples[-1].items())
            print(f"{time.monotonic() - began:5.0f} s, MB: {sizes}", flush=True)
    report(sessions=count * len(samples), times_every_gauge_came_to_rest=len(samples))
    # All that is left is the marks of ended sessions, and they expire too.
    assert all(cluster.store.ttl(key) != -1 for key in cluster.store.scan_iter())
    if minutes:
        # The first two rounds fill the allocators' pools, and the store's minute of marks.
        early, late = (
            {name: median(sample[name] for sample in part) for name in samples[0]}
            for part in (samples[2:5], samples[-3:])
        )
        growth = {name: late[name] / early[name] - 1 for name in early}
        report(**{n: f"{early[n]:.2f} to {late[n]:.2f} MB, {growth[n]:+.1%}" for n in early})
        assert max(growth.values()) < 0.05
        assert min(threads[-3:]) <= max(threads[2:5]) + 2


@pytest.mark.parametrize("mode", ["lossless", "live"])
def test_a_client_never_reads(cluster, clients, clip, full, report, mode):
    if mode == "lossless" and not full:
        pytest.skip("it takes --full")

    def requests():
        yield pb.TrackRequest(
            open={"session_id": session_id, "mode": f"STREAM_MODE_{mode.upper()}"}
        )
        # Each is refused with a long answer, and so fills the way back within seconds.
        frame = pb.Frame(encoded=clip.jpegs[1], edits=[remove_edit("\U000e0001" * 128)])
        while True:
            sent.append(time.monotonic())
            yield pb.TrackRequest(frame=frame)

    def memory_mb():
        processes = [program.process for program in (*cluster.replicas, cluster.proxy)]
        return sum(psutil.Process(process.pid).memory_info().rss for process in processes) / 1e6

    def has_expired():
        sizes.append(memory_mb())
        assert bystander.update(clip.jpegs[0]).box
        return cluster.total("sessions_ended_total", "expired") > expired

    expired, sent = cluster.total("sessions_ended_total", "expired"), []
    with (
        clients(cluster.address).start_session(clip.jpegs[0], clip.ball[0]) as bystander,
        # A connection of its own: in HAProxy 2.6 a stalled stream holds up those beside it.
        grpc.insecure_channel(cluster.address, [("grpc.use_local_subchannel_pool", 1)]) as channel,
    ):
        session_id, sizes = start_raw(cluster, clip), [memory_mb()]
        call = TrackerStub(channel).Track(requests())
        eventually(has_expired, 120, pause_s=0.2)
        back_s = time.monotonic() - sent[-1]
        bystander.close()
        cluster.check_at_rest()  # The client is still connected.
        call.cancel()
    report(
        frames_sent_before_it_was_held_back=len(sent),
        growth_of_replicas_and_proxy_MB=max(sizes) - sizes[0],
        slots_back_after_s=f"{back_s:.1f}, with an idle timeout of {IDLE_S}",
    )
    assert max(sizes) - sizes[0] < 100
    assert not full or back_s < IDLE_S + 2


VANISHING = """
import itertools, sys, gatrack
frame = sys.stdin.buffer.read()
client = gatrack.Client(sys.argv[1])
sessions = [client.start_session(frame, (80, 80, 50, 50), live=live) for live in (False, True)]
for _ in zip(*(session.track(itertools.repeat(frame)) for session in sessions)):
    print(flush=True)
"""


@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_a_client_vanishes(cluster, clip, full, report, how):
    """A stopped process keeps its connection open, as a machine that is unplugged seems to."""
    if how == "SIGSTOP" and not full:
        pytest.skip("it takes --full")
    command = [sys.executable, "-c", VANISHING, cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            with process.stdin:
                process.stdin.write(clip.jpegs[0])
            assert process.stdout.readline()
            assert cluster.total("free_slots") == 2 * SLOTS - 2
            process.send_signal(signal.Signals[how])
            began = time.monotonic()
            eventually(lambda: cluster.total("free_slots") == 2 * SLOTS, pause_s=0.05)
            back_s = time.monotonic() - began
            cluster.check_at_rest()
        finally:
            process.kill()
    report(slots_back_after_s=f"{back_s:.2f}, with an idle timeout of {IDLE_S}")
    assert not full or back_s < (1 if how == "SIGKILL" else IDLE_S + 2)
