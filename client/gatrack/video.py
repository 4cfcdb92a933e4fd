"""Reading frames from a video file, a folder of images or a camera, upright and in BGR."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import cv2
import numpy as np
from natsort import natsorted, ns
from numpy.typing import NDArray

from gatrack.errors import VideoError

if TYPE_CHECKING:
    import av

Pixels: TypeAlias = NDArray[np.uint8]

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp"}


@dataclass(frozen=True, slots=True)
class VideoFrame:
    pixels: Pixels
    time_s: float | None
    """Seconds since the first frame. None for a folder of images, which has no clock."""


@dataclass(frozen=True, slots=True)
class Video:
    """An open source. `frames` can be read once."""

    frames: Generator[VideoFrame, None, None]
    frame_count: int | None = None
    frame_rate: float | None = None


def open_video(source: str | os.PathLike[str] | int) -> Video:
    """Open a video file, a folder of images, or the camera with the given number."""
    if isinstance(source, int):
        return Video(_camera_frames(source))
    path = Path(source)
    if path.is_dir():
        files = list_images(path)
        return Video((VideoFrame(read_image(file), None) for file in files), len(files))
    return _open_file(path)


def list_images(folder: Path) -> list[Path]:
    """The folder's images in counting order, so that 2.jpg comes before 10.jpg."""
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".")
    ]
    if not files:
        raise VideoError(f"{folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    return natsorted(files, key=lambda file: file.stem, alg=ns.IGNORECASE)


def read_image(path: Path) -> Pixels:
    try:
        data = np.fromfile(path, np.uint8)
    except OSError as error:
        raise VideoError(f"cannot read {path}: {error.strerror}") from error
    pixels = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
    if pixels is None:
        raise VideoError(f"{path} is not a whole, readable image")
    return np.asarray(pixels, np.uint8)


def _open_file(path: Path) -> Video:
    import av  # Slow to load, and most callers of the SDK never read a video.

    try:
        container = av.open(str(path.absolute()))
    except av.FFmpegError as error:
        raise VideoError(f"cannot open {path} as a video: {error.strerror}") from error
    if not container.streams.video:
        container.close()
        raise VideoError(f"{path} holds no video stream")
    stream = container.streams.video[0]
    rate = float(stream.average_rate) if stream.average_rate else None
    return Video(_file_frames(path, container), stream.frames or None, rate)


def _file_frames(
    path: Path, container: av.container.InputContainer
) -> Generator[VideoFrame, None, None]:
    import av

    count = 0
    start_s: float | None = None
    with container:
        try:
            for frame in container.decode(video=0):
                pixels = np.rot90(frame.to_ndarray(format="bgr24"), round(frame.rotation / 90))
                time_s = None
                if frame.pts is not None:
                    start_s = frame.time if start_s is None else start_s
                    time_s = frame.time - start_s
                yield VideoFrame(np.ascontiguousarray(pixels, np.uint8), time_s)
                count += 1
        except av.FFmpegError as error:
            raise VideoError(f"{path} is damaged at frame {count}: {error.strerror}") from error
    if count == 0:
        raise VideoError(f"{path} holds no frames")


def _camera_frames(number: int) -> Generator[VideoFrame, None, None]:
    camera = cv2.VideoCapture(number)
    try:
        if not camera.isOpened():
            raise VideoError(f"cannot open camera {number}")
        start_s: float | None = None
        for index in itertools.count():
            delivered, pixels = camera.read()
            if not delivered:
                raise VideoError(f"camera {number} stopped at frame {index}")
            now_s = time.monotonic()
            start_s = now_s if start_s is None else start_s
            yield VideoFrame(np.asarray(pixels, np.uint8), now_s - start_s)
    finally:
        camera.release()
