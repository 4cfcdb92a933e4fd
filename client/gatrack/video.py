"""Reading frames from a video, a folder of images, a camera or a stream, upright and in BGR."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path

from gatrack._sources.addresses import check_address, is_address, without_secrets
from gatrack._sources.images import (
    IMAGE_SUFFIXES,
    TIFF_SUFFIXES,
    Images,
    list_images,
    read_image,
)
from gatrack._sources.levels import Pixels
from gatrack._sources.live import Shots, camera_shots, newest_frames
from gatrack.errors import VideoError

__all__ = [
    "IMAGE_SUFFIXES",
    "Pixels",
    "Video",
    "VideoFrame",
    "is_address",
    "list_images",
    "open_video",
    "read_image",
    "without_secrets",
]


@dataclass(frozen=True, slots=True)
class VideoFrame:
    pixels: Pixels
    time_s: float | None
    """Seconds since the source's first frame. None for images, which have no clock."""
    index: int
    """Counted from 0. A live source leaves out the numbers of the frames that nobody took."""


@dataclass(frozen=True, slots=True)
class Video:
    """An open source. `frames` can be read once, and closing it closes the source."""

    frames: Generator[VideoFrame, None, None]
    name: str
    """Safe to show: of an address, only the host and port."""
    frame_rate: float | None = None
    live: bool = False
    _count: Callable[[], int | None] = field(default=lambda: None, repr=False)
    _stored: Callable[[], tuple[int, int] | None] = field(default=lambda: None, repr=False)

    @property
    def frame_count(self) -> int | None:
        """Of the whole source: what it declares, until reading has found its end."""
        return self._count()

    @property
    def stored_size(self) -> tuple[int, int] | None:
        """A video's upright width and height before its pixels are made square.

        None until a frame has been read, and for images and live sources.
        """
        return self._stored()


def open_video(
    source: str | os.PathLike[str] | int,
    *,
    start: int = 0,
    end: int | None = None,
    reverse: bool = False,
    reconnect_s: float = 60,
) -> Video:
    """Open a video, a folder of images, a TIFF stack, an RTSP or HTTP address, or camera `source`.

    It gives frames `start` to `end`, both included, or with `reverse` from `end` back to `start`.
    A live source gives its newest frame, and after a break is tried again for `reconnect_s`.
    """
    if start < 0 or (end is not None and end < start):
        raise VideoError(f"frames count from 0 upwards, so there are none from {start} to {end}")

    def live(name: str, connect: Callable[[], Shots], rate: float | None = None) -> Video:
        if start or reverse:
            raise VideoError(f"{name} is live, so it cannot start later or run in reverse")
        frames = (VideoFrame(*frame) for frame in newest_frames(name, connect, end, reconnect_s))
        return Video(frames, name, rate, live=True)

    if isinstance(source, int):
        return live(f"camera {source}", lambda: camera_shots(source))
    text, path = os.fspath(source), Path(source)
    remote = is_address(text)
    if not remote and (path.is_dir() or path.suffix.lower() in TIFF_SUFFIXES):
        images = Images(path)
        frames = (VideoFrame(*frame) for frame in images.frames(start, end, reverse))
        return Video(frames, path.absolute().name, _count=lambda: images.count)

    from gatrack._sources.video_file import (
        VideoFile,  # PyAV is slow to load, and most callers need none.
    )

    file = VideoFile(check_address(text) if remote else path)
    if file.is_live:
        return live(file.name, file.shots, file.frame_rate)
    read = file.backwards if reverse else file.forwards
    frames = (VideoFrame(*frame) for frame in read(start, end))
    name = file.name if remote else path.name
    return Video(
        frames,
        name,
        file.frame_rate,
        _count=lambda: file.frame_count,
        _stored=lambda: file.display.stored_size if file.display else None,
    )
