"""Driving a `FrameTracker` one request at a time, with a backend or with scripted answers."""

import numpy as np
import pytest

from gatrack import Box, SetTarget
from gatrack._frames import RawImage
from gatrack._settings import TrackingSettings
from gatrack.geometry import FrameSize
from gatrack_model.backends.backend import parked
from gatrack_model.catalog import new_tracker
from gatrack_model.decoding.images import Picture
from gatrack_model.formats.thresholds import SIAMGAT_PRESETS, AccurateThresholds, FastThresholds
from gatrack_model.tracking.scenes import SIDE, Thumbnail
from gatrack_model.tracking.values import Found, Model, Start

SIZE = FrameSize(640, 360)
FAST = Model("fast", "", "fast", FastThresholds())
ACCURATE = Model("accurate", "", "accurate", AccurateThresholds())
SIAMGAT, CGACD = (Model(name, "", name, SIAMGAT_PRESETS["otb"]) for name in ("siamgat", "cgacd"))


def on_gpu(*values, id):
    import torch

    skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
    return pytest.param(*values, id=id, marks=skip)


def opened(source, device="cpu", **settings):
    return source.open(TrackingSettings(device=device, **settings), owns_process=True)


def raw(pixels):
    return RawImage(pixels, "BGR")


class Driven:
    """A tracker whose network is `answer`, which takes a request and gives its `Found`."""

    def __init__(self, model, answer, size=SIZE, max_targets=256, lifetimes=None):
        self.tracker, self.answer = new_tracker(model, size, False, max_targets, lifetimes), answer
        self.requests, self.windows = [], []

    def job(self, pixels=None, edits=(), detections=None):
        def cut(windows):
            self.windows += [each for each in windows if not isinstance(each, Thumbnail)]
            if pixels is None:
                return [np.zeros((SIDE, SIDE, 3), np.uint8)] * len(windows)
            return Picture(self.tracker.size, pixels).cut(windows)

        plan = self.tracker.edit(edits, detections)
        return self.tracker.track(plan, cut, {name: int(name) for name in plan.ids})

    def track(self, pixels=None, edits=(), detections=None):
        """Commits it to the tracker alone. `requests` and `windows` are then this frame's."""
        self.requests, self.windows, job = [], [], self.job(pixels, edits, detections)
        try:
            self.requests.append(next(job))
            while True:
                self.requests.append(job.send(self.answer(self.requests[-1])))
        except StopIteration as end:
            self.tracker.commit(end.value)
            return end.value

    def detect(self, *detections):
        return self.track(None, (), detections)

    def mark(self, boxes, pixels=None):
        """Each target is named after its slot."""
        return self.track(pixels, [SetTarget(str(n), Box(*box)) for n, box in enumerate(boxes)])


def scripted(model, boxes, rows, size=SIZE, pixels=None):
    """Searches are answered from `rows` of centre, size and score, or by a function of the step."""

    def answer(request):
        count = len(request.crops)
        if isinstance(request, Start):
            return Found(np.ones((count, 5)), [], [{}] * count)
        found = rows(request) if callable(rows) else [next(rows) for _ in range(count)]
        return Found(np.asarray(found).astype(float).reshape(count, 5), [], [])

    (driven := Driven(model, answer, size)).mark(boxes, pixels)
    return driven


def started(backend, boxes, pixels):
    """A tracker of these boxes, whose templates are in the backend's first slots."""
    driven = Driven(backend.model, backend.run, FrameSize(*pixels.shape[1::-1]))
    marked = driven.mark(boxes, pixels).marked
    backend.write({name: int(name) for name in marked}, parked(marked))
    return driven
