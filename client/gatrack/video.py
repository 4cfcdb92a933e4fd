"""Reading a video, a folder of images, a camera or a stream: as upright BGR frames, or packets."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gatrack._packets import OnlyFramesError, Packet
from gatrack._sources.addresses import STANDARD_INPUT, check_address, is_address, without_secrets
from gatrack._sources.images import (
    IMAGE_SUFFIXES,
    TIFF_SUFFIXES,
    Images,
    list_images,
    read_image,
)
from gatrack._sources.levels import Pixels
from gatrack._sources.live import camera_shots, newest_frames
from gatrack.errors import VideoError

if TYPE_CHECKING:
    from gatrack._sources.display import Display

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


class _Opened:
    """A source that FFmpeg reads. It gives either frames or packets, once."""

    def __init__(self, source: Path | str, start: int, end: int | None, reconnect_s: float) -> None:
        # PyAV is slow to load, and most callers need none.
        from gatrack._sources.demuxer import Demuxer

        self.source = Demuxer(source)
        self._span, self._reconnect_s = (start, end), reconnect_s
        self._taken_as: str | None = None
        self._is_checked = False
        self._refusal: str | None = None

    def frames(self, reverse: bool) -> Generator[VideoFrame, None, None]:
        from gatrack._sources import streams, video_file

        self._take("frames")
        if self.source.is_live:
            shoot = partial(streams.stream_shots, self.source, self._reconnect_s)
            yield from _as_frames(newest_frames(shoot, self._span[1]))
        else:
            read = video_file.backwards if reverse else video_file.forwards
            yield from _as_frames(read(self.source, *self._span))

    def packets(self) -> Iterator[Packet]:
        from gatrack._sources import packets

        self._take("packets")
        if self.source.is_live:
            return packets.live_packets(self.source, self._span[1], self._reconnect_s)
        return packets.recorded_packets(self.source, *self._span)

    def refusal(self) -> str | None:
        from gatrack._sources import packets

        if self._taken_as == "frames":
            return f"{self.source.name} was read as frames; open it again for its packets"
        if not self._is_checked:
            try:
                packets.check(self.source)
            except VideoError as error:
                self._refusal = str(error)
            self._is_checked = True
        return self._refusal

    def _take(self, form: str) -> None:
        if self._taken_as:
            raise VideoError(
                f"{self.source.name} was read as {self._taken_as}; open it again for its {form}"
            )
        self._taken_as = form


@dataclass(frozen=True, slots=True)
class Video:
    """An open source. Read `frames` or `packets`, once. Closing that closes the source."""

    frames: Generator[VideoFrame, None, None]
    name: str
    """Safe to show: of an address, only the host and port."""
    frame_rate: float | None = None
    live: bool = False
    packets: Generator[Packet, None, None] = field(init=False)
    """Its H.264 or H.265 as it came, in decoding order. Without `has_packets`, it raises why."""
    _count: Callable[[], int | None] = field(default=lambda: None, repr=False)
    _opened: _Opened | None = field(default=None, repr=False)
    _refusal: Callable[[], str | None] = field(default=lambda: "it has no packets", repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "packets", _packets(self._opened, self._refusal))

    @property
    def has_packets(self) -> bool:
        """Asking decodes the first picture, and leaves both `frames` and `packets` whole."""
        return self._refusal() is None

    @property
    def frame_count(self) -> int | None:
        """Of the whole source: what it declares, until reading has found its end."""
        return self._count()

    @property
    def size(self) -> tuple[int, int] | None:
        """A video's width and height as it is shown, once a frame or a packet has been read."""
        return self._display.size if self._display else None

    @property
    def stored_size(self) -> tuple[int, int] | None:
        """A video's upright width and height before its pixels are made square.

        None until a frame has been read, and for images and live sources.
        """
        return self._display.stored_size if self._display and not self.live else None

    @property
    def _display(self) -> Display | None:
        return self._opened.source.display if self._opened else None


def open_video(
    source: str | os.PathLike[str] | int,
    *,
    start: int = 0,
    end: int | None = None,
    reverse: bool = False,
    reconnect_s: float = 60,
) -> Video:
    """Open a video, a folder of images, a TIFF stack, an address, "-" or a camera's number.

    It gives frames `start` to `end`, both included, or with `reverse` from `end` back to `start`.
    A live source gives its newest frame, and after a break is tried again for `reconnect_s`.
    """
    if start < 0 or (end is not None and end < start):
        raise VideoError(f"frames count from 0 upwards, so there are none from {start} to {end}")

    def check_live(name: str) -> None:
        if start or reverse:
            raise VideoError(f"{name} is live, so it cannot start later or run in reverse")

    def only_frames(name: str, cause: str) -> Callable[[], str]:
        return lambda: str(OnlyFramesError.of(name, cause))

    if isinstance(source, int):
        check_live(name := f"camera {source}")
        frames = _as_frames(newest_frames(partial(camera_shots, source, reconnect_s), end))
        return Video(frames, name, live=True, _refusal=only_frames(name, "it gives pixels"))
    text, path = os.fspath(source), Path(source)
    place = text if source == STANDARD_INPUT else check_address(text) if is_address(text) else path
    if place is path and (path.is_dir() or path.suffix.lower() in TIFF_SUFFIXES):
        images, name = Images(path), path.absolute().name
        frames = _as_frames(images.frames(start, end, reverse))
        refusal = only_frames(name, "it holds images")
        return Video(frames, name, _count=lambda: images.count, _refusal=refusal)

    opened = _Opened(place, start, end, reconnect_s)
    file = opened.source
    name = path.name if place is path else file.name
    if file.is_live:
        check_live(name)
    return Video(
        opened.frames(reverse),
        name,
        file.frame_rate,
        file.is_live,
        lambda: None if file.is_live else file.frame_count,
        opened,
        only_frames(name, "packets cannot run in reverse") if reverse else opened.refusal,
    )


def _as_frames(
    frames: Iterator[tuple[Pixels, float | None, int]],
) -> Generator[VideoFrame, None, None]:
    return (VideoFrame(*frame) for frame in frames)


def _packets(
    opened: _Opened | None, refusal: Callable[[], str | None]
) -> Generator[Packet, None, None]:
    if (cause := refusal()) or not opened:
        raise VideoError(cause)
    yield from opened.packets()
