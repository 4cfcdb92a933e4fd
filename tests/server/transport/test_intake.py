"""Requests take bounded memory, however many callers send at once."""

import asyncio
import re
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from hypothesis import given
from hypothesis import strategies as st

from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.status import SESSION_KEY
from gatrack_server.transport import intake
from gatrack_server.transport.intake import Lane
from harness import ServerProcess

MEMORY_MB, CALLS = 128, 40
FRAME = pb.Frame(
    raw={"width": 1920, "height": 1080, "format": pb.PIXEL_FORMAT_RGB, "pixels": bytes(6_220_800)}
)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_flood_of_large_requests_stays_within_twice_the_frame_memory():
    start = pb.StartSessionRequest(frame=FRAME, box={"width": 50, "height": 50}).SerializeToString()
    frame = pb.TrackRequest(frame=FRAME).SerializeToString()

    async def track(channel):
        started = await channel.unary_unary("/gatrack.v1.Tracker/StartSession")(start)
        named = [(SESSION_KEY, pb.StartSessionResponse.FromString(started).session_id)]
        call = channel.stream_stream("/gatrack.v1.Tracker/Track", None, pb.TrackResponse.FromString)
        return [r.answer.HasField("result") async for r in call([frame] * 3, metadata=named)]

    async def flood():
        async with grpc.aio.insecure_channel(server.address) as channel:
            assert await asyncio.gather(*map(track, [channel] * CALLS)) == [[True] * 3] * CALLS
            for method in "gatrack.v1.Tracker/GetInfo", "grpc.health.v1.Health/Check":
                await asyncio.gather(*map(channel.unary_unary(f"/{method}"), [frame] * CALLS))

    def peak_mb():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1000

    with ServerProcess.start(f"--frame-memory-mb={MEMORY_MB}", "--max-message-mb=32") as server:
        before = peak_mb()
        asyncio.run(flood())
        assert peak_mb() - before < 2 * MEMORY_MB


def test_quiet_streams_keep_no_other_from_being_read(serve, clip, monkeypatch):
    monkeypatch.setattr(intake, "_STALL_S", 0.01)
    served = serve(frame_memory_mb=1)
    streams = [served.open(served.start_session(clip.jpegs[0], a=clip.ball[0])) for _ in range(4)]
    for stream in [*reversed(streams), *streams]:
        assert stream.ask(encoded=clip.jpegs[1]).HasField("result")


def test_quiet_callers_without_a_token_hold_up_no_health_check(serve, monkeypatch):
    async def probe():
        async with grpc.aio.insecure_channel(served.server.address) as channel:
            method = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
            quiet = [channel.stream_stream(method)() for _ in range(20)]
            health, request = HealthStub(channel), HealthCheckRequest()
            replies = [await health.Check(request, timeout=30) for _ in range(2)]
            replies.append(await health.Watch(request, timeout=30).read())
            assert not any(call.done() for call in quiet)
            return [reply.status for reply in replies]

    monkeypatch.setattr(intake, "_STALL_S", 600)
    served = serve()
    assert asyncio.run(probe()) == [HealthCheckResponse.SERVING] * 3


def test_a_frame_being_tracked_never_lapses(monkeypatch):
    async def main():
        lane = Lane(10)
        quiet, busy = await lane.reserve(4), await lane.reserve(6)
        busy.working = True
        waiting = asyncio.create_task(lane.reserve(5))
        while lane.holds(quiet):
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        assert (waiting.done(), lane.used) == (False, 6)
        quiet.release()
        busy.release()
        await waiting
        assert lane.used == 5

    monkeypatch.setattr(intake, "_STALL_S", 0.001)
    asyncio.run(main())


@given(st.lists(st.integers(1, 15), max_size=12))
def test_a_lane_is_granted_in_order_and_within_its_size(sizes):
    lane, granted = Lane(10), []

    async def use(index, size):
        claim = await lane.reserve(size)
        granted.append(index)
        assert lane.used <= 10 or lane.used == size
        await asyncio.sleep(0)
        claim.release()

    async def main():
        await asyncio.gather(*(use(*item) for item in enumerate(sizes)))

    asyncio.run(main())
    assert (granted, lane.used) == (list(range(len(sizes))), 0)
