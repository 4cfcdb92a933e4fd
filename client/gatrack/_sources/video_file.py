"""Video files and streams through PyAV, as a player shows them."""

from __future__ import annotations

import weakref
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np

from gatrack._sources import jpeg
from gatrack._sources.addresses import host_of
from gatrack._sources.containers import opened, reason
from gatrack._sources.display import Display
from gatrack._sources.gaps import Gaps
from gatrack._sources.levels import LEVEL_SAMPLES, Pixels
from gatrack._sources.live import Shots
from gatrack.errors import VideoError

# Other containers only estimate their length.
_FORMATS_WITH_A_LENGTH = {"mov", "matroska", "flv"}
# The most decoded frames held at once on the way backwards.
_REVERSE_BYTES = 256 << 20
_MAX_DAMAGED_IN_A_ROW = 50


class VideoFile:
    """Frames come as BGR pixels, seconds since the first frame, and an index."""

    def __init__(self, source: Path | str) -> None:
        """A string is an address."""
        self._source = source
        self.name = host_of(source) if isinstance(source, str) else str(source)
        self._is_rtsp = isinstance(source, str) and source.startswith("rtsp")
        # A pipe can be read only once.
        self._file = source if isinstance(source, Path) and source.is_file() else None
        self._opened = ExitStack()
        weakref.finalize(self, self._opened.close).atexit = False
        self._open()
        self._format = self._container.format.name.partition(",")[0]
        self.display: Display | None = None
        """Known from the first frame on."""
        self._is_spent = False
        has_end = self._container.duration or (self._container.size or 0) > 0
        self.is_live = self._is_rtsp or (isinstance(source, str) and not has_end)
        self.frame_count = self._stream.frames or None
        self.frame_rate = float(self._stream.average_rate) if self._stream.average_rate else None

    def forwards(self, start: int, end: int | None) -> Iterator[tuple[Pixels, float | None, int]]:
        with self._opened:
            for frame, time_s, index in self._scan(start, end, start):
                if index >= start:
                    yield self._pixels(frame), time_s, index

    def backwards(self, start: int, end: int | None) -> Iterator[tuple[Pixels, float | None, int]]:
        """A first pass finds the times and keyframes. Then one stretch at a time is decoded."""
        times, keys, size = array("d"), {}, 1
        try:
            for frame, time_s, index in self._scan(start, end, start if end is None else end):
                times.append(np.nan if time_s is None else time_s)
                size = max(size, sum(plane.buffer_size for plane in frame.planes))
                if frame.key_frame and frame.pts is not None:
                    keys[index] = frame.pts
            # Joined recordings repeat their stamps, which then identify no frame.
            uses = Counter(keys.values())
            by_stamp = {stamp: index for index, stamp in keys.items() if uses[stamp] == 1}
            entries = list(by_stamp.values())
            stop = len(times)
            while stop > start:
                place = bisect_right(entries, stop - 1)
                nearest = entries[max(0, place - 2) : place][::-1]
                first = max(start, stop - max(1, _REVERSE_BYTES // size), *nearest[:1])
                stretch = self._stretch(first, stop, [keys[each] for each in nearest], by_stamp)
                for index in reversed(range(first, stop)):
                    time_s = None if np.isnan(times[index]) else times[index]
                    yield self._pixels(stretch.pop()), time_s, index
                stop = first
        finally:
            self._opened.close()

    def shots(self) -> Shots:
        """A live stream, over a new connection from the second call on."""
        if self._is_spent:
            self._open()
        self._is_spent, why, damaged = True, "the stream ended", 0
        with self._opened:
            try:
                packets = self._container.demux(self._stream)
                for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
                    damaged = damaged + 1 if self._is_damaged_jpeg(packet) else 0
                    if damaged == _MAX_DAMAGED_IN_A_ROW:
                        raise VideoError(f"{self.name} sends only damaged JPEGs")
                    if damaged:
                        continue
                    frames = []
                    with suppress(av.InvalidDataError):  # The next keyframe mends it.
                        frames = self._stream.decode(packet)
                    for frame in frames:
                        self._display_of(frame)
                        # Over HTTP, a camera's stamps are often FFmpeg's guess of 25 a second.
                        yield partial(self._pixels, frame), frame.time if self._is_rtsp else None
            except av.FFmpegError as error:
                why = reason(error)
        raise VideoError(f"{self.name} broke off: {why}")

    def _open(self) -> None:
        self._opened.close()
        self._container, self._stream = self._opened.enter_context(opened(self._source, self.name))

    def _scan(
        self, start: int, end: int | None, needed: int
    ) -> Iterator[tuple[av.VideoFrame, float | None, int]]:
        """Every frame up to `end`. It is an error if they run out before frame `needed`."""
        count, why = 0, None
        start_s = time_s = None
        try:
            for frame, is_damaged in self._decode():
                if count == self.frame_count:
                    self.frame_count = None
                # One frame more is decoded, to learn whether `end` was the last.
                if end is not None and count > end:
                    return
                # The decoder has patched it up, so a later start can pass over it.
                if is_damaged and count >= start:
                    raise EOFError("part of the picture is missing")
                self._display_of(frame)
                time_s = self._time_of(frame, time_s)
                start_s = time_s if start_s is None else start_s
                yield frame, None if time_s is None or start_s is None else time_s - start_s, count
                count += 1
        except (av.FFmpegError, EOFError) as error:
            why = reason(error)
        if why and (end is None or count <= end):
            doubt = "" if count else "is not a video, or "
            raise VideoError(f"{self.name} {doubt}is damaged at frame {count}: {why}")
        if count == 0:
            raise VideoError(f"{self.name} is not a video: it holds no frames")
        if count <= needed:
            raise VideoError(f"{self.name} has no frame {needed}; its last is {count - 1}")
        self.frame_count = count

    def _decode(self) -> Iterator[tuple[av.VideoFrame, bool]]:
        """Each frame, and whether it is damaged.

        Most decoders take a file that was cut off for a short one, so its end is checked.
        """
        reached_s, torn = 0.0, False
        gaps = Gaps(self._format, self._stream, self._file)
        for packet in self._container.demux():
            if gaps.is_after_one(packet, reached_s):
                whole = takewhile(lambda frame: not frame.is_corrupt, self._stream.decode(None))
                yield from ((frame, False) for frame in whole)
                shown_s = reached_s - (self._container.start_time or 0) / av.time_base
                raise EOFError(f"frames are missing after {shown_s:.2f} s")
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and packet.time_base:
                reached_s = max(
                    reached_s, float((stamp + (packet.duration or 0)) * packet.time_base)
                )
            torn = packet.is_corrupt if packet.size else torn
            if packet.stream is self._stream:
                is_damaged = self._is_damaged_jpeg(packet)
                yield from ((f, is_damaged or f.is_corrupt) for f in self._stream.decode(packet))
        length_s = self._declared_length_s()
        slack_s = length_s / 100 + 3 / (self.frame_rate or 25)
        if length_s and (torn or reached_s < length_s - slack_s):
            raise EOFError(f"the file is cut off after {reached_s:.2f} s of {length_s:.2f} s")
        if missing := gaps.missing_bytes():
            raise EOFError(f"{missing:,} bytes are missing somewhere before it")

    def _stretch(
        self, first: int, stop: int, stamps: list[int], by_stamp: dict[int, int]
    ) -> list[av.VideoFrame]:
        """A seek may land elsewhere than asked, so frames count from a keyframe that is known."""
        for stamp in stamps:
            with suppress(av.FFmpegError):
                self._container.seek(stamp, stream=self._stream)
                frames = self._container.decode(self._stream)
                key = next((frame for frame in frames if frame.key_frame), None)
                at = None if key is None or key.pts is None else by_stamp.get(key.pts)
                if key and at is not None and at <= first:
                    stretch = list(islice(chain([key], frames), first - at, stop - at))
                    if len(stretch) == stop - first:
                        return stretch
        self._open()
        stretch = []
        with suppress(av.FFmpegError):
            stretch = list(islice(self._container.decode(self._stream), first, stop))
        if len(stretch) < stop - first:
            raise VideoError(f"frame {stop - 1} of {self.name} cannot be read a second time")
        return stretch

    def _declared_length_s(self) -> float:
        if self._format == "avi":
            return float(self._stream.frames * (self._stream.time_base or 0))
        declared = self._format in _FORMATS_WITH_A_LENGTH and self._container.duration
        return (declared or 0) / av.time_base

    def _time_of(self, frame: av.VideoFrame, previous_s: float | None) -> float | None:
        # AVI stores no presentation times, and FFmpeg's guesses are in decoding order.
        stamp = frame.dts if self._format == "avi" and frame.dts is not None else frame.pts
        time_s = None if stamp is None else float(stamp * (self._stream.time_base or 0))
        if previous_s is not None and (time_s is None or time_s <= previous_s):
            return previous_s + 1 / (self.frame_rate or 25)
        return time_s

    def _is_damaged_jpeg(self, packet: av.Packet[Any]) -> bool:
        is_jpeg = self._stream.codec_context.name == "mjpeg" and packet.size > 0
        return is_jpeg and jpeg.is_damaged(bytes(packet))

    def _display_of(self, frame: av.VideoFrame) -> Display:
        self.display = self.display or Display(self.name, self._stream, frame, self._samples())
        return self.display

    def _pixels(self, frame: av.VideoFrame) -> Pixels:
        return self._display_of(frame).pixels(frame)

    def _samples(self) -> Iterator[av.VideoFrame]:
        """Keyframes from all over the video, through a second opening of it."""
        if self.is_live or not (self._file or isinstance(self._source, str)):
            return
        with opened(self._source, self.name) as (container, stream):
            for offset in np.linspace(0, container.duration or 0, LEVEL_SAMPLES, dtype=int):
                with suppress(av.FFmpegError):  # Damage is reported when its turn comes.
                    container.seek((container.start_time or 0) + int(offset))
                    yield from islice(container.decode(stream), 1)
