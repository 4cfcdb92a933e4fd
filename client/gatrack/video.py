"""Reading frames from a video file, a folder of images or a camera, upright and in BGR."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Generator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeAlias

import cv2
import numpy as np
from natsort import natsorted, ns
from numpy.typing import NDArray

from gatrack.errors import VideoError

Pixels: TypeAlias = NDArray[np.uint8]

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"}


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
    if isinstance(source, str) and (url := re.match(r"\w\w+://", source)):
        raise VideoError(f"cannot open {url[0]} addresses; give a file, a folder or a camera")
    path = Path(source)
    if path.is_dir():
        files = list_images(path)
        return Video((VideoFrame(read_image(file), None) for file in files), len(files))
    from gatrack._video_file import VideoFile  # PyAV is slow to load, and most callers need none.

    video = VideoFile(path)
    frames = (VideoFrame(*frame) for frame in video.frames())
    return Video(frames, video.frame_count, video.frame_rate)


def list_images(folder: Path) -> list[Path]:
    """The folder's images in counting order, so that 2.jpg comes before 10.jpg."""
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".")
    ]
    if not files:
        raise VideoError(f"{folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    by_stem: dict[str, Path] = {}
    for file in files:
        if (other := by_stem.setdefault(file.stem, file)) is not file:
            raise VideoError(f"{folder} holds both {other.name} and {file.name}; keep one kind")
    # Times in seconds, such as 0.25 and 0.5, are one number each.
    are_times = all(re.fullmatch(r"\d+(\.\d+)?", stem) for stem in by_stem)
    stems = sorted(by_stem, key=Decimal) if are_times else natsorted(by_stem, alg=ns.IGNORECASE)
    return [by_stem[stem] for stem in stems]


def read_image(path: Path) -> Pixels:
    try:
        data = np.fromfile(path, np.uint8)
    except OSError as error:
        raise VideoError(f"cannot read {path}: {error.strerror}") from error
    pixels = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
    if pixels is None:
        raise VideoError(f"{path} is not a whole, readable image")
    return np.asarray(pixels, np.uint8)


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
