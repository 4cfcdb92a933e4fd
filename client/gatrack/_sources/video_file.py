"""Video files and streams through PyAV, as a player shows them."""

import ssl
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path

import av
import certifi
import numpy as np
from numpy.typing import NDArray

from gatrack._sources.addresses import host_of
from gatrack._sources.images import Pixels
from gatrack._sources.live import Shots
from gatrack.errors import VideoError

# Other containers only estimate their length.
_FORMATS_WITH_A_LENGTH = {"mov", "matroska", "flv"}
_MAX_GAP_BYTES = 512
# The most decoded frames held at once on the way backwards.
_REVERSE_BYTES = 256 << 20
# For opening, and for each read.
_NETWORK_TIMEOUTS_S = 15, 5
# TCP loses no packets, and a short look at the stream leaves no backlog.
_RTSP_OPTIONS = {"rtsp_transport": "tcp", "analyzeduration": "500000"}


class VideoFile:
    """Frames come as BGR pixels, seconds since the first frame, and an index."""

    def __init__(self, source: Path | str) -> None:
        """A string is an address."""
        self._source = source
        self.name = host_of(source) if isinstance(source, str) else str(source)
        self._is_rtsp = isinstance(source, str) and source.startswith("rtsp")
        self._open()
        self._format = self._container.format.name.partition(",")[0]
        self._look: tuple[int, int, NDArray[np.int32]] | None = None
        self._is_spent = False
        has_end = self._container.duration or (self._container.size or 0) > 0
        self.is_live = self._is_rtsp or (isinstance(source, str) and not has_end)
        self.frame_count = self._stream.frames or None
        self.frame_rate = float(self._stream.average_rate) if self._stream.average_rate else None

    def forwards(self, start: int, end: int | None) -> Iterator[tuple[Pixels, float | None, int]]:
        with self._container:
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
            self._container.close()

    def shots(self) -> Shots:
        """A live stream, over a new connection from the second call on."""
        if self._is_spent:
            self._open()
        self._is_spent, reason = True, "the stream ended"
        with self._container:
            try:
                packets = self._container.demux(self._stream)
                for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
                    frames = []
                    with suppress(av.InvalidDataError):  # The next keyframe mends it.
                        frames = self._stream.decode(packet)
                    for frame in frames:
                        # Over HTTP, a camera's stamps are often FFmpeg's guess of 25 a second.
                        yield partial(self._pixels, frame), frame.time if self._is_rtsp else None
            except av.FFmpegError as error:
                reason = _reason(error)
        raise VideoError(f"{self.name} broke off: {reason}")

    def _open(self) -> None:
        reason = None
        try:
            if isinstance(self._source, str):
                # Unless told to, FFmpeg gives the password to whoever answers.
                trusted = ssl.get_default_verify_paths().cafile or certifi.where()
                options = {"tls_verify": "1", "ca_file": trusted}
                options |= _RTSP_OPTIONS if self._is_rtsp else {}
                self._container = av.open(
                    self._source, "r", None, options, metadata_errors="replace",
                    timeout=_NETWORK_TIMEOUTS_S,
                )  # fmt: skip
            else:
                self._container = av.open(str(self._source.absolute()), metadata_errors="replace")
        except av.FFmpegError as error:
            reason = _reason(error)
        # Outside the handler, because PyAV's error holds the whole address.
        if reason:
            if self.name.startswith(("https:", "rtsps:")):
                reason += "; if its certificate is its own, name that file in SSL_CERT_FILE"
            raise VideoError(f"cannot open {self.name} as a video: {reason}")
        if not self._container.streams.video:
            self._container.close()
            raise VideoError(f"{self.name} holds no video stream")
        self._stream = self._container.streams.video[0]
        self._aspect = self._stream.sample_aspect_ratio or 1

    def _scan(
        self, start: int, end: int | None, needed: int
    ) -> Iterator[tuple[av.VideoFrame, float | None, int]]:
        """Every frame up to `end`. It is an error if they run out before frame `needed`."""
        count, reason = 0, None
        start_s = time_s = None
        try:
            for frame in self._decode():
                if count == self.frame_count:
                    self.frame_count = None
                # One frame more is decoded, to learn whether `end` was the last.
                if end is not None and count > end:
                    return
                # The decoder has patched it up, so a later start can pass over it.
                if frame.is_corrupt and count >= start:
                    raise EOFError("part of the picture is missing")
                self._look = self._look or self._look_of(frame)
                time_s = self._time_of(frame, time_s)
                start_s = time_s if start_s is None else start_s
                yield frame, None if time_s is None or start_s is None else time_s - start_s, count
                count += 1
        except (av.FFmpegError, EOFError) as error:
            reason = _reason(error)
        if reason and (end is None or count <= end):
            raise VideoError(f"{self.name} is damaged at frame {count}: {reason}")
        if count == 0:
            raise VideoError(f"{self.name} holds no frames")
        if count <= needed:
            raise VideoError(f"{self.name} has no frame {needed}; its last is {count - 1}")
        self.frame_count = count

    def _decode(self) -> Iterator[av.VideoFrame]:
        """Most decoders take a file that was cut off for a short one, so its end is checked."""
        reached_s, torn, read_to = 0.0, False, 0
        # Matroska's reader skips damage in silence. Transparency is stored between the packets.
        has_alpha = "alpha_mode" in map(str.lower, self._stream.metadata)
        is_gapless = self._format == "matroska" and not has_alpha
        for packet in self._container.demux():
            if is_gapless and packet.pos and packet.pts is not None:
                is_late = packet.pts * (packet.time_base or 0) > reached_s + 0.01
                if read_to and is_late and packet.pos - read_to > _MAX_GAP_BYTES:
                    yield from self._stream.decode(None)
                    raise EOFError(f"frames are missing after {reached_s:.2f} s")
                read_to = max(read_to, packet.pos) + packet.size
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and packet.time_base:
                reached_s = max(
                    reached_s, float((stamp + (packet.duration or 0)) * packet.time_base)
                )
            torn = packet.is_corrupt if packet.size else torn
            if packet.stream is self._stream:
                yield from self._stream.decode(packet)
        length_s = self._declared_length_s()
        slack_s = length_s / 100 + 3 / (self.frame_rate or 25)
        if length_s and (torn or reached_s < length_s - slack_s):
            raise EOFError(f"the file is cut off after {reached_s:.2f} s of {length_s:.2f} s")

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
        self._container.close()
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

    def _look_of(self, frame: av.VideoFrame) -> tuple[int, int, NDArray[np.int32]]:
        """Its size in square pixels, and the matrix that takes a stored (x, y) to the shown one."""
        matrix = np.eye(2, dtype=np.int32)
        if (data := frame.side_data.get("DISPLAYMATRIX")) is not None:
            matrix = np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]
        return round(frame.width * self._aspect), frame.height, matrix

    def _pixels(self, frame: av.VideoFrame) -> Pixels:
        """At the first frame's size, which a browser's recording or a camera may not keep."""
        width, height, matrix = self._look = self._look or self._look_of(frame)
        pixels = frame.to_ndarray(width=width, height=height, format="bgr24")
        if abs(matrix[0, 1]) > abs(matrix[0, 0]):
            pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
        across, down = (-1 if factor < 0 else 1 for factor in matrix.diagonal())
        return np.ascontiguousarray(pixels[::down, ::across], np.uint8)


def _reason(error: Exception) -> str:
    if isinstance(error, av.ExitError):
        return "no answer in time"
    return str(error.strerror if isinstance(error, av.FFmpegError) else error)
