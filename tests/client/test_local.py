"""What is particular to tracking in process. test_sdk.py has what all clients share."""

import gc
import itertools
import json
import os
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
from cvat_sdk.auto_annotation import TrackableShape

import gatrack
from clips import without
from gatrack import Frame, MoveTarget, Point, RemoveTarget, SetTarget
from gatrack._settings import SERVER_ONLY, TrackingSettings
from gatrack.integrations import cvat
from gatrack_model.backends.onnx_runtime import OnnxBackend
from gatrack_server.runtime.settings import Settings
from harness import eventually


def run(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize("family", ["fast", "siamgat", "cgacd", "accurate"])
def test_the_results_are_a_server_s(serve, checkpoint, small_sam, clip, family):
    masks = family == "accurate"
    model = str({"fast": "fast", "accurate": small_sam, **checkpoint}[family])
    settings = {"model": model, "preset": "otb" * (family == "siamgat"), "max_batch": 1}
    edits = {1: [SetTarget("b", Point(*clip.fish[1].center) if masks else clip.fish[1])]}
    edits |= {3: [MoveTarget("0", clip.ball[3].center)], 4: [RemoveTarget("0")]}
    images = [clip.jpegs[1], without(clip.frames[2], clip.ball[2]), b"junk", *clip.frames[3:5]]

    def outcomes(client):
        with client.start_session(clip.frames[0], clip.ball[0], masks=masks) as session:
            yield session.first_result
            for n, image in enumerate(images, 1):
                try:
                    yield session.update(Frame(image, timestamp=n / 8, edits=edits.get(n, ())))
                except gatrack.GatrackError as error:
                    yield type(error), str(error)

    with gatrack.LocalClient(device="cpu", threads=1, **settings) as local:
        assert list(outcomes(local)) == list(outcomes(serve(**settings).client))


def test_it_needs_no_pytorch_process_or_socket_and_leaves_thread_settings_alone():
    code = """
import json, sys, cv2, numpy, psutil, gatrack
cv2.setNumThreads(3)
frame = numpy.random.default_rng(0).integers(0, 255, (240, 320, 3), "uint8")
tracker = gatrack.Tracker(port=1, idle_timeout_s=1, threads="2", max_frame_pixels=1e8)
tracker.init(frame, (9, 9, 50, 50))
found, _ = tracker.update(frame)
me, heavy = psutil.Process(), {"torch", "pydantic", "gatrack_server"} & set(sys.modules)
print(json.dumps([found, cv2.getNumThreads(), [*heavy], me.children(), me.net_connections("all")]))
# It must also exit quietly in the middle of a video.
results = gatrack.LocalClient().start_session(frame, (9, 9, 50, 50)).track([frame] * 99999)
next(results)
"""
    assert run(code, stdin=subprocess.DEVNULL) == [True, 3, [], [], []]


@pytest.mark.parametrize(
    ("missing", "model", "words"),
    [("cv2", "fast", "gatrack[opencv]"), ("torch", "accurate", "gatrack[accurate]")],
)
def test_a_missing_package_is_named_with_its_extra(missing, model, words):
    code = f"""
import json, sys
sys.modules["{missing}"] = None
import gatrack
try:
    gatrack.Tracker(model="{model}")
except gatrack.ConfigurationError as error:
    print(json.dumps(str(error)))
"""
    assert words in run(code)


BUSY = """
import gatrack, json, numpy, os, threading, time
frame = numpy.random.default_rng(0).integers(0, 255, (240, 320, 3), "uint8")
client = gatrack.LocalClient({model!r}, threads=2, max_batch=2)
def follow():
    with client.start_session(frame, [(9, 9, 50, 50), (99, 99, 50, 50)]) as session:
        return len(session.update(frame).targets)
follow()
"""


@pytest.mark.parametrize("family", ["fast", "cgacd"])
def test_a_thread_tracks_on_after_the_main_one_has_returned(checkpoint, family):
    late = "threading.Timer(0.3, lambda: print(follow())).start()"
    assert run(BUSY.format(model=str(checkpoint.get(family, family))) + late, timeout=60) == 2


def test_a_forked_child_tracks_and_frees_its_dropped_trackers():
    code = """
def drop():
    gatrack.Tracker(max_sessions=1).init(frame, (9, 9, 50, 50))
    while gatrack.Tracker(max_sessions=1)._client._sessions:
        time.sleep(0.01)
drop()
if not os.fork():
    drop()
    print(follow(), flush=True)
    os._exit(0)
os.wait()
"""
    quiet = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run(BUSY.format(model="fast") + code, timeout=60, env=quiet) == 2


def test_a_program_may_exit_while_a_daemon_thread_tracks():
    code = """
def forever(session):
    try:
        while True:
            session.update(frame)
    except gatrack.SessionClosedError:
        pass
session = client.start_session(frame, (9, 9, 50, 50))
threading.Thread(target=forever, args=[session], daemon=True).start()
time.sleep(0.1)
print(1)
"""
    assert run(BUSY.format(model="fast") + code, timeout=60) == 1


@pytest.mark.parametrize("family", ["fast", "cgacd"])
def test_a_dropped_client_lets_go_of_its_model_and_threads(checkpoint, clip, family):
    def is_gone():
        gc.collect()
        return backend() is None and set(threading.enumerate()) <= before

    before = set(threading.enumerate())
    client = gatrack.LocalClient(checkpoint.get(family, family), max_batch=1)
    backend = weakref.ref(client._core.backend)
    results = client.start_session(clip.frames[0], clip.ball[0], live=True).track(clip.frames[1:2])
    del client
    gc.collect()
    assert [result.frame_id for result in results] == [1]
    del results
    eventually(is_gone)


def test_a_start_that_a_close_overtakes_is_refused(clip, monkeypatch):
    client, start = gatrack.LocalClient(), OnnxBackend.start
    monkeypatch.setattr(OnnxBackend, "start", lambda *given: client.close() or start(*given))
    with pytest.raises(gatrack.SessionClosedError):
        client.start_session(clip.frames[0], clip.ball[0])


def test_a_local_server_is_shared_and_ends_with_its_program():
    code = """
import json, numpy, psutil, gatrack
assert gatrack.local_server(threads=1) == (address := gatrack.local_server(threads=1))
first = gatrack.Client(address).start_session(numpy.zeros((99, 99), "uint8"), (9, 9, 50, 50))
first.close()
print(json.dumps([first.first_result.box, [child.pid for child in psutil.Process().children()]]))
"""
    box, [child] = run(code)
    assert box == [9, 9, 50, 50]
    eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie")


def test_every_setting_of_a_server_is_either_taken_or_ignored(monkeypatch):
    assert sorted([*SERVER_ONLY, *TrackingSettings._fields]) == sorted(Settings.model_fields)
    assert Settings(threads=1).tracking == TrackingSettings()
    monkeypatch.setenv("GATRACK_MODEL", "absent.safetensors")
    with pytest.raises(gatrack.ConfigurationError, match="absent"):
        gatrack.Tracker(max_load=7)
    with gatrack.LocalClient() as client:
        assert client.info().model == "fast"


def test_a_source_may_reuse_its_array(clip):
    def reused(buffer):
        for frame in clip.frames[1:12]:
            buffer[:] = frame
            yield buffer

    with gatrack.LocalClient() as client:
        one, other = (client.start_session(clip.frames[0], clip.ball[0]) for _ in "ab")
        assert [*one.track(reused(clip.frames[0].copy()))] == [*other.track(clip.frames[1:12])]


def test_a_failed_batch_leaves_the_session_as_it_was(clip, monkeypatch):
    step, calls = OnnxBackend.step, itertools.count()
    with gatrack.LocalClient(threads=2) as client:
        boxes = [clip.ball[0], clip.fish[0]]
        failing, spared = (client.start_session(clip.frames[0], boxes) for _ in "ab")
        with monkeypatch.context() as patch, pytest.raises(gatrack.InternalError, match="Memory"):
            patch.setattr(
                OnnxBackend, "step", lambda *a: np.ones(2**55) if next(calls) else step(*a)
            )
            failing.update(clip.frames[9])
        for frame in clip.frames[1:4]:
            assert failing.update(frame).targets == spared.update(frame).targets


def test_closing_ends_the_sessions_and_frees_their_places(clip):
    client = gatrack.LocalClient(max_sessions=1, max_targets=1)
    with pytest.raises(gatrack.InvalidBoxError):
        client.start_session(clip.frames[0], (0, 0, 0, 0))
    with (
        client.start_session(clip.frames[0], clip.ball[0]) as first,
        pytest.raises(gatrack.ServerFullError, match="limit of 1 sessions"),
    ):
        client.start_session(clip.frames[0])
    first.close()
    second = client.start_session(clip.frames[0], clip.ball[0])
    results = second.track(itertools.repeat(clip.frames[1]))
    next(results)
    client.close()
    for call in client.info, lambda: first.update(clip.frames[1]), lambda: list(results):
        with pytest.raises(gatrack.SessionClosedError):
            call()
    with pytest.raises(gatrack.SessionClosedError):
        list(second.track(clip.frames))


def test_a_dropped_tracker_frees_its_slot(clip):
    (tracker := gatrack.Tracker(max_targets=2)).init(clip.frames[0], clip.ball[0])
    pool = tracker._client._core.backend.pool
    assert pool.free == 1
    del tracker
    gc.collect()
    eventually(lambda: pool.free == 2)


def test_the_cvat_function_s_idle_shapes_make_room_and_can_go_on(clip, monkeypatch):
    function, now = cvat.create(max_targets=1), [time.monotonic()]
    monkeypatch.setattr(cvat, "monotonic", lambda: now[0])
    states = []
    for box in clip.ball[0], clip.fish[0]:
        shape = TrackableShape(type="rectangle", points=box.xyxy)
        states.append(function.init_tracking_state(None, clip.jpegs[0], shape))
        now[0] += 1000
    shape = function.track(None, clip.jpegs[1], states[0])
    assert gatrack.Box.from_xyxy(*shape.points).iou(clip.ball[1]) > 0.7
