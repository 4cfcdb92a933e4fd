"""Replicas and the store fail under running streams, of both SDKs and with edits."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import grpc
import pytest

import gatrack
from faults.cameras import Camera, Cameras, Script
from gatrack.v1 import tracker_pb2 as pb
from harness import eventually


@pytest.fixture(scope="module")
def scripts(clip):
    return Script(clip, clip.ball, clip.fish), Script(clip, clip.fish, clip.ball)


@pytest.fixture
def film(cluster, clients, scripts):
    def film(lossless=2, live=2):
        sdks = [clients(cluster.address, number) for number in range(2)]
        return Cameras(
            [
                Camera(sdks[n % 2], scripts[n // 2 % 2], n >= lossless)
                for n in range(lossless + live)
            ]
        )

    return film


def busiest(cluster):
    return max(cluster.replicas, key=lambda replica: replica.metric("streams"))


@pytest.mark.timeout(900)
def test_replicas_are_killed(cluster, film, full, report):
    chance, kills, broken = random.Random(0), [], 0
    with film(lossless=8 if full else 4) as cameras:
        for _ in range(20 if full else 1):
            time.sleep(chance.uniform(0, 0.7))  # Anywhere among the edits and the snapshots.
            victim = busiest(cluster)
            broken += victim.metric("streams")
            kills.append(time.monotonic())
            victim.kill()
            cameras.advance()
            victim.start()
            cluster.wait_until_whole()
    spans = zip(kills, [*kills[1:], time.monotonic()], strict=True)
    gaps = [cameras.longest_gap_s(*span) for span in spans]
    figures = {"median_gap_s": median(gaps), "longest_gap_s": max(gaps)}
    report(kills=len(kills), streams_broken=int(broken), **cameras.verify(), **figures)
    assert broken >= len(kills) * len(cameras.all) / 2
    assert not full or max(gaps) < 2


def test_a_rolling_restart(cluster, film, clients, scripts, full, report):
    def visit(client):
        visits = 0
        while not over.wait(0.2):
            with scripts[0].start(client) as session:
                assert session.update(scripts[0].frame(1)).box
                assert client.get_session(session.id).attached
            visits += 1
        return visits

    over, exits = threading.Event(), []
    with film() as cameras, ThreadPoolExecutor() as threads:
        visitors = [threads.submit(visit, clients(cluster.address, n)) for n in range(2)]
        try:
            for replica in cluster.replicas if full else [busiest(cluster)]:
                began = time.monotonic()
                replica.process.terminate()
                eventually(lambda replica=replica: not replica.is_ready())
                assert replica.process.wait(60) == 0
                exits.append(time.monotonic() - began)
                assert "ERROR" not in replica.log.read_text()
                replica.start()
                cluster.wait_until_whole()
                cameras.advance()
        finally:
            over.set()
    report(
        restarts=len(exits),
        **cameras.verify(),
        short_sessions_meanwhile=sum(visitor.result() for visitor in visitors),
        longest_gap_s=cameras.longest_gap_s(),
        slowest_exit_s=max(exits),
    )
    assert not full or max(exits) < 2 + 5  # The drain's delay and the grace period.


@pytest.mark.parametrize(("data", "down_s"), [("kept", 30), ("lost", 10)], ids=["kept", "lost"])
def test_the_store_is_down(cluster, film, clients, clip, full, report, data, down_s):
    request = pb.StartSessionRequest(frame=pb.Frame(encoded=clip.jpegs[0]))
    parked, client = cluster.stub.StartSession(request).session_id, clients(cluster.address)
    refusals = []
    with film() as cameras:
        cluster.valkey.stop()
        began = time.monotonic()
        while time.monotonic() - began < (down_s if full else 1):
            asked = time.monotonic()
            with pytest.raises(grpc.RpcError, match="store is down") as refusal:
                cluster.stub.StartSession(request, timeout=30)
            refusals.append(time.monotonic() - asked)
            assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
            cameras.advance()
        eventually(lambda: cluster.total("store_up") == 0)
        assert cluster.total("unsaved_seconds") > 0
        applied = {c.session.id: c.results[-1].frame_id for c in cameras.all}
        cluster.valkey.start(keep_data=data == "kept")
        back = time.monotonic()
        eventually(lambda: all(cluster.stored_frame(id) >= n for id, n in applied.items()))
        caught_up_s = time.monotonic() - back
    report(
        down_s=back - began,
        **cameras.verify(),
        longest_gap_s=cameras.longest_gap_s(),
        starts_refused_as_unavailable=len(refusals),
        slowest_refusal_s=max(refusals),
        snapshots_caught_up_in_s=caught_up_s,
    )
    if data == "kept":
        client.attach(parked).close()
    else:
        with pytest.raises(gatrack.SessionNotFoundError):
            client.attach(parked)
    assert not full or max(cameras.longest_gap_s(), max(refusals)) < 1
    assert not full or caught_up_s < 2


def test_a_replica_is_frozen_replaced_and_woken(cluster, film, clients, scripts, full, report):
    with film() as cameras:
        victim = busiest(cluster)
        held, stale = victim.metric("streams"), victim.metric("snapshots_total", "stale")
        ended = scripts[0].start(clients(victim.address))
        ended.update(scripts[0].frame(1))
        victim.signal_all(signal.SIGSTOP)
        try:
            cameras.advance()
            clients(cluster.address).end_session(ended.id)
            cameras.advance()
        except BaseException:
            victim.signal_all(signal.SIGCONT)
            raise
    # With the cameras still, no later snapshot can cover up a stale one.
    keys = [f"gatrack:session:{camera.session.id}" for camera in cameras.all]
    try:
        eventually(lambda: all(cluster.stored_frame(c.session.id) == c.sent for c in cameras.all))
        before = [cluster.store.hmget(key, "epoch", "snapshot") for key in keys]
    finally:
        victim.signal_all(signal.SIGCONT)
    eventually(lambda: victim.metric("sessions") == 0, pause_s=0.1)
    refused = victim.metric("snapshots_total", "stale") - stale
    assert before == [cluster.store.hmget(key, "epoch", "snapshot") for key in keys]
    assert cluster.stored_frame(ended.id) == -1
    with pytest.raises(gatrack.SessionNotFoundError):
        ended.update(scripts[0].frame(2))
    report(
        **cameras.verify(),
        longest_gap_s=cameras.longest_gap_s(),
        stale_writes_refused=f"{refused:.0f}, for {held:.0f} sessions",
    )
    assert refused == held > 0
    assert not full or cameras.longest_gap_s() < 7  # The proxy waits for two checks of 2 s.


def test_two_streams_claim_one_session(cluster, clients, scripts, full, report):
    script, delays = scripts[0], {"same replica": [], "other replica": []}
    for sdk in range(2):
        one, other = (clients(replica.address, sdk) for replica in cluster.replicas)
        for place, client in zip(delays, (one, other), strict=True):
            with script.start(one) as older:
                older.update(script.frame(1))
                with client.attach(older.id) as newer:
                    began = time.monotonic()
                    with pytest.raises(gatrack.SessionSupersededError):
                        while time.monotonic() - began < 30:
                            older.update(script.frame(0))
                            time.sleep(0.05)
                    delays[place].append(time.monotonic() - began)
                    older.close()
                    assert len(newer.update(script.frame(2)).targets) == 2
                    assert client.get_session(newer.id).last_result.frame_id == 2
    report(**{f"older told in s, {place}": max(times) for place, times in delays.items()})
    assert not full or max(map(max, delays.values())) < 2
