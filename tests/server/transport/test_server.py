"""Sessions, limits and the server's life, through the contract alone."""

import itertools
import signal
import socket
import struct
import subprocess
import sys
import zlib
from urllib.parse import urlsplit

import cv2
import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import gatrack
from clips import encode
from gatrack.v1 import tracker_pb2 as pb
from gatrack.v1.status import SESSION_KEY
from gatrack_model.backends.backend import DeviceLostError
from gatrack_model.backends.onnx_runtime import OnnxBackend
from gatrack_server.engine import engine
from gatrack_server.runtime import server as runtime
from harness import ServerProcess, boxes_of, eventually, gatrack_command, remove_edit, set_edit

NAN, INF = float("nan"), float("inf")
NOISE = np.random.default_rng(0).integers(0, 255, (360, 640, 3), np.uint8)


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    error = caught.value
    return error.code().name, dict(error.trailing_metadata()).get("gatrack-error"), error.details()


def png_declaring(width, height):
    png = bytearray(encode(NOISE[:8, :8], ".png"))
    png[16:24] = struct.pack(">II", width, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


def raw(width, height, length, format=pb.PIXEL_FORMAT_BGR):
    return {"raw": pb.RawImage(width=width, height=height, format=format, pixels=bytes(length))}


def edited(*edits):
    return {"encoded": encode(NOISE), "edits": edits}


BAD_FRAMES = [
    ({}, "INVALID_FRAME", "0 bytes"),
    ({"encoded": b""}, "INVALID_FRAME", "0 bytes"),
    ({"encoded": b"<html>404</html>"}, "INVALID_FRAME", "not a JPEG, PNG or WebP"),
    ({"encoded": encode(NOISE, ".bmp")}, "INVALID_FRAME", "not a JPEG, PNG or WebP"),
    *(
        ({"encoded": encode(NOISE, suffix)[:length]}, "INVALID_FRAME", "truncated")
        for suffix in (".jpg", ".png", ".webp")
        for length in (5, 20, 5000, -200)
    ),
    ({"encoded": png_declaring(30_000, 30_000)}, "LIMIT_EXCEEDED", "900,000,000 pixels; the"),
    ({"encoded": png_declaring(8001, 8000)}, "LIMIT_EXCEEDED", "limit is 64,000,000"),
    (raw(640, 360, 100), "INVALID_FRAME", "100 bytes of raw pixels, but 640x360"),
    (raw(640, 0, 0), "INVALID_FRAME", "640x0"),
    (raw(640, 360, 100, format=0), "INVALID_FRAME", "format 0"),
    (raw(2**32 - 1, 2**32 - 1, 3), "LIMIT_EXCEEDED", "64,000,000"),
    (edited(set_edit("x", (5, 5, 0, 9))), "INVALID_BOX", "(5, 5, 0, 9) is empty"),
    (edited(set_edit("x", (50, 50, -9, -9))), "INVALID_BOX", "is empty"),
    (edited(set_edit("x", (NAN, 5, 9, 9))), "INVALID_BOX", "(nan, 5, 9, 9) is not finite"),
    (edited(set_edit("x", (5, 5, INF, 9))), "INVALID_BOX", "not finite"),
    (edited(set_edit("x", (640, 5, 9, 9))), "INVALID_BOX", "outside the 640x360 frame"),
    (edited(set_edit("x", (0.2, 0.3, 0.1, 0.4))), "INVALID_BOX", "not fractions"),
    (edited(pb.Edit(target_id="x", set={})), "INVALID_BOX", "no box"),
    (edited(pb.Edit(target_id="x")), "INVALID_INPUT", "not a set, move or remove"),
    (edited(set_edit("", (5, 5, 9, 9))), "INVALID_INPUT", "0 characters"),
    (edited(set_edit("x" * 129, (5, 5, 9, 9))), "INVALID_INPUT", "1 to 128"),
    (edited(remove_edit("nobody")), "UNKNOWN_TARGET", "'nobody'"),
    (edited(*(set_edit(str(n), (5, 5, 9, 9)) for n in range(257))), "LIMIT_EXCEEDED", "is 256"),
    (edited(*[set_edit("x", (5, 5, 9, 9))] * 1025), "LIMIT_EXCEEDED", "1,024 edits"),
]


def test_bad_frames_are_named_and_the_session_goes_on(served, clip):
    stream = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0]))
    for frame, code, words in BAD_FRAMES:
        error = stream.ask(**frame).error
        assert pb.ErrorCode.Name(error.code) == f"ERROR_CODE_{code}", words
        assert words in error.message
        start = pb.StartSessionRequest(frame=pb.Frame(**frame))
        status, name, details = refusal(served.stub.StartSession, start)
        assert (status, name) == ("INVALID_ARGUMENT", f"ERROR_CODE_{code}")
        assert words in details
    assert boxes_of(stream.ask(encoded=clip.jpegs[1]))["a"].iou(clip.ball[1]) > 0.7
    assert served.metric("sessions") == served.metric("targets") == 1
    assert served.metric("frames_total", outcome="refused") == 2 * len(BAD_FRAMES)


@pytest.mark.parametrize(("width", "height"), [(320, 180), (360, 640)])
def test_a_frame_of_another_size_is_refused_by_name(served, clip, width, height):
    stream = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0]))
    message = stream.ask(encoded=encode(cv2.resize(clip.frames[1], (width, height)))).error.message
    assert f"is {width}x{height}, but this session's frames are 640x360" in message


def test_every_pixel_format_gives_the_same_box(served, clip):
    def box(conversion, format):
        pixels = clip.frames[2] if conversion is None else cv2.cvtColor(clip.frames[2], conversion)
        image = pb.RawImage(width=640, height=360, format=format, pixels=pixels.tobytes())
        stream = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0]))
        return boxes_of(stream.ask(raw=image))["a"]

    expected = box(None, pb.PIXEL_FORMAT_BGR)
    assert box(cv2.COLOR_BGR2RGB, pb.PIXEL_FORMAT_RGB) == expected
    assert box(cv2.COLOR_BGR2BGRA, pb.PIXEL_FORMAT_BGRA) == expected
    assert box(cv2.COLOR_BGR2RGBA, pb.PIXEL_FORMAT_RGBA) == expected


def test_a_session_outlives_its_stream_and_holds_no_slot_meanwhile(served, clip):
    whole = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0], b=clip.fish[0]))
    expected = [whole.ask(encoded=jpeg) for jpeg in clip.jpegs[1:6]]
    whole.finish()
    session_id = served.start_session(clip.jpegs[0], a=clip.ball[0], b=clip.fish[0])
    for index in range(1, 6):
        assert served.metric("free_slots") == 1024
        stream = served.open(session_id)
        assert (stream.opened.frames_applied, served.metric("free_slots")) == (index, 1022)
        assert stream.ask(encoded=clip.jpegs[index]) == expected[index - 1]
        stream.finish()
        # Another session overwrites the slots that were just given back.
        other = served.open(served.start_session(encode(NOISE), x=(9, 9, 50, 50), y=(0, 0, 9, 9)))
        other.finish()
    assert served.session(session_id).last_answer == expected[-1]


def test_a_newer_stream_supersedes_the_older(served, clip):
    session_id = served.start_session(clip.jpegs[0], a=clip.ball[0])
    older, newer = served.open(session_id), served.open(session_id)
    assert refusal(older.answer)[:2] == ("ABORTED", "ERROR_CODE_SESSION_SUPERSEDED")
    assert boxes_of(newer.ask(encoded=clip.jpegs[1]))["a"].iou(clip.ball[1]) > 0.7
    assert served.metric("streams") == 1


def test_idle_sessions_expire_and_active_ones_do_not(serve, clip):
    served = serve(idle_timeout_s=0.2)
    detached, silent, active = (served.start_session(clip.jpegs[0], a=clip.ball[0]) for _ in "abc")
    silent_stream, active_stream = served.open(silent), served.open(active)
    served.clock.now = 0.15
    active_stream.ask(encoded=clip.jpegs[1])
    served.clock.now = 0.3

    status, _, details = refusal(silent_stream.answer)
    assert (status, "expired after 0.2 s" in details) == ("NOT_FOUND", True)
    assert refusal(served.open, detached)[:2] == ("NOT_FOUND", "ERROR_CODE_SESSION_NOT_FOUND")
    assert served.session(active).attached
    assert served.metric("sessions_ended_total", cause="expired") == 2
    assert (served.metric("targets"), served.metric("free_slots")) == (1, 1023)


def test_a_full_server_refuses_retryably(serve, clip):
    served = serve(max_sessions=2, max_targets=3)
    full = ("RESOURCE_EXHAUSTED", "ERROR_CODE_SERVER_FULL")
    first, second = (
        served.start_session(clip.jpegs[0], a=clip.ball[0], b=clip.fish[0]) for _ in "ab"
    )
    assert refusal(served.start_session, clip.jpegs[0])[:2] == full

    stream = served.open(first)
    assert refusal(served.open, second)[:2] == full
    assert served.metric("free_slots") == 1
    more = [set_edit(name, clip.ball[1]) for name in "cd"]
    assert "the limit is 3" in stream.ask(encoded=clip.jpegs[1], edits=more).error.message
    swapped = stream.ask(encoded=clip.jpegs[1], edits=[*more, remove_edit("a")])
    assert list(boxes_of(swapped)) == ["b", "c", "d"]
    corrected = stream.ask(encoded=clip.jpegs[2], edits=[set_edit("b", clip.ball[2])])
    assert boxes_of(corrected)["b"] == clip.ball[2]

    served.stub.EndSession(pb.EndSessionRequest(session_id=first))
    assert refusal(stream.answer)[0] == "NOT_FOUND"
    stream = served.open(second)
    other = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0]))
    assert "0 of its 3 slots" in other.ask(encoded=clip.jpegs[1], edits=more[:1]).error.message
    assert list(boxes_of(stream.ask(encoded=clip.jpegs[1]))) == ["a", "b"]


def test_detached_sessions_stay_within_their_memory(serve, clip):
    served = serve(session_memory_mb=1)
    with pytest.raises(grpc.RpcError, match="1 MB of session memory"):
        for _ in range(10):
            served.start_session(clip.jpegs[0], a=clip.ball[0])
    assert served.metric("sessions") >= 1


def test_a_stream_that_breaks_the_protocol_is_told_how(served, clip):
    frame = pb.TrackRequest(frame=pb.Frame(encoded=clip.jpegs[0]))
    opening = pb.TrackRequest(open={"session_id": served.start_session(clip.jpegs[0])})
    live = pb.TrackRequest(open={"session_id": opening.open.session_id, "mode": "STREAM_MODE_LIVE"})
    for requests, words in [
        ([], "begin with `open`"),
        ([frame], "begin with `open`"),
        ([pb.TrackRequest(open={"mode": 9})], "mode 9"),
        ([opening, frame, opening], "must be a frame"),
        ([live, frame, opening], "must be a frame"),
    ]:
        status, _, details = refusal(list, served.stub.Track(iter(requests)))
        assert (status, words in details) == ("INVALID_ARGUMENT", True)


def test_a_bug_in_one_frame_leaks_no_detail_and_spares_the_session(serve, clip, monkeypatch):
    served = serve(workers=1)
    stream = served.open(served.start_session(clip.jpegs[0], a=clip.ball[0]))
    with monkeypatch.context() as patch:
        patch.setattr(engine, "decode", lambda *_: {}["secret"])
        error = stream.ask(encoded=clip.jpegs[1]).error
        status, _, details = refusal(served.start_session, clip.jpegs[0])
    assert (error.code, status) == (pb.ERROR_CODE_INTERNAL, "INTERNAL")
    assert "secret" not in error.message + details
    assert "a" in boxes_of(stream.ask(encoded=clip.jpegs[1]))


@pytest.mark.parametrize("method", ["start", "step"])
def test_a_failed_batch_fails_only_its_frames(serve, clip, monkeypatch, method):
    served = serve(max_batch=1)
    targets = {"a": clip.ball[0], "b": clip.fish[0]}
    spared, failing = (served.open(served.start_session(clip.jpegs[0], **targets)) for _ in "ab")
    run, calls = getattr(OnnxBackend, method), itertools.count()
    with monkeypatch.context() as patch:
        # The frame's first batch succeeds, and its second finds no memory.
        patch.setattr(OnnxBackend, method, lambda *a: np.ones(2**55) if next(calls) else run(*a))
        edits = [set_edit(name, clip.ball[9]) for name in "ac"] * (method == "start")
        assert failing.ask(encoded=clip.jpegs[9], edits=edits).error.code == pb.ERROR_CODE_INTERNAL
    for jpeg in clip.jpegs[1:4]:
        assert failing.ask(encoded=jpeg).result == spared.ask(encoded=jpeg).result
    assert (served.metric("free_slots"), served.metric("frame_memory_bytes")) == (1020, 0)


@pytest.mark.parametrize("where", ["server", "in process"])
@pytest.mark.parametrize(("method", "value"), [("step", NAN), ("step", INF), ("start", NAN)])
def test_a_number_that_is_not_finite_fails_its_frame_and_leaves_no_trace(
    serve, clip, monkeypatch, where, method, value
):
    def spoiled(*given):
        found = run(*given)
        (found.nodes[0]["template"] if found.nodes else found.boxes).flat[-1] = value
        return found

    client = serve().client if where == "server" else gatrack.LocalClient(device="cpu")
    spared, failing = (client.start_session(clip.jpegs[0], clip.ball[0]) for _ in "ab")
    run, edits = getattr(OnnxBackend, method), [gatrack.SetTarget("b", clip.fish[9])]
    with monkeypatch.context() as patch, pytest.raises(gatrack.InternalError, match="NaN"):
        patch.setattr(OnnxBackend, method, spoiled)
        failing.update(gatrack.Frame(clip.jpegs[9], edits=edits))
    for jpeg in clip.jpegs[1:4]:
        assert failing.update(jpeg).targets == spared.update(jpeg).targets


def test_a_lost_device_stops_the_server(served, clip, monkeypatch):
    def lost(*_):
        raise DeviceLostError

    with served.client.start_session(clip.jpegs[0], clip.ball[0]) as session:
        monkeypatch.setattr(OnnxBackend, "step", lost)
        with pytest.raises(gatrack.ServerUnavailableError):
            session.update(clip.jpegs[1])
    eventually(lambda: served.metric("sessions") == 0)
    assert refusal(served.start_session, clip.jpegs[0])[0] == "UNAVAILABLE"


def test_a_batch_that_memory_cannot_hold_shows_at_start_up(serve):
    with pytest.raises(gatrack.ConfigurationError, match=r"lower --max-batch.*MemoryError"):
        serve(max_batch=10**14)


@pytest.mark.parametrize(("device", "is_told"), [("auto", True), ("cpu", False)])
def test_a_gpu_that_cannot_be_used_is_named_at_start_up(
    serve, monkeypatch, caplog, device, is_told
):
    monkeypatch.setattr(runtime, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr("gatrack_model.backends.devices.has_nvidia_gpu", lambda: False)
    assert serve(device=device).client.info().device == "cpu"
    assert ('install "gatrack[cuda]"' in caplog.text) == is_told


def test_the_plain_flow_takes_a_box_and_then_only_frames(served, clip):
    def start(*edits, box=clip.ball[0]):
        frame, box = pb.Frame(encoded=clip.jpegs[0], edits=edits), pb.Box(**box._asdict())
        return served.stub.StartSession(pb.StartSessionRequest(frame=frame, box=box))

    def track(requests, *ids):
        return list(served.stub.Track(iter(requests), metadata=[(SESSION_KEY, n) for n in ids]))

    started = start(set_edit("fish", clip.fish[0]))
    assert boxes_of(started.answer) == {"0": clip.ball[0], "fish": clip.fish[0]}
    frames = [pb.TrackRequest(frame={"id": n, "encoded": clip.jpegs[n]}) for n in range(1, 12)]
    answers = [response.answer for response in track(frames, started.session_id)]
    assert [answer.frame_id for answer in answers] == list(range(1, 12))
    assert boxes_of(answers[-1])["0"].iou(clip.ball[11]) > 0.7
    assert served.session(started.session_id).frames_applied == 12

    opening = pb.TrackRequest(open={"session_id": started.session_id})
    for call, status, words in [
        (lambda: start(set_edit("0", clip.fish[0])), "INVALID_ARGUMENT", "both by `box`"),
        (lambda: start(box=gatrack.Box(0, 0, 0, 0)), "INVALID_ARGUMENT", "is empty"),
        (lambda: track(frames), "INVALID_ARGUMENT", SESSION_KEY),
        (lambda: track(frames, "unknown"), "NOT_FOUND", "'unknown'"),
        (lambda: track(frames, "x" * 129), "INVALID_ARGUMENT", "129 characters"),
        (lambda: track(frames, started.session_id, "other"), "INVALID_ARGUMENT", "2 times"),
        (lambda: track([opening], started.session_id), "INVALID_ARGUMENT", "must be a frame"),
    ]:
        found, _, details = refusal(call)
        assert (found, words in details) == (status, True)


def test_health_reflection_and_metrics(process, clip):
    with grpc.insecure_channel(process.address) as channel:
        for service in "", "gatrack.v1.Tracker":
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        assert "gatrack.v1.Tracker" in ProtoReflectionDescriptorDatabase(channel).get_services()

    before = process.metrics()
    with gatrack.Client(process.address) as client:
        client.start_session(clip.jpegs[0], [clip.ball[0], clip.fish[0]]).update(clip.jpegs[1])
        during = process.metrics()
    after = process.metrics()
    for key, growth in {
        ("gatrack_sessions",): 1,
        ("gatrack_targets",): 2,
        ("gatrack_queue_depth",): 0,
        ("gatrack_batch_size_sum",): 2,
        ("gatrack_frames_total", "tracked"): 2,
        **{("gatrack_stage_seconds_count", s): 2 for s in ("decode", "queue", "network", "total")},
    }.items():
        assert during[key] - before[key] == growth, key
    assert after["gatrack_targets",] == before["gatrack_targets",]


def test_sigterm_ends_idle_streams_and_exits_cleanly(clip):
    with ServerProcess.start("--stop-grace-s=600") as server, gatrack.Client(server.address) as c:
        check = [sys.executable, "-m", "gatrack_server.healthcheck"]
        environment = {"GATRACK_METRICS_PORT": str(urlsplit(server.metrics_url).port)}
        assert subprocess.run(check, env=environment, check=False).returncode == 0
        session = c.start_session(clip.jpegs[0], clip.ball[0])
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.process.stderr.read()
        with pytest.raises(gatrack.ServerUnavailableError, match="stopping"):
            session.update(clip.jpegs[1])
        assert subprocess.run(check, env=environment, check=False).returncode == 1


@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_port_in_use_is_named(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        done = gatrack_command("serve", "--port=0", "--metrics-port=0", flag, port)
    assert done.returncode == 1
    assert f"127.0.0.1:{port}: Address already in use; choose another {flag}" in done.stderr


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        (["--model=missing.safetensors"], {}, "no model file missing.safetensors"),
        (["--device=cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "CUDA GPU"),
        (["--device=tpu"], {}, "unknown device 'tpu'"),
        (
            [],
            {"GATRACK_MAX_TARGETS": "none"},
            "--max-targets (GATRACK_MAX_TARGETS) cannot be 'none'",
        ),
    ],
)
def test_a_bad_setting_is_named(flags, environment, words):
    done = gatrack_command("serve", "--port=0", "--metrics-port=0", *flags, env=environment)
    assert done.returncode == 1
    assert words in done.stderr
    assert "Traceback" not in done.stderr
