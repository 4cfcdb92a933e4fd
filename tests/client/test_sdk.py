"""The same tests for `Client`, `AsyncClient` and `LocalClient`. The server is another process."""

import asyncio
import io
import itertools
import queue
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import grpc
import numpy as np
import PIL.Image
import pytest

import gatrack
from clips import encode, mean_iou
from gatrack import Frame, MoveTarget, RemoveTarget, SetTarget
from gatrack.v1.tracker_pb2_grpc import TrackerStub
from harness import RawStream, ServerProcess, eventually

ALL_CLIENTS = pytest.mark.parametrize("connect", ["sync", "async", "local"], indirect=True)


@pytest.fixture
def session(connect, clip):
    with connect().start_session(clip.frames[0], clip.ball[0]) as session:
        yield session


@ALL_CLIENTS
def test_update_and_track_follow_the_target(session, clip):
    results = [session.first_result, session.update(clip.frames[1])]
    results += session.track(clip.frames[2:20])
    assert [result.frame_id for result in results] == list(range(20))
    assert mean_iou([result.box for result in results], clip.ball[:20]) > 0.75
    assert all(0 <= r.score <= 1 and r.state == "tracking" and not r.dropped for r in results)


@ALL_CLIENTS
def test_ids_and_timestamps_are_echoed_in_any_order(session, clip):
    stamps = [(90, 3.5), (np.int64(-4), 0.0), (None, None)]
    results = session.track(Frame(clip.jpegs[1], *stamp) for stamp in stamps)
    assert [(r.frame_id, r.timestamp) for r in results] == [(90, 3.5), (-4, 0.0), (-3, None)]


@ALL_CLIENTS
def test_every_kind_of_image_gives_the_same_box(connect, clip, tmp_path):
    frame, path = clip.frames[2], tmp_path / "frame 2.PNG"
    path.write_bytes(encode(frame, ".png"))
    sideways, exif = io.BytesIO(), PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(np.rot90(frame[..., ::-1])).save(sideways, "PNG", exif=exif)
    client = connect(jpeg_quality=None)

    def box(image, client=client):
        with client.start_session(clip.jpegs[0], clip.ball[0]) as session:
            return session.update(image).box

    expected, alpha = box(frame), cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA)
    for image in (
        path,
        str(path),
        bytearray(path.read_bytes()),
        cv2.imencode(".png", frame)[1],
        np.asfortranarray(frame),
        alpha,
        encode(alpha, ".png"),
        PIL.Image.open(path),
        PIL.Image.open(sideways),
    ):
        assert box(image) == pytest.approx(expected, abs=0.01)
    for image in frame, alpha, PIL.Image.open(path):
        assert box(image, connect()).iou(expected) > 0.95


@pytest.mark.parametrize("quality", [None, 95])
@ALL_CLIENTS
def test_grey_images_are_ordinary_input(connect, clip, quality):
    grey = [cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in clip.frames[:5]]
    deep = PIL.Image.fromarray(grey[4].astype(np.uint16) * 257)
    with connect(jpeg_quality=quality).start_session(grey[0], clip.fish[0]) as session:
        results = session.track([grey[1], grey[2][..., None], encode(grey[3], ".png"), deep])
        assert all(r.box.iou(box) > 0.6 for r, box in zip(results, clip.fish[1:5], strict=True))


@ALL_CLIENTS
def test_targets_are_set_moved_and_removed(connect, clip):
    with connect().start_session(clip.frames[0]) as session:
        assert session.first_result.targets == {}
        edits = [SetTarget("ball", clip.ball[1]), SetTarget("=fish, 🐟", np.array(clip.fish[1]))]
        result = session.update(Frame(clip.frames[1], edits=edits))
        assert [target.box for target in result.targets.values()] == [clip.ball[1], clip.fish[1]]
        with pytest.raises(gatrack.GatrackError, match="2 targets"):
            _ = result.box

        panned = np.roll(clip.frames[2], 300, axis=1)
        expected = clip.ball[2]._replace(x=clip.ball[2].x + 300)
        edits = [MoveTarget("ball", expected.center), RemoveTarget("=fish, 🐟")]
        assert session.update(Frame(panned, edits=edits)).box.iou(expected) > 0.7


@ALL_CLIENTS
def test_several_boxes_are_named_by_position_or_by_key(connect, clip):
    client, boxes = connect(), [clip.ball[0], clip.fish[0]]
    for targets, names in [
        (boxes, ["0", "1"]),
        (np.array(boxes, np.float32), ["0", "1"]),
        (dict(zip("ba", boxes, strict=True)), ["b", "a"]),
    ]:
        with client.start_session(clip.jpegs[0], targets) as session:
            found = session.update(clip.jpegs[1]).targets
        assert list(found) == names
        assert found[names[1]].box.iou(clip.fish[1]) > 0.7


@ALL_CLIENTS
def test_a_bad_frame_raises_and_the_session_goes_on(session, clip):
    good = clip.frames[1]
    for frame, kind, words in [
        (b"", gatrack.InvalidFrameError, "0 bytes"),
        (None, gatrack.InvalidFrameError, "not NoneType"),
        (good[:0], gatrack.InvalidFrameError, r"shape \(0, 640, 3\)"),
        (good.transpose(2, 0, 1), gatrack.InvalidFrameError, r"shape \(3, 360, 640\)"),
        (good / 255, gatrack.InvalidFrameError, "float64"),
        (good[:100], gatrack.InvalidFrameError, "640x100"),
        ("no such.jpg", gatrack.InvalidFrameError, "no such.jpg"),
        (PIL.Image.open(io.BytesIO(clip.jpegs[1][:2000])), gatrack.InvalidFrameError, "truncated"),
        (np.zeros((8001, 8000), np.uint8), gatrack.LimitExceededError, "64,000,000"),
        (Frame(good, id="7"), gatrack.InvalidInputError, "64-bit integer"),
        (Frame(good, edits=[SetTarget(7, (1, 1, 9, 9))]), gatrack.InvalidInputError, "string"),
        (Frame(good, edits=[SetTarget("a", (1, 2, 3))]), gatrack.InvalidBoxError, r"\(1, 2, 3\)"),
        (Frame(good, edits=[RemoveTarget("a")]), gatrack.UnknownTargetError, "'a'"),
        (Frame(good, edits=[MoveTarget("0", (np.nan, 1))]), gatrack.InvalidBoxError, "finite"),
    ]:
        with pytest.raises(kind, match=words):
            session.update(frame)
    assert session.update(good).box.iou(clip.ball[1]) > 0.7


def test_a_frame_too_large_to_send_is_refused_and_the_session_goes_on(session, clip):
    with pytest.raises(gatrack.LimitExceededError, match="limit is 8,000,000"):
        session.update(bytes(8_000_001))
    assert session.update(clip.frames[1]).box.iou(clip.ball[1]) > 0.7


@ALL_CLIENTS
def test_iteration_goes_on_after_a_bad_frame(session, clip):
    results = session.track([clip.jpegs[1], b"junk", None, clip.jpegs[2]])
    assert next(results).frame_id == 1
    for frame_id in 2, 3:
        with pytest.raises(gatrack.InvalidFrameError, match=f"frame {frame_id}"):
            next(results)
    assert [result.frame_id for result in results] == [4]


@ALL_CLIENTS
def test_a_failing_source_raises_its_own_error_after_its_results(session, clip):
    def frames():
        yield from clip.jpegs[1:3]
        raise KeyError("camera unplugged")

    results = session.track(frames())
    assert [next(results).frame_id, next(results).frame_id] == [1, 2]
    with pytest.raises(KeyError, match="camera unplugged"):
        next(results)
    assert session.update(clip.jpegs[3]).frame_id == 3


@ALL_CLIENTS
def test_a_result_does_not_wait_for_the_next_frame(session, clip):
    source = queue.SimpleQueue()
    results = session.track(iter(source.get, None))
    for index in 1, 2:
        source.put(clip.jpegs[index])
        assert next(results).frame_id == index
    source.put(None)
    assert list(results) == []


@ALL_CLIENTS
def test_track_reads_only_a_little_ahead_and_can_be_stopped(session, clip):
    ids = itertools.count(1)
    results = session.track(Frame(clip.jpegs[1], next(ids)) for _ in itertools.count())
    assert next(results).frame_id == 1
    assert session.update(Frame(clip.jpegs[1], -1)).frame_id == -1
    results.stop()
    rest = [result.frame_id for result in results]
    assert rest == list(range(2, next(ids)))
    assert len(rest) <= 5


@ALL_CLIENTS
def test_a_frame_being_read_is_not_lost_to_a_stop(session, clip):
    reading, delivered = threading.Event(), threading.Event()

    def source():
        for index in range(1, 5):
            if index == 2:
                reading.set()
                delivered.wait(30)
            yield Frame(clip.jpegs[index], index)

    frames = source()
    first = session.track(frames)
    assert reading.wait(30)
    first.stop()
    second = session.track(frames)
    delivered.set()
    assert [(result.frame_id, first.frame.id) for result in first] == [(1, 1), (2, 2)]
    assert [result.frame_id for result in second] == [3, 4]


def test_a_live_loop_that_is_left_still_applies_the_edits_it_read(connect, clip):
    client, exhausted = connect(), threading.Event()

    def camera():
        yield from (Frame(clip.jpegs[1], edits=[SetTarget(name, clip.ball[1])]) for name in "abc")
        exhausted.set()

    with client.start_session(clip.jpegs[0], live=True) as session:
        results = session.track(camera())
        assert exhausted.wait(30)
        del results
        eventually(lambda: list(client.get_session(session.id).last_result.targets) == [*"abc"])


@ALL_CLIENTS
def test_stalled_sources_hold_up_no_other_session(connect, clip):
    client, source = connect(timeout_s=10), queue.SimpleQueue()
    stalled = [client.start_session(clip.jpegs[0]) for _ in range(33)]
    results = [session.track(iter(source.get, None)) for session in stalled]
    assert client.start_session(clip.jpegs[0]).update(clip.jpegs[1]).frame_id == 1
    for _ in results:
        source.put(None)


@ALL_CLIENTS
def test_a_live_session_skips_to_the_newest_frame_but_keeps_edits(connect, clip):
    exhausted = threading.Event()

    def camera():
        for index in range(1, 9):
            edits = [SetTarget("fish", clip.fish[4])] if index == 4 else []
            yield Frame(clip.jpegs[index], edits=edits)
        exhausted.set()

    with connect().start_session(clip.jpegs[0], clip.ball[0], live=True) as session:
        results = session.track(camera())
        assert exhausted.wait(30)
        seen = [(r.frame_id, r.dropped, list(r.targets)) for r in results]
    assert seen == [(4, (1, 2, 3), ["0", "fish"]), (8, (5, 6, 7), ["0", "fish"])]


@ALL_CLIENTS
def test_one_client_serves_many_threads(connect, clip):
    client = connect()

    def follow(truth):
        with client.start_session(clip.jpegs[0], truth[0]) as session:
            return mean_iou([session.update(jpeg).box for jpeg in clip.jpegs[1:5]], truth[1:5])

    with ThreadPoolExecutor(6) as threads:
        assert min(threads.map(follow, [clip.ball, clip.fish] * 3)) > 0.7


def test_closing_ends_the_sessions(connect, clip):
    client, observer = connect(), connect()
    first, second = (client.start_session(clip.jpegs[0], clip.ball[0]) for _ in "ab")
    assert observer.get_session(first.id).last_result == first.first_result
    first.close()
    first.close()
    client.close()
    for session in first, second:
        with pytest.raises(gatrack.SessionClosedError):
            session.update(clip.jpegs[1])
        with pytest.raises(gatrack.SessionClosedError):
            list(session.track(clip.jpegs))
        with pytest.raises(gatrack.SessionNotFoundError, match=session.id):
            observer.get_session(session.id)
    with pytest.raises(gatrack.SessionClosedError):
        client.info()


def test_a_session_ended_in_mid_stream_raises_the_real_cause(connect, clip):
    client = connect(jpeg_quality=None)
    for _ in range(10):
        session = client.start_session(clip.jpegs[0])
        results = session.track(itertools.repeat(clip.frames[1]))
        next(results)
        client.end_session(session.id)
        with pytest.raises(gatrack.SessionNotFoundError):
            list(results)


def test_a_superseded_session_is_told_and_leaves_its_successor_alone(session, process, clip):
    with grpc.insecure_channel(process.address) as channel:
        successor = RawStream(TrackerStub(channel), session.id)
        with pytest.raises(gatrack.SessionSupersededError):
            session.update(clip.jpegs[1])
        session.close()
        assert successor.ask(encoded=clip.jpegs[1]).HasField("result")


@ALL_CLIENTS
def test_a_full_server_is_retryable_unless_the_request_can_never_fit(connect, clip):
    client = connect()
    with pytest.raises(gatrack.LimitExceededError, match="the limit is 16"):
        client.start_session(clip.jpegs[0], [clip.ball[0]] * 17)
    client.start_session(clip.jpegs[0], clip.ball[0])
    with pytest.raises(gatrack.ServerFullError, match="16 slots") as caught:
        client.start_session(clip.jpegs[0], [clip.ball[0]] * 16)
    assert caught.value.retryable


def test_an_unreachable_server_is_named(connect, clip):
    with socket.socket() as refusing, socket.create_server(("127.0.0.1", 0)) as silent:
        refusing.bind(("127.0.0.1", 0))
        for listener in refusing, silent:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            with pytest.raises(gatrack.ServerUnavailableError, match=address):
                connect(address, connect_timeout_s=0.3).start_session(clip.jpegs[0], clip.ball[0])


def test_a_frozen_server_times_out_and_a_dead_one_is_unavailable(connect, clip):
    with ServerProcess.start() as server:
        client = connect(server.address, timeout_s=2, resume_s=0.5)
        session = client.start_session(clip.jpegs[0], clip.ball[0])
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(gatrack.DeadlineExceededError, match="within 2 s"):
            session.update(clip.jpegs[1])
        server.process.send_signal(signal.SIGCONT)
        assert session.update(clip.jpegs[2]).frame_id == 2

        stalled_source = queue.SimpleQueue()
        results = session.track(iter(stalled_source.get, None))
        server.process.kill()
        with pytest.raises(gatrack.ServerUnavailableError, match=r"not resumed in 0\.5 s"):
            next(results)
        stalled_source.put(None)


@ALL_CLIENTS
def test_info_describes_the_model_and_the_limits(connect, model_file):
    info = connect().info()
    assert (info.model, info.model_digest) == ("fast", model_file.digest)
    assert (info.reports_loss, info.masks, info.limits.max_targets) == (True, False, 16)


@pytest.mark.parametrize(
    "options", [{"address": "http://localhost:1"}, {"timeout_s": None}, {"jpeg_quality": 0}]
)
def test_bad_client_options_are_refused(connect, options):
    with pytest.raises(gatrack.InvalidInputError):
        connect(**options)


def test_async_track_takes_an_async_source_and_survives_cancellation(process, clip, loop):
    async def main():
        release = asyncio.Event()

        async def frames():
            await release.wait()
            for jpeg in clip.jpegs[1:4]:
                yield jpeg

        async with gatrack.AsyncClient(process.address) as client:
            results = (await client.start_session(clip.jpegs[0], clip.ball[0])).track(frames())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 0.01)
            release.set()
            return [result.frame_id async for result in results]

    assert asyncio.run_coroutine_threadsafe(main(), loop).result() == [1, 2, 3]


def test_an_abandoned_iterator_lets_go_of_its_thread(process, clip):
    with gatrack.Client(process.address) as client:
        session = client.start_session(clip.jpegs[0], clip.ball[0])
        for _ in session.track(itertools.repeat(clip.jpegs[1])):
            break
        eventually(lambda: all(t.name != "gatrack-frames" for t in threading.enumerate()))
        assert session.update(Frame(clip.jpegs[2], 99)).frame_id == 99


@pytest.mark.parametrize(
    ("module", "banned"),
    [
        ("gatrack", "torch cv2 onnxruntime gatrack_model gatrack_server pydantic"),
        ("gatrack_cli.commands.track", "torch onnxruntime gatrack_server pydantic"),
        ("gatrack_server.runtime.server", "torch transformers onnx huggingface_hub"),
    ],
)
def test_imports_stay_light(module, banned):
    code = f"import sys, {module}; print(*set(sys.modules) & set({banned.split()}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
