"""Video files through PyAV, as a player shows them."""

from collections.abc import Generator, Iterator
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from gatrack.errors import VideoError

# Other containers only estimate their length.
_FORMATS_WITH_A_LENGTH = {"mov", "matroska", "flv"}


class VideoFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._container = av.open(str(path.absolute()), metadata_errors="replace")
        except av.FFmpegError as error:
            raise VideoError(f"cannot open {path} as a video: {error.strerror}") from error
        if not self._container.streams.video:
            self._container.close()
            raise VideoError(f"{path} holds no video stream")
        self._stream = self._container.streams.video[0]
        self._format = self._container.format.name.partition(",")[0]
        self.frame_count = self._stream.frames or None
        self.frame_rate = float(self._stream.average_rate) if self._stream.average_rate else None

    def frames(self) -> Generator[tuple[NDArray[np.uint8], float | None], None, None]:
        """BGR pixels, and seconds since the first frame."""
        count, matrix = 0, None
        start_s = time_s = None
        aspect = self._stream.sample_aspect_ratio or 1
        with self._container:
            try:
                for frame in self._decode():
                    matrix = _display_matrix(frame) if matrix is None else matrix
                    time_s = self._time_of(frame, time_s)
                    start_s = time_s if start_s is None else start_s
                    pixels = frame.to_ndarray(width=round(frame.width * aspect), format="bgr24")
                    elapsed_s = None if time_s is None or start_s is None else time_s - start_s
                    yield _upright(np.asarray(pixels, np.uint8), matrix), elapsed_s
                    count += 1
            except (av.FFmpegError, EOFError) as error:
                reason = getattr(error, "strerror", error)
                raise VideoError(f"{self._path} is damaged at frame {count}: {reason}") from error
        if count == 0:
            raise VideoError(f"{self._path} holds no frames")

    def _decode(self) -> Iterator[av.VideoFrame]:
        """Most decoders take a file that was cut off for a short one, so its end is checked."""
        reached_s, torn = 0.0, False
        for packet in self._container.demux():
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


def _display_matrix(frame: av.VideoFrame) -> NDArray[np.int32]:
    """The 2x2 matrix that takes a stored (x, y) row to the displayed one."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return np.eye(2, dtype=np.int32)
    return np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]


def _upright(pixels: NDArray[np.uint8], matrix: NDArray[np.int32]) -> NDArray[np.uint8]:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    across, down = (-1 if factor < 0 else 1 for factor in matrix.diagonal())
    return np.ascontiguousarray(pixels[::down, ::across])
