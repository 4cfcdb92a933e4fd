"""Sessions that move between servers through a real store, with both SDKs."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import redis

import gatrack
from clips import encode
from gatrack import Frame, RemoveTarget, SetTarget
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.catalog import find_model
from gatrack_model.tracking.values import TRACK
from gatrack_server.sessions import shared_keeper, snapshots
from harness import boxes_of, eventually
from relay import Relay
from tools import ROOT, Valkey
from tracking import opened

FIXTURES = ROOT / "tests" / "fixtures"
NEVER = {"snapshot_interval_s": 999}


@pytest.fixture
def valkey():
    with Valkey() as valkey:
        yield valkey


@pytest.fixture
def replica(valkey, serve):
    return lambda **settings: serve(store=valkey.url, drain_delay_s=0, **settings)


@pytest.fixture
def crashing(monkeypatch):
    """Servers save nothing when a stream breaks, as if they had died."""
    monkeypatch.setattr(shared_keeper.SharedKeeper, "release", lambda *_: None)
    # gRPC can show a break as an orderly end of the requests, which hands the session over.
    monkeypatch.setattr(shared_keeper.SharedKeeper, "hand_over", lambda *_: asyncio.sleep(0))


def script(clip):
    """Edits that would be refused if they were applied twice, or not at all."""
    edits = {2: [SetTarget("b", clip.fish[2])], 4: [RemoveTarget("0")], 9: [RemoveTarget("b")]}
    edits[7] = [SetTarget("c", clip.ball[7])]
    return [Frame(clip.jpegs[n], n, edits=edits.get(n, ())) for n in range(1, 12)]


def test_a_break_at_any_frame_changes_no_result(replica, connect, crashing, clip):
    one, other = (replica(**NEVER).server.address for _ in "ab")
    expected = list(connect(one).start_session(clip.jpegs[0], clip.ball[0]).track(script(clip)))
    with Relay(one) as relay:
        session, results = connect(relay.address).start_session(clip.jpegs[0], clip.ball[0]), []
        with pytest.raises(gatrack.InvalidFrameError):
            session.update(b"refused, and never sent again")
        for result in session.track(script(clip)):
            results.append(result)
            relay.cut((other, other, one)[len(results) % 3])
        session.close()
    assert results == expected


@pytest.mark.parametrize("stored", [False, True])
def test_answers_that_a_break_swallowed_are_told_again(serve, replica, connect, clip, stored):
    first = replica() if stored else serve()
    second = replica() if stored else first
    with Relay(first.server.address) as relay, ThreadPoolExecutor() as threads:
        session = connect(relay.address).start_session(clip.jpegs[0], clip.ball[0])
        relay.muted, answers = True, []
        for number, frame in enumerate(
            [Frame(clip.jpegs[1], edits=[RemoveTarget("0")]), b"junk"], 1
        ):
            answers.append(threads.submit(session.update, frame))
            eventually(lambda n=number: first.session(session.id).sequence == n)
        eventually(lambda: second.session(session.id).sequence == 2)
        relay.cut(second.server.address)
        assert answers[0].result().targets == {}
        assert isinstance(answers[1].exception(), gatrack.InvalidFrameError)
        assert second.session(session.id).frames_applied == 2
        session.close()


def test_a_live_session_replays_its_edits_alone(replica, connect, crashing, clip):
    one, other = replica(**NEVER), replica(**NEVER)
    with Relay(one.server.address) as relay:
        session = connect(relay.address).start_session(clip.jpegs[0], clip.ball[0], live=True)
        for frame in script(clip)[:6]:
            session.update(frame)
        relay.cut(other.server.address)
        assert session.update(clip.jpegs[7]).targets["b"].box.iou(clip.fish[7]) > 0.6
        assert other.metric("frames_total", outcome="tracked") == 3
        session.close()


def test_a_live_session_with_detections_replays_every_frame(replica, connect, crashing, clip):
    one, other = replica(**NEVER), replica(**NEVER)
    first = Frame(clip.jpegs[0], detections=[gatrack.Detection(clip.ball[0])])
    with Relay(one.server.address) as relay:
        session = connect(relay.address).start_session(first, live=True, forget_after_frames=3)
        ended = [session.update(clip.frames[0] * 0).ended for _ in range(6)]
        relay.cut(other.server.address)
        assert (ended[3], session.update(clip.frames[0] * 0).targets) == (("1",), {})
        assert other.metric("frames_total", outcome="tracked") == 7
        session.close()


def test_a_gap_that_cannot_be_replayed_is_an_error(replica, connect, crashing, clip):
    one, other = (replica(**NEVER).server.address for _ in "ab")
    with Relay(one) as relay:
        session = connect(relay.address, replay_mb=0.01).start_session(clip.jpegs[0], clip.ball[0])
        list(session.track(clip.jpegs[1:6]))
        relay.cut(other)
        with pytest.raises(gatrack.SessionLostError, match="older than the frames kept"):
            session.update(clip.jpegs[6])
        session.close()


def test_a_detached_session_is_picked_up_elsewhere(replica, connect, clip):
    one, other = (connect(replica(**NEVER).server.address) for _ in "ab")
    expected = list(one.start_session(clip.jpegs[0], clip.ball[0]).track(clip.jpegs[1:7]))
    with one.start_session(clip.jpegs[0], clip.ball[0]) as session:
        results = list(session.track(clip.jpegs[1:4]))
        session.detach()
    assert not other.get_session(session.id).attached
    with other.attach(session.id) as successor:
        assert successor.first_result == results[-1]
        assert results + list(successor.track(clip.jpegs[4:7])) == expected
    for call in one.attach, one.get_session, one.end_session:
        with pytest.raises(gatrack.SessionNotFoundError):
            call(session.id)


def test_a_resuming_stream_does_not_take_the_session_back(replica, connect, clip):
    one, other = replica(), replica()
    with Relay(one.server.address) as relay:
        older = connect(relay.address).start_session(clip.jpegs[0], clip.ball[0])
        relay.muted = True
        newer = other.client.attach(older.id)
        relay.cut()
        with pytest.raises(gatrack.SessionSupersededError):
            older.update(clip.jpegs[1])
        older.close()
    assert newer.update(clip.jpegs[1]).box


def test_an_ended_session_is_not_brought_back_but_a_lost_one_is(replica, valkey, clip):
    one, other = replica(), replica()
    ended, kept = (one.client.start_session(clip.jpegs[0], clip.ball[0]) for _ in "ab")
    other.client.end_session(ended.id)
    with pytest.raises(gatrack.SessionNotFoundError):
        list(ended.track(iter(lambda: clip.jpegs[1], None)))
    kept.update(clip.jpegs[1])
    with redis.Redis.from_url(valkey.url) as store:
        store.flushall()
        eventually(lambda: store.exists(f"gatrack:session:{kept.id}"))
        assert not store.exists(f"gatrack:session:{ended.id}")
    assert other.client.attach(kept.id).first_result.frame_id == 1


def test_a_full_store_refuses_starts_but_keeps_sessions(replica, valkey, clip):
    one, other = replica(), replica()
    session = one.client.start_session(clip.jpegs[0], clip.ball[0])
    with redis.Redis.from_url(valkey.url) as store:
        store.config_set("maxmemory", 1)
    with pytest.raises(gatrack.ServerFullError, match="out of memory"):
        one.client.start_session(clip.jpegs[0])
    session.update(clip.jpegs[1])
    session.detach()
    assert other.client.attach(session.id).first_result.frame_id == 1


def test_a_target_s_motion_and_companions_move_with_its_session(replica, clip):
    marks = {"ball": clip.ball[0], "again": clip.ball[0], "fish": clip.fish[0]}
    frames = [*clip.jpegs[1:8], *[encode(0 * clip.frames[0])] * 3, *clip.jpegs[11:20]]
    clients = [replica().client, replica().client]
    expected = list(clients[0].start_session(clip.jpegs[0], marks).track(frames))
    session = clients[0].start_session(clip.jpegs[0], marks)
    for number, frame in enumerate(frames):
        session.detach()
        session = clients[number % 2].attach(session.id)
        assert session.update(frame).targets == expected[number].targets
    assert expected[8].targets["fish"].expected_box
    assert all(target.box for target in expected[-1].targets.values())


def test_a_snapshot_keeps_every_number_of_a_track(replica, valkey, clip):
    session = replica().client.start_session(clip.jpegs[0], [clip.ball[0], clip.fish[0]])
    session.detach()
    stored = redis.Redis.from_url(valkey.url).hget(f"gatrack:session:{session.id}", "snapshot")
    backend, rng = opened(find_model("fast")), np.random.default_rng(0)
    codec = snapshots.Codec(backend.model, backend.shapes)
    snapshot = codec.decode(stored)
    # Each frame works out anew what it shows.
    names = [name for name in TRACK.names if not TRACK[name].hasobject and name != "shown"]
    for name in names:
        snapshot.tracks[name] = rng.uniform(1, 99, snapshot.tracks[name].shape)
    np.testing.assert_equal(
        codec.decode(codec.encode(snapshot)).tracks[names], snapshot.tracks[names]
    )


def test_another_model_or_format_is_refused_by_name(replica, valkey, clip, monkeypatch):
    one, other = replica(), replica(model=str(FIXTURES / "model-v3.safetensors"))
    session = one.client.start_session(clip.jpegs[0], clip.ball[0])
    with pytest.raises(gatrack.SessionIncompatibleError, match=r"model fast .* runs model-v3"):
        other.client.attach(session.id)
    session.detach()
    with redis.Redis.from_url(valkey.url) as store:
        store.hset(f"gatrack:session:{session.id}", "snapshot", b"junk")
    with pytest.raises(gatrack.SessionIncompatibleError, match="damaged"):
        one.client.attach(session.id)
    monkeypatch.setattr(snapshots, "FORMAT_VERSION", 0)
    with pytest.raises(gatrack.SessionIncompatibleError, match="format version 2"):
        one.client.attach(session.id)


@pytest.mark.parametrize("family", ["siamgat", "cgacd", "accurate"])
def test_every_family_moves_between_replicas(replica, checkpoint, small_sam, clip, family):
    model = {
        "model": str(checkpoint.get(family, small_sam)),
        "preset": "otb" * (family == "siamgat"),
    }
    served = replica(max_batch=1, **model)
    stream = served.open(session_id := served.start_session(clip.jpegs[0], a=clip.ball[0]))
    first, expected = (stream.ask(encoded=jpeg) for jpeg in clip.jpegs[1:3])
    stream = served.open(session_id := served.start_session(clip.jpegs[0], a=clip.ball[0]))
    assert stream.ask(encoded=clip.jpegs[1]) == first
    stream.finish()
    assert served.metric("sessions") == 1
    assert served.open(session_id).ask(encoded=clip.jpegs[2]) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_session_opens_with_its_model_file(replica, valkey, clip, version):
    """Every later release must pass this with these very files."""
    stored = {file.name: file.read_bytes() for file in (FIXTURES / f"session-v{version}").iterdir()}
    with redis.Redis.from_url(valkey.url) as store:
        store.hset("gatrack:session:old", mapping=stored)
    stream = replica(model=str(FIXTURES / "model-v3.safetensors")).open("old")
    assert (stream.opened.frames_applied, stream.opened.sequence) == (6, 5)
    boxes = boxes_of(stream.ask(encoded=clip.jpegs[6]))
    assert boxes["ball"].iou(clip.ball[6]) > 0.7
    assert boxes["fish"].iou(clip.fish[6]) > 0.7


@pytest.mark.parametrize("stored", [False, True])
def test_closing_before_being_told_spares_the_successor(serve, replica, connect, clip, stored):
    one = replica() if stored else serve()
    other = replica() if stored else one
    with Relay(one.server.address) as relay:
        older = connect(relay.address, connect_timeout_s=1).start_session(clip.jpegs[0])
        relay.muted = True
        newer = other.client.attach(older.id)
        older.close()
    assert other.session(newer.id).attached
    newer.close()
    with pytest.raises(gatrack.SessionNotFoundError):
        other.client.get_session(newer.id)


@pytest.mark.parametrize("keep_data", [False, True])
def test_after_an_outage_a_session_s_holder_saves_before_it_is_adopted(
    replica, valkey, clip, keep_data, monkeypatch
):
    holder, other = replica(), replica()
    session = holder.client.start_session(clip.jpegs[0], clip.ball[0])
    valkey.stop()
    eventually(lambda: holder.metric("store_up") == other.metric("store_up") == 0)
    session.update(clip.jpegs[1])
    # The holder is the later of the two to notice that the store is back.
    with monkeypatch.context() as patch:
        patch.setattr(holder.server.front.keeper, "_try_write", lambda *_: asyncio.sleep(0.05))
        valkey.start(keep_data)
        eventually(lambda: other.metric("store_up"))
        with ThreadPoolExecutor() as threads:
            adopted = threads.submit(other.client.attach, session.id)
            wait([adopted], timeout=0.3)
            patch.undo()
    assert adopted.result().first_result.frame_id == 1


def test_starts_that_never_arrive_hold_up_no_other(served, clip):
    never = threading.Event()
    start = served.channel.stream_unary("/gatrack.v1.Tracker/StartSession")
    stalled = [start.future(iter(never.wait, True)) for _ in range(16)]
    try:
        served.client.info()  # By its answer, they have all been taken in.
        request = pb.StartSessionRequest(frame=pb.Frame(encoded=clip.jpegs[0]))
        assert served.stub.StartSession(request, timeout=15).session_id
        assert not any(call.done() for call in stalled)
    finally:
        never.set()
