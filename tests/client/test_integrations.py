"""The OpenCV-style tracker, the adapters for other libraries, and every example."""

import ast
import gc
import re
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import supervision as sv
from cvat_sdk import auto_annotation

import gatrack
from clips import Clip, mean_iou, without
from gatrack import Box
from gatrack.errors import ConfigurationError
from gatrack.integrations import cvat, got10k
from gatrack.integrations.supervision import Tracker, to_detections, to_targets
from gatrack_cli.formats.outputs import VideoWriter
from harness import eventually
from tools import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    clip, path = Clip.generate(65), tmp_path_factory.mktemp("demo") / "clip.mp4"
    with closing(VideoWriter(path, 30, 640, 360)) as movie:
        for index, frame in enumerate(clip.frames):
            movie.write(frame, index)
    return clip, path


def run_example(name, *arguments):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    for path in EXAMPLES.glob("*.py"):
        assert f"def test_the_example_{path.stem}" in tests


def test_the_example_opencv_switch(demo):
    clip, video = demo
    boxes = [Box(*ast.literal_eval(line)) for line in run_example("opencv_switch.py", video)]
    assert mean_iou(boxes, clip.ball[1:]) > 0.75


def test_the_example_detect_and_track(demo, process):
    clip, video = demo
    crossing, total = run_example("detect_and_track.py", video, process.address)
    frame = re.fullmatch(r"frame (\d+): target 1 crossed to the right", crossing)[1]
    assert clip.ball[int(frame)].center.x == pytest.approx(320, abs=15)
    assert total == "1 to the right, 0 to the left"


def test_the_guide_s_programs_count_the_ball(demo, capsys):
    detect = runpy.run_path(EXAMPLES / "detect_and_track.py")["detect"]
    page = (ROOT / "docs" / "detections.md").read_text()
    printed = []
    for code in re.findall(r"```py\n(import .*?)```", page, re.DOTALL):
        exec(code.replace("gatrack-demo/clip.mp4", str(demo[1])), {"detect": detect})
        printed.append(capsys.readouterr().out)
    assert printed == ["1 0\n", "0 ('1', '2') ()\n"]


def test_the_example_pan_tilt(demo, process):
    clip, video = demo
    rows = [line.split() for line in run_example("pan_tilt.py", video, process.address)]
    aims, centers = (np.array([row[at : at + 2] for row in rows], float) for at in (1, 4))
    assert np.abs(np.diff(aims, axis=0)).max() > 70
    np.testing.assert_allclose(aims + centers, [box.center for box in clip.ball[1:]], atol=10)


def test_a_tracker_reports_loss_as_opencv_does_and_ends_its_sessions(served, clip):
    tracker = gatrack.Tracker.create(served.server.address)
    with pytest.raises(gatrack.InvalidInputError, match="call init"):
        tracker.update(clip.frames[0])
    tracker.init(clip.frames[0], clip.fish[0])
    tracker.init(clip.frames[0], clip.ball[0])
    found, box = tracker.update(clip.frames[1])
    assert (found, set(map(type, box)), served.metric("sessions")) == (True, {int}, 1)
    assert min(Box(*box).iou(clip.ball[1]), tracker.getTrackingScore()) > 0.7
    assert tracker.update(without(clip.frames[2], clip.ball[2])) == (False, (0, 0, 0, 0))
    del tracker
    gc.collect()
    eventually(lambda: served.metric("sessions") == 0)


@pytest.mark.parametrize("start", [gatrack.Tracker, gatrack.LocalClient, gatrack.local_server])
def test_a_bad_setting_is_named(start):
    for settings, words in [
        ({"model": Path("absent.safetensors")}, r"no model file absent\.safetensors"),
        ({"threads": 0}, "threads"),
        ({"device": "tpu"}, "unknown device"),
        ({"speed": 9}, "no setting 'speed'"),
    ]:
        with pytest.raises(ConfigurationError, match=words):
            start(**settings)


def test_got10k_runs_the_tracker(process, clip, tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(5)]
    for file, frame in zip(
        files, [*clip.frames[:4], without(clip.frames[4], clip.ball[4])], strict=True
    ):
        PIL.Image.fromarray(frame[..., ::-1]).save(file)
    boxes, _ = got10k.Tracker(server=process.address).track(files, np.array(clip.ball[0], float))
    assert mean_iou([Box(*box) for box in boxes[:4]], clip.ball[:4]) > 0.75
    assert np.array_equal(boxes[4], boxes[3])


def test_the_cvat_function_tracks_and_outlives_its_session(serve, clip):
    class Context(auto_annotation.TrackingFunctionShapeContext):
        original_shape_type = "rectangle"

    def image(pixels):
        return function.preprocess_image(Context(), PIL.Image.fromarray(pixels[..., ::-1]))

    served = serve(idle_timeout_s=0.2)
    function = cvat.create(server=served.server.address)
    assert isinstance(function.spec, auto_annotation.TrackingFunctionSpec)
    marked = auto_annotation.TrackableShape(type="rectangle", points=clip.ball[0].xyxy)
    state = function.init_tracking_state(Context(), image(clip.frames[0]), marked)
    for index in 1, 2:
        shape = function.track(Context(), image(clip.frames[index]), state)
        assert Box.from_xyxy(*shape.points).iou(clip.ball[index]) > 0.7
        served.clock.now += 1
        eventually(lambda: served.metric("sessions") == 0)
    assert function.track(Context(), image(without(clip.frames[3], clip.ball[3])), state) is None


def test_the_cvat_function_takes_more_shapes_than_there_are_slots(serve, clip):
    served = serve(max_targets=4)
    function = cvat.create(server=served.server.address)
    first, second = (
        function.preprocess_image(None, PIL.Image.fromarray(frame[..., ::-1]))
        for frame in clip.frames[:2]
    )
    marked = auto_annotation.TrackableShape(type="rectangle", points=clip.ball[0].xyxy)
    for state in [function.init_tracking_state(None, first, marked) for _ in range(6)]:
        assert Box.from_xyxy(*function.track(None, second, state).points).iou(clip.ball[1]) > 0.7
    assert served.metric("sessions") == 2


@pytest.mark.parametrize("names", [{}, {"class_name": np.array(["ball", "fish"])}])
def test_detections_get_ids_and_keep_their_classes_in_one_call(clip, names):
    xyxy = np.array([clip.ball[1].xyxy, clip.fish[1].xyxy], np.float32)
    found = sv.Detections(xyxy, None, np.float32([0.9, 0.5]), np.array([32, 0]), data=names)
    with Tracker(min_start_score=0.4, forget_after_frames=0) as tracker:
        assert len(tracker.update(clip.frames[0], sv.Detections.empty())) == 0
        with pytest.raises(gatrack.InvalidBoxError, match="detection 0"):
            tracker.update(clip.frames[1], sv.Detections(xyxy + 1000))
        assert np.array_equal(tracker.update(clip.frames[1], found).xyxy, xyxy)
        later = tracker.update(clip.frames[2])
        assert (later.tracker_id.tolist(), later.class_id.tolist()) == ([1, 2], [32, 0])
        assert later["class_name"].tolist() == (["ball", "fish"] if names else ["32", "0"])
        assert mean_iou([Box.from_xyxy(*b) for b in later.xyxy], [clip.ball[2], clip.fish[2]]) > 0.7
        assert len(tracker.update(clip.frames[3] * 0, sv.Detections.empty())["class_name"]) == 0
        assert tracker.result.ended == ("1", "2")


def test_detections_go_there_and_back(served, clip):
    xyxy = np.array([clip.ball[0].xyxy, clip.fish[0].xyxy], float)
    targets = to_targets(sv.Detections(xyxy, tracker_id=np.array([7, 3])))
    session = served.client.start_session(clip.frames[0], targets)
    first = to_detections(session.first_result, {"3": 5})
    assert (first.tracker_id.tolist(), first.class_id.tolist()) == ([7, 3], [0, 5])
    assert np.array_equal(first.xyxy, xyxy)
    assert (sv.BoxAnnotator().annotate(clip.frames[0].copy(), first) != clip.frames[0]).any()
    later = to_detections(session.update(without(clip.frames[1], clip.ball[1])))
    assert later.data["target_id"].tolist() == ["3"]
    empty = served.client.start_session(clip.frames[0], to_targets(sv.Detections.empty()))
    assert len(to_detections(empty.first_result)) == 0
