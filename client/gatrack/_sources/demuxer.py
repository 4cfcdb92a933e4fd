"""An open file or stream, as the packets that its container holds."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeAlias

import av
import numpy as np

from gatrack._sources import jpeg
from gatrack._sources.addresses import STANDARD_INPUT, host_of
from gatrack._sources.containers import opened
from gatrack._sources.display import Display
from gatrack._sources.gaps import Gaps
from gatrack._sources.levels import LEVEL_SAMPLES

Stored: TypeAlias = "av.Packet[Any]"

# Other containers only estimate their length.
_FORMATS_WITH_A_LENGTH = {"mov", "matroska", "flv"}
# FFmpeg makes up their times, mostly at 25 frames a second.
_FORMATS_WITHOUT_A_CLOCK = {"mpjpeg", "mjpeg", "jpeg_pipe", "png_pipe", "h264", "hevc"}
_MAX_PEEKED_BYTES = 256 << 20
_PIPE_TRIAL_S = 0.5


class GapError(EOFError):
    """The packets before it are whole."""


@dataclass(eq=False)
class Link:
    """What it takes to decode one opening's packets, even after that has closed."""

    number: int
    codec: av.VideoCodecContext
    aspect: Fraction | None
    time_base: Fraction
    has_clock: bool
    is_suspect: bool = True
    """Its latest JPEG was damaged, or none has come."""

    def seconds(self, stamp: int | None) -> float | None:
        return None if stamp is None else float(stamp * self.time_base)

    def is_damaged_jpeg(self, packet: Stored) -> bool:
        return self.codec.name == "mjpeg" and packet.size > 0 and jpeg.is_damaged(bytes(packet))


class Demuxer:
    def __init__(self, source: Path | str) -> None:
        """A string is an address, or stands for standard input."""
        self._source = source
        self.is_piped = source == STANDARD_INPUT
        self._address = source if isinstance(source, str) and not self.is_piped else None
        shown = host_of(self._address) if self._address else str(source)
        self.name = "standard input" if self.is_piped else shown
        # A pipe can be read only once.
        self._file = source if isinstance(source, Path) and source.is_file() else None
        self._opened, self._openings = ExitStack(), count()
        weakref.finalize(self, self._opened.close).atexit = False
        self.open()
        self.display: Display | None = None
        """Known from the first frame on."""
        self.frame_count = self.stream.frames or None
        self.frame_rate = float(self.stream.average_rate) if self.stream.average_rate else None
        self.period_s = 1 / (self.frame_rate or 25)
        self.is_live = self._keeps_time() if self.is_piped else self.is_endless

    def open(self) -> None:
        """From its start, or over a new connection."""
        self.close()
        self.container, self.stream = self._opened.enter_context(opened(self._source, self.name))
        self.format = self.container.format.name.partition(",")[0]
        self.link = Link(
            next(self._openings),
            self.stream.codec_context,
            self.stream.sample_aspect_ratio,
            self.stream.time_base or Fraction(0),
            self.format not in _FORMATS_WITHOUT_A_CLOCK,
        )
        self._unread = self.container.demux()
        self._peeked: deque[Stored | av.FFmpegError] = deque()

    def close(self) -> None:
        self._opened.close()

    @property
    def is_endless(self) -> bool:
        if not (self._address or "").startswith("http"):
            return bool(self._address)
        has_size = self.format != "hls" and (self.container.size or 0) > 0
        return not (self.container.duration or has_size)

    def skip_to_keyframe(self) -> None:
        """A stream that was joined midway is of no use before one."""
        for packet in self.packets():
            if packet.stream is self.stream and packet.is_keyframe:
                return self._peeked.appendleft(packet)

    def peek(self) -> Iterator[Stored]:
        """The video's next packets, up to a limit. They, and any error, are still to be read."""
        place = size = 0
        while place < len(self._peeked) or (size < _MAX_PEEKED_BYTES and self._read_on()):
            if isinstance(packet := self._peeked[place], av.FFmpegError):
                raise packet
            place, size = place + 1, size + packet.size
            if packet.stream is self.stream:
                yield packet

    def packets(self) -> Iterator[Stored]:
        """Of all streams. The last of each is empty."""
        while self._peeked or self._read_on():
            if isinstance(packet := self._peeked.popleft(), av.FFmpegError):
                raise packet
            yield packet

    def checked_packets(self) -> Iterator[Stored]:
        """The video's. Most decoders take a file that was cut off for a short one, unlike this."""
        reached_s, torn = 0.0, False
        gaps = Gaps(self.format, self.stream, self._file)
        for packet in self.packets():
            if gaps.is_after_one(packet, reached_s):
                shown_s = reached_s - (self.container.start_time or 0) / av.time_base
                raise GapError(f"frames are missing after {shown_s:.2f} s")
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and packet.time_base:
                reached_s = max(
                    reached_s, float((stamp + (packet.duration or 0)) * packet.time_base)
                )
            torn = packet.is_corrupt if packet.size else torn
            if packet.stream is self.stream:
                yield packet
        length_s = self._declared_length_s()
        if length_s and (torn or reached_s < 0.99 * length_s - 3 * self.period_s):
            raise EOFError(f"the file is cut off after {reached_s:.2f} s of {length_s:.2f} s")
        if missing := gaps.missing_bytes():
            raise EOFError(f"{missing:,} bytes are missing somewhere before it")

    def stamp_of(self, picture: Stored | av.VideoFrame) -> int | None:
        # AVI stores no presentation times, and FFmpeg's guesses are in decoding order.
        return picture.dts if self.format == "avi" and picture.dts is not None else picture.pts

    def display_of(self, frame: av.VideoFrame, link: Link) -> Display:
        if self.display is None:
            self.display = Display(self.name, link.codec, link.aspect, frame, self._samples())
        return self.display

    def _read_on(self) -> bool:
        try:
            self._peeked.append(next(self._unread))
        except av.FFmpegError as error:
            self._peeked.append(error)
        except StopIteration:
            return False
        return True

    def _keeps_time(self) -> bool:
        """A pipe may hold a camera, or a recording, which comes faster than it would play.

        A camera's backlog comes as fast, so only the second of two trials counts.
        """
        packets = self.peek()
        with suppress(av.FFmpegError, StopIteration):
            for _ in range(2):
                began_s, stamps = time.monotonic(), []
                while (waited_s := time.monotonic() - began_s) < _PIPE_TRIAL_S:
                    stamps.append(next(packets).dts)
            times = [self.link.seconds(stamp) or 0 for stamp in stamps if stamp is not None]
            played_s = times[-1] - times[0] if times else len(stamps) * self.period_s
            return played_s < 2 * waited_s
        return False

    def _declared_length_s(self) -> float:
        if self.format == "avi":
            return float(self.stream.frames * self.link.time_base)
        declared = self.format in _FORMATS_WITH_A_LENGTH and self.container.duration
        return (declared or 0) / av.time_base

    def _samples(self) -> Iterator[av.VideoFrame]:
        """Keyframes from all over the video, through a second opening of it."""
        if self.is_live or not (self._file or self._address):
            return
        with opened(self._source, self.name) as (container, stream):
            for offset in np.linspace(0, container.duration or 0, LEVEL_SAMPLES, dtype=int):
                with suppress(av.FFmpegError):  # Damage is reported when its turn comes.
                    container.seek((container.start_time or 0) + int(offset))
                    yield from islice(container.decode(stream), 1)
