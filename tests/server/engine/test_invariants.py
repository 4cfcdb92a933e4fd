"""The five invariants of docs/architecture.md, through real gRPC."""

import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest

import gatrack
from clips import encode, mean_iou
from gatrack.v1 import tracker_pb2 as pb
from gatrack_server.engine import engine
from gatrack_server.transport.streams import MAX_WAITING_FRAMES
from harness import ServerProcess, boxes_of, eventually, remove_edit, set_edit


@pytest.mark.parametrize(("threads", "workers"), [(1, 1), (2, 1), (1, 2)])
def test_1_twelve_sessions_share_batches_and_agree_with_solo_runs(serve, clip, threads, workers):
    served = serve(threads=threads, workers=workers)

    def follow(number):
        first = (clip.ball, clip.fish)[number % 2][0]
        with served.client.start_session(clip.jpegs[0], first) as session:
            results = list(session.track(clip.jpegs[1:25]))
        assert [result.frame_id for result in results] == list(range(1, 25))
        return [result.box for result in results]

    solo = [follow(0), follow(1)]
    alone = served.metric("batch_size_count")
    assert served.metric("batch_size_sum") == alone
    with ThreadPoolExecutor(12) as threads:
        together = list(threads.map(follow, range(12)))

    crops, batches = (served.metric(f"batch_size_{part}") - alone for part in ("sum", "count"))
    assert crops / batches > 1.5
    for number, boxes in enumerate(together):
        assert mean_iou(boxes, solo[number % 2]) > 0.97


def test_2_a_bad_frame_is_answered_in_its_place_and_changes_nothing(served, clip):
    clean, dirty = (served.open(served.start_session(clip.jpegs[0], a=clip.ball[0])) for _ in "ab")
    for index in range(1, 6):
        clean.send(id=index, encoded=clip.jpegs[index])
        dirty.send(id=-index, encoded=clip.jpegs[index][:2000], edits=[remove_edit("a")])
        dirty.send(id=index, encoded=clip.jpegs[index])

    answers = dirty.finish()
    assert [answer.frame_id for answer in answers] == [-1, 1, -2, 2, -3, 3, -4, 4, -5, 5]
    assert {answer.error.code for answer in answers[::2]} == {pb.ERROR_CODE_INVALID_FRAME}
    for answer, expected in zip(answers[1::2], clean.finish(), strict=True):
        assert boxes_of(answer)["a"] == pytest.approx(boxes_of(expected)["a"], abs=0.01)


def test_2_a_live_stream_reports_its_drops_and_never_drops_an_edit(gate, serve, clip, monkeypatch):
    from gatrack_server.transport.streams import LiveBacklog

    served, read, put = serve(workers=1), [], LiveBacklog.put
    monkeypatch.setattr(
        LiveBacklog, "put", lambda self, f: read.append(f.message.id) or put(self, f)
    )
    stream = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0]), pb.STREAM_MODE_LIVE)
    gate.close_after(0)
    stream.send(id=1, encoded=clip.jpegs[1])
    assert gate.reached.wait(30)
    for index in range(2, 9):
        edits = [set_edit("b", clip.fish[4])] if index == 4 else []
        stream.send(id=index, timestamp=index / 10, encoded=clip.jpegs[index], edits=edits)
    eventually(lambda: 8 in read)
    gate.opened.set()

    answers = stream.finish()
    assert [answer.frame_id for answer in answers] == list(range(1, 9))
    assert [answer.frame_id for answer in answers if answer.HasField("result")] == [1, 4, 8]
    assert [a.timestamp for a in answers if a.HasField("dropped")] == [0.2, 0.3, 0.5, 0.6, 0.7]
    assert boxes_of(answers[-1])["b"].iou(clip.fish[8]) > 0.5
    assert served.metric("frames_total", outcome="dropped") == 5


@pytest.mark.parametrize("interruption", ["cancelled", "superseded"])
def test_3_a_frame_cut_off_between_batches_commits_for_no_target(gate, serve, clip, interruption):
    served = serve(max_batch=1)
    targets = {"a": clip.ball[0], "b": clip.fish[0], "c": clip.ball[0], "d": clip.fish[0]}
    undisturbed = served.open(served.start_session(clip.jpegs[0], **targets))
    expected = undisturbed.ask(encoded=clip.jpegs[1])

    session_id = served.start_session(clip.jpegs[0], **targets)
    stream = served.open(session_id)
    gate.close_after(1)
    stream.send(encoded=clip.jpegs[6], edits=[set_edit("c", clip.fish[6]), remove_edit("d")])
    assert gate.reached.wait(30)
    if interruption == "cancelled":
        stream.call.cancel()
        eventually(lambda: not served.session(session_id).attached)
    successor = served.open(session_id)
    gate.opened.set()

    assert successor.opened.frames_applied == 1
    assert successor.ask(encoded=clip.jpegs[1]) == expected


def test_3_one_bad_edit_undoes_the_good_ones(served, clip):
    stream = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0]))
    edits = [remove_edit("a"), set_edit("b", clip.fish[1]), set_edit("c", (0, 0, 0, 0))]
    assert stream.ask(encoded=clip.jpegs[1], edits=edits).error.code == pb.ERROR_CODE_INVALID_BOX
    assert list(boxes_of(stream.ask(encoded=clip.jpegs[1]))) == ["a"]


@pytest.mark.parametrize("mode", [pb.STREAM_MODE_LOSSLESS, pb.STREAM_MODE_LIVE])
def test_4_a_sender_is_held_back_while_the_server_is_behind(gate, served, clip, mode):
    session_id = served.start_session(clip.jpegs[0], a=clip.ball[0])
    raw = pb.RawImage(width=640, height=360, format="PIXEL_FORMAT_BGR", pixels=bytes(691_200))
    request = pb.TrackRequest(frame=pb.Frame(raw=raw, edits=[set_edit("b", clip.fish[0])]))
    overrun = threading.Event()

    def flood():
        yield pb.TrackRequest(open=pb.OpenStream(session_id=session_id, mode=mode))
        # HTTP/2's window takes some megabytes beyond what the server has asked for.
        yield from itertools.repeat(request, MAX_WAITING_FRAMES + 150)
        overrun.set()

    gate.close_after(0)
    call = served.stub.Track(flood())
    assert gate.reached.wait(30)
    assert not overrun.wait(2)
    call.cancel()
    gate.opened.set()
    eventually(lambda: served.metric("free_slots") == 1024)
    assert served.metric("frame_memory_bytes") == 0


def test_4_a_client_that_never_reads_is_stalled_then_expired(serve, clip):
    served = serve(idle_timeout_s=1)
    session_id = served.start_session(clip.jpegs[0], a=clip.ball[0])
    opening = pb.TrackRequest(open=pb.OpenStream(session_id=session_id))
    refused = pb.TrackRequest(frame=pb.Frame(edits=[remove_edit("😀" * 128)]))
    call = served.stub.Track(itertools.chain([opening], itertools.repeat(refused)))
    counts = []

    def stalled():
        counts.append(served.metric("frames_total", outcome="refused"))
        return len(counts) > 50 and counts[-1] == counts[-50] > 0

    eventually(stalled, timeout_s=120)
    served.clock.now += 2
    eventually(lambda: served.metric("sessions") == 0)
    assert served.metric("free_slots") == 1024
    call.cancel()


def test_4_admission_counts_decoded_bytes_not_sent_bytes(serve, monkeypatch):
    served = serve(frame_memory_mb=60, threads=4, workers=1)
    tiny_file = encode(np.zeros((3000, 3000), np.uint8), ".png")
    reserved, decode = [], engine.decode

    def watched(*arguments):
        reserved.append(served.metric("frame_memory_bytes"))
        return decode(*arguments)

    monkeypatch.setattr(engine, "decode", watched)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(served.start_session, [tiny_file] * 8))
    assert len(tiny_file) < 100_000
    assert len(reserved) == 8
    assert set(reserved) <= {27_000_000, 54_000_000}


def test_4_refused_frames_are_not_kept(clip):
    junk = bytes(20_000_000)
    with ServerProcess.start() as server, gatrack.Client(server.address) as client:
        session = client.start_session(clip.jpegs[0], clip.ball[0])
        for refuse in session.update, client.start_session:
            sizes = []
            for _ in range(24):
                with pytest.raises(gatrack.InvalidFrameError):
                    refuse(junk)
                sizes.append(server.metrics()["process_resident_memory_bytes",])
            assert max(sizes) - max(sizes[:4]) < 6 * len(junk)


def stored_sideways(frame, image_format):
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # Turn clockwise to display.
    PIL.Image.fromarray(np.rot90(frame[..., ::-1])).save(file, image_format, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_5_coordinates_are_those_of_the_upright_frame(served, clip, image_format):
    first, *later = (stored_sideways(frame, image_format) for frame in clip.frames[:8])
    with served.client.start_session(first, clip.fish[0]) as session:
        info = served.client.get_session(session.id)
        boxes = [r.box for r in session.track(later)]
    assert (info.width, info.height) == (640, 360)
    assert session.first_result.box == clip.fish[0]
    assert mean_iou(boxes, clip.fish[1:8]) > 0.75


def test_5_a_shifted_frame_shifts_the_box_by_as_much(served, clip):
    def last_box(left, top):
        first = clip.fish[0]._replace(x=clip.fish[0].x - left, y=clip.fish[0].y - top)
        with served.client.start_session(clip.frames[0][top:, left:], first) as session:
            return session.update(clip.frames[2][top:, left:]).box

    x, y, width, height = last_box(0, 0)
    assert last_box(31, 17) == pytest.approx((x - 31, y - 17, width, height), abs=0.1)
