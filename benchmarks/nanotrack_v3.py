"""NanoTrack V3 behind OpenCV's `init` and `update`, since OpenCV runs only V2.

Its two ONNX files and the three settings below are from github.com/HonglinChu/SiamTrackers.
"""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime

PENALTY, WINDOW_INFLUENCE, SIZE_RATE = 0.138, 0.455, 0.348
TEMPLATE_PX, SEARCH_PX = 127, 255
OFFSETS = 16 * np.stack(np.meshgrid(*[np.arange(-7, 8)] * 2), -1).reshape(-1, 2)
HANNING = (np.hanning(15)[:, None] * np.hanning(15)).ravel()


@cache
def load(path: Path, any_size: bool) -> onnxruntime.InferenceSession:
    model, options = onnx.load(path), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if any_size:  # The backbone's file names only the search crop's.
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.ClearField("shape")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def padded_size(sizes: np.ndarray) -> np.ndarray:
    return np.sqrt((sizes + sizes.sum(-1, keepdims=True) / 2).prod(-1))


class NanoTrackV3:
    def __init__(self, models: Path) -> None:
        self._backbone = load(models / "nanotrack_v3_backbone.onnx", any_size=True)
        self._head = load(models / "nanotrack_v3_head.onnx", any_size=False)

    def init(self, frame, box) -> None:
        corner, self._size = np.reshape(box, (2, 2)).astype(float)
        self._center, self._mean = corner + (self._size - 1) / 2, cv2.mean(frame)[:3]
        self._template, _ = self._encode(frame, TEMPLATE_PX)

    def update(self, frame):
        search, zoom = self._encode(frame, SEARCH_PX)
        classes, edges = self._head.run(None, {"input1": self._template, "input2": search})
        background, target = classes.reshape(2, -1)
        before, after = edges.reshape(2, 2, -1).transpose(0, 2, 1)
        sizes = (before + after) / zoom
        growth = np.log(padded_size(sizes) / padded_size(self._size))
        reshaping = np.log(sizes / self._size) @ (1, -1)
        penalties = np.exp(PENALTY * (1 - np.exp(abs(growth) + abs(reshaping))))
        scores = penalties / (1 + np.exp(background - target))
        best = (scores + WINDOW_INFLUENCE * (HANNING - scores)).argmax()
        far_corner = frame.shape[1], frame.shape[0]
        move = (OFFSETS[best] + (after[best] - before[best]) / 2) / zoom
        resizing = SIZE_RATE * scores[best] * (sizes[best] - self._size)
        self._center = (self._center + move).clip(0, far_corner)
        self._size, self._score = (self._size + resizing).clip(10, far_corner), scores[best]
        return True, (*(self._center - self._size / 2), *self._size)

    def getTrackingScore(self) -> float:  # noqa: N802
        return float(self._score)

    def _encode(self, frame, side: int):
        zoom = TEMPLATE_PX / padded_size(self._size)
        x, y = (side - 1) / 2 - zoom * self._center
        matrix = np.array([[zoom, 0, x], [0, zoom, y]])
        crop = cv2.warpAffine(frame, matrix, (side, side), borderValue=self._mean)
        return self._backbone.run(None, {"input": cv2.dnn.blobFromImage(crop)})[0], zoom
