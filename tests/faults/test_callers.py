"""Callers that are wrong, too many, or not ours."""

import asyncio
import base64
import itertools
import json
import random
import re
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import gatrack
from faults.cluster import MAX_MESSAGE_MB, SESSIONS, SLOTS
from faults.malformed import BOX, REQUESTS, Malformed
from gatrack.v1 import tracker_pb2 as pb
from harness import RawStream, eventually, set_edit
from tools import ROOT, tool

PROTO = ROOT / "proto/gatrack/v1/tracker.proto"
DOCUMENTED = {
    code: status
    for status, code in re.findall(r"([A-Z_]+)\.\n +(ERROR_CODE_\w+) =", PROTO.read_text())
    if status not in ("INTERNAL", "UNAVAILABLE", "RESOURCE_EXHAUSTED")  # Not the request's fault.
}
CAMERAS = 72


class Caller:
    """Sends bytes as they are, through the proxy and straight to each replica by turns."""

    def __init__(self, cluster):
        self.direct = [replica.channel for replica in cluster.replicas]
        self._channels = itertools.cycle([cluster.channel, *self.direct])
        self.reset_by_the_proxy = 0

    def __call__(self, method, *messages):
        """The name of the call's error, or else its replies."""
        channel, path = next(self._channels), f"/gatrack.v1.Tracker/{method}"
        data = [m if isinstance(m, bytes) else m.SerializeToString() for m in messages]
        unary = method != "Track" and len(data) == 1
        try:
            if unary:
                return [channel.unary_unary(path)(data[0], 30)]
            return list(channel.stream_stream(path)(iter(data), 30))
        except grpc.RpcError as error:
            status = error.code().name
            code = dict(error.trailing_metadata()).get("gatrack-error")
        # HAProxy follows the status with a reset if the caller is still sending (its issue 1219).
        reset = status == "CANCELLED" and not unary and channel not in self.direct
        self.reset_by_the_proxy += reset
        if code in DOCUMENTED and (reset or status == DOCUMENTED[code]):
            return code
        return f"undocumented: {method}, {status}, {code}"


@pytest.mark.timeout(600)
def test_malformed_requests(cluster, clip, full, report):
    chance, call = random.Random(7), Caller(cluster)
    bad = Malformed(chance, clip.frames[0])
    start = pb.StartSessionRequest(frame=bad.frame(edits=[set_edit("a", BOX)]))
    held, twin, spare = (cluster.stub.StartSession(start).session_id for _ in range(3))
    streams = [
        RawStream(cluster.stub, id, timeout_s=600, claim="held", attempt=5) for id in (held, twin)
    ]
    for stream in streams:
        assert stream.ask(encoded=bad.files[0], sequence=9).HasField("result")

    def in_stream():
        streams[0].requests.put(pb.TrackRequest(frame=bad.later_frame()))
        return pb.ErrorCode.Name(streams[0].answer().error.code)

    def after_opening(*messages):
        opening = pb.TrackRequest(open={"session_id": spare, "mode": chance.randrange(3)})
        return call("Track", opening, *messages)

    def junk():
        method = chance.choice(list(REQUESTS))
        return call(method, *[bad.junk(REQUESTS[method])] * chance.choice([0, 1, 1, 2]))

    def by_id():
        method = chance.choice(["GetSession", "EndSession"])
        if chance.random() < 0.2:
            return call("EndSession", pb.EndSessionRequest(session_id=held, claim=bad.text(1, 200)))
        return call(method, REQUESTS[method](session_id=bad.session_id()))

    def out_of_turn():
        frame = pb.TrackRequest(frame=bad.frame())
        wrong = chance.choice([b"", bad.junk(pb.TrackRequest), pb.TrackRequest(open={})])
        # More frames are on their way when the server refuses.
        return bad.one_of(
            lambda: call("Track", *[frame] * chance.randint(1, 20)),
            lambda: after_opening(wrong, *[frame] * chance.randrange(20)),
        )

    def damaged():
        file = pb.Frame(encoded=bad.damaged(chance.choice(bad.files)))
        if chance.random() < 0.5:
            data = bad.damaged(start.SerializeToString())
            outcome = call("StartSession", chance.choice([data, type(start)(frame=file)]))
            if isinstance(outcome, list):
                started = pb.StartSessionResponse.FromString(outcome[0])
                cluster.stub.EndSession(pb.EndSessionRequest(session_id=started.session_id))
        elif isinstance(outcome := after_opening(pb.TrackRequest(frame=file)), list):
            code = pb.TrackResponse.FromString(outcome[1]).answer.error.code
            outcome = pb.ErrorCode.Name(code) if code else outcome
        return "still valid" if isinstance(outcome, list) else outcome

    kinds = [in_stream] * 3 + [junk, junk, by_id, out_of_turn, damaged]
    kinds += [lambda: call("StartSession", bad.start())] * 2
    kinds += [lambda: call("Track", bad.opening(held))]
    outcomes = Counter()
    while outcomes.total() - outcomes["still valid"] < (10_000 if full else 600):
        outcomes[str(chance.choice(kinds)())] += 1
    ours, theirs = (stream.ask(encoded=bad.files[0], sequence=10) for stream in streams)
    for session_id in held, twin, spare:
        cluster.stub.EndSession(pb.EndSessionRequest(session_id=session_id))
    counts = {name.removeprefix("ERROR_CODE_").lower(): n for name, n in outcomes.most_common()}
    report(**counts, named_but_CANCELLED_by_the_proxy=call.reset_by_the_proxy)
    assert outcomes.keys() <= {*DOCUMENTED, "still valid"}
    assert ours.HasField("result")
    assert ours == theirs
    for method in REQUESTS:
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            send = call.direct[0].unary_unary(f"/gatrack.v1.Tracker/{method}")
            send(bytes(MAX_MESSAGE_MB * 1_000_000 + 1), 30)


class Crowd:
    """Cameras that ask again every second until they are let in."""

    def __init__(self, cluster, clip):
        self._cluster, self._clip = cluster, clip
        self.refusals, self.ages, self.served = [], [], set()

    async def run(self, count, rate, settle_s, measure_s):
        """Gives the frames tracked a second, and those for each second of the replicas' CPU time.

        Without a `rate`, they send as fast as they may.
        """

        async def tracked():
            pages = [await asyncio.to_thread(replica.metrics) for replica in self._cluster.replicas]
            names = ("gatrack_frames_total", "tracked"), ("process_cpu_seconds_total",)
            return np.array(
                [*(sum(page[name] for page in pages) for name in names), time.monotonic()]
            )

        self._over = False
        async with gatrack.AsyncClient(self._cluster.address) as client, asyncio.TaskGroup() as all:
            for number in range(count):
                all.create_task(self._camera(client, number, rate))
            await asyncio.sleep(settle_s)
            while rate and not self.refusals and len(self.served) < count:
                await asyncio.sleep(0.1)
            self.ages.clear()
            self.settled = len(self.refusals)
            before = await tracked()
            await asyncio.sleep(measure_s)
            frames, cpu_s, took_s = await tracked() - before
            self._over = True
        return frames / np.array([took_s, cpu_s])

    async def _camera(self, client, number, rate):
        while not self._over:
            began = time.monotonic()
            try:
                first = self._clip.jpegs[0], self._clip.ball[0]
                session = await client.start_session(*first, live=bool(rate))
            except gatrack.ServerFullError:
                self.refusals.append(time.monotonic() - began)
                await asyncio.sleep(random.Random(began).uniform(0.5, 1.5))
                continue
            async with session:
                async for result in session.track(self._frames(rate)):
                    assert result.box
                    self.ages.append(time.monotonic() - result.timestamp)
                    self.served.add(number)

    async def _frames(self, rate):
        due, index = time.monotonic(), 0
        while not self._over:
            # A late source must not pass for a fresh one, so a frame has the time it was due.
            yield gatrack.Frame(self._clip.jpegs[index := 1 - index], timestamp=due)
            due += 1 / rate if rate else 0
            await asyncio.sleep(due - time.monotonic())


@pytest.mark.timeout(600)
def test_three_times_the_capacity(cluster, clip, full, report):
    def lossless(count):
        return asyncio.run(Crowd(cluster, clip).run(count, None, *((1, 4) if full else (0.5, 0.5))))

    rates = {count: lossless(count) for count in ((8, 16, 24) if full else (4,))}
    best = max(rates, key=lambda count: rates[count][0])
    peaks, shares, crowds = [rates[best]], [], []
    # A machine's speed drifts, so each overload is held against the peaks on either side of it.
    for _ in range(7 if full else 1):
        crowds.append(crowd := Crowd(cluster, clip))
        spell = (5, 5) if full else (0, 1)
        throughput = asyncio.run(crowd.run(CAMERAS, 3 * peaks[-1][0] / CAMERAS, *spell))
        assert crowd.refusals, f"all {CAMERAS} cameras were let in"
        assert crowd.served
        peaks.append(lossless(best))
        shares.append(throughput / np.mean(peaks[-2:], 0))
    by_clock, by_cpu = np.transpose(shares)
    ages = np.percentile([age for crowd in crowds for age in crowd.ages], [50, 90, 99])
    later = [took for c in crowds for took in c.refusals[c.settled :] or c.refusals]
    refusals, slowest = np.percentile(later, [50, 90, 99]), max(max(c.refusals) for c in crowds)
    report(
        peak_frames_per_s=f"{np.round(peaks)[:, 0]}, with {best} lossless streams",
        share_of_the_peak=f"{np.median(by_clock):.3f}, the median of {by_clock.round(2)}",
        share_by_cpu_time=f"{np.median(by_cpu):.3f}, the median of {by_cpu.round(2)}",
        cameras_let_in=f"{[len(crowd.served) for crowd in crowds]} of {CAMERAS} that came at once",
        retryable_refusals=sum(len(crowd.refusals) for crowd in crowds),
        slowest_refusal_s=slowest,
        settled_refusal_s=f"{refusals.round(3)} at the 50th, 90th and 99th percentiles",
        settled_age_of_results_s=ages.round(3),
    )
    if full:
        # The refused callers run on the replicas' cores, so the clock counts their work as well.
        assert np.median(by_cpu) >= 0.9
        assert np.median(by_clock) >= 0.8
        assert ages[2] < 0.5
        assert refusals[0] < 0.1
        assert slowest < 5


@pytest.mark.parametrize("limit", ["load", "slots"])
def test_starts_go_to_the_replica_with_room(cluster, clients, clip, limit):
    # The full one has fewer streams, so a proxy that only counted them would always choose it.
    client, full, sessions = clients(cluster.address), cluster.replicas[0], []
    while len(sessions) < 6:
        session = client.start_session(clip.jpegs[0], live=limit == "load")
        if full.metric("streams") > len(sessions):
            sessions.append(session)
    for _ in range(2):
        sessions.pop().close()
    count = 4 if limit == "load" else SLOTS // 4
    edits = [gatrack.SetTarget(str(number), clip.ball[0]) for number in range(count)]
    for session in sessions:
        session.update(gatrack.Frame(clip.jpegs[0], edits=edits))
    over = threading.Event()

    def keep_busy(session):
        while limit == "load" and not over.is_set():
            session.update(clip.jpegs[0])

    with ThreadPoolExecutor(len(sessions)) as pool:
        pool.map(keep_busy, sessions)
        try:
            eventually(lambda: cluster.weights() == [1, 100], 20, pause_s=0.1)
            for live in [False, True] * 3:
                client.start_session(clip.jpegs[0], clip.ball[0], live=live).close()
        finally:
            over.set()
    sessions[0].close()
    eventually(lambda: cluster.weights() == [100, 100], pause_s=0.1)


@pytest.mark.parametrize(("limit", "targets"), [("slots", SLOTS // 2), ("sessions", 0)])
def test_a_limit_is_reached(cluster, clients, clip, report, limit, targets):
    client, sessions = clients(cluster.address), []
    boxes, room = [clip.ball[0]] * targets, 2 * (SLOTS // targets if targets else SESSIONS)
    refusals = []
    # The proxy takes a moment to learn that a replica is full.
    while len(refusals) < 20:
        began = time.monotonic()
        try:
            sessions.append(client.start_session(clip.jpegs[0], boxes))
        except gatrack.ServerFullError as error:
            assert limit in str(error)
            refusals.append(time.monotonic() - began)
        assert len(sessions) <= room
    report(sessions_let_in=f"{len(sessions)} of {room}", slowest_refusal_s=max(refusals))
    assert len(sessions) >= room / 2
    assert len(sessions[0].update(clip.jpegs[1]).targets) == targets
    client.close()
    cluster.check_at_rest()
    clients(cluster.address).start_session(clip.jpegs[0], boxes).close()


@pytest.mark.parametrize("sdk", [0, 1], ids=["sync", "async"])
def test_a_refusal_keeps_its_words_through_the_proxy(cluster, clients, sdk):
    client = clients(cluster.address, sdk)
    for _ in range(40):  # It is a race between the status and the proxy's reset.
        with pytest.raises(gatrack.SessionNotFoundError, match="'absent' is unknown"):
            client.attach("absent")


def test_grpcurl_tracks_from_the_proto_alone(cluster, clip, report):
    def grpcurl(method, *messages):
        command = [
            tool("grpcurl"),
            "-plaintext",
            "-import-path",
            PROTO.parent,
            "-proto",
            PROTO.name,
        ]
        command += ["-d", "@", cluster.address, f"gatrack.v1.Tracker/{method}"]
        text = "\n".join(map(json.dumps, messages))
        run = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
        return json.loads("[" + run.stdout.replace("}\n{", "},{") + "]")

    frames = [{"id": n, "encoded": base64.b64encode(clip.jpegs[n]).decode()} for n in range(20)]
    edit = {"target_id": "ball", "set": {"box": clip.ball[0]._asdict()}}
    [started] = grpcurl("StartSession", {"frame": frames[0] | {"edits": [edit]}})
    session = {"session_id": started["sessionId"]}
    _, *replies = grpcurl("Track", {"open": session}, *({"frame": f} for f in frames[1:]))
    assert grpcurl("EndSession", session) == [{}]
    assert [int(reply["answer"]["frameId"]) for reply in replies] == list(range(1, 20))
    boxes = [gatrack.Box(**reply["answer"]["result"]["targets"][0]["box"]) for reply in replies]
    least = min(box.iou(truth) for box, truth in zip(boxes, clip.ball[1:], strict=False))
    report(frames=len(boxes), least_IoU_with_the_truth=least)
    assert least > 0.5
