"""From a decoded frame to the picture that a player shows: upright, in square pixels and 8 bits."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from gatrack._packets import VideoFormat
from gatrack._sources import hdr
from gatrack._sources.levels import Levels, Pixels, in_colour, to_8_bits
from gatrack.errors import VideoError

# Colour matrices that FFmpeg does not convert, by their numbers. Two have a near twin that it does.
_TWINS = {3: 2, 10: 9}
_REFUSED = {8: "YCgCo", 11: "SMPTE 2085", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-R", 17: "YCgCo-R"}
_REFUSED |= dict.fromkeys((12, 13), "chromaticity-derived luminance")
# Deep colour that spans less than this, of 16 bits, is a sensor's raw counts and not a picture.
_MIN_PICTURE_SPAN = 1 << 14


class Display:
    """Every frame gets the first one's size, which a browser or a camera may not keep."""

    def __init__(
        self,
        name: str,
        codec: av.VideoCodecContext,
        aspect: Fraction | None,
        first: av.VideoFrame,
        samples: Iterable[av.VideoFrame],
    ) -> None:
        """`samples` are spread over the video, and read only if it is deep. A stream has none."""
        self._name = name
        self._colours = codec.color_trc, codec.color_primaries
        # A stream that is joined between keyframes tells its pixels' shape only to the decoder.
        self._size = round(first.width * (aspect or codec.sample_aspect_ratio or 1)), first.height
        self._aspect = self._size[0] / first.width
        # It takes a stored (x, y) to the shown one.
        matrix = np.eye(2, dtype=np.int32)
        if (data := first.side_data.get("DISPLAYMATRIX")) is not None:
            matrix = np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]
        self._is_turned = abs(matrix[0, 1]) > abs(matrix[0, 0])
        factors = (matrix[::-1] if self._is_turned else matrix).diagonal()
        self._across, self._down = (-1 if factor < 0 else 1 for factor in factors)
        self.size = self._size[::-1] if self._is_turned else self._size
        width, height = first.width, first.height
        self.stored_size = (height, width) if self._is_turned else (width, height)

        self._is_grey = sum(not part.is_alpha for part in first.format.components) == 1
        self._bits = max(part.bits for part in first.format.components)
        self._levels: Levels | None = None
        self._stretches = self._bits > 8 and not hdr.needs_mapping(*self._colours)
        if self._stretches and self._is_raw(own := Levels.of(self._deep(first))):
            sampled = Levels.spanning(Levels.of(self._deep(frame)) for frame in samples)
            self._levels = sampled and Levels.spanning([own, sampled])
            self._stretches = self._is_raw(self._levels or own)
        else:
            self._stretches = False

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        if self._stretches:
            pixels = in_colour(to_8_bits(self._deep(frame), self._levels))
        else:
            pixels = self._converted(frame, "bgr24")
        if hdr.needs_mapping(*self._colours):
            pixels = hdr.to_bt709(pixels, *self._colours)
        pixels = pixels.swapaxes(0, 1) if self._is_turned else pixels
        return np.ascontiguousarray(pixels[:: self._down, :: self._across], np.uint8)

    @property
    def is_stretched(self) -> bool:
        return self._stretches

    def format(self, codec: str, reorder_depth: int) -> VideoFormat:
        """It tells a decoder elsewhere to show the frames as they are shown here."""
        if self._is_turned:
            rotation, mirrored = 90 if self._across < 0 else 270, self._across == self._down
        else:
            rotation, mirrored = 180 if self._down < 0 else 0, self._across != self._down
        return VideoFormat(codec, b"", reorder_depth, rotation, mirrored, self._aspect)

    def check_colours(self, frame: av.VideoFrame) -> None:
        if (matrix := _REFUSED.get(frame.colorspace)) and not self._is_grey:
            raise VideoError(
                f"{self._name} stores its colours as {matrix}, which cannot be read; "
                "convert it to BT.709"
            )

    def _is_raw(self, levels: Levels) -> bool:
        return self._is_grey or levels.high - levels.low < _MIN_PICTURE_SPAN

    def _deep(self, frame: av.VideoFrame) -> NDArray[Any]:
        if self._is_grey:
            return self._converted(frame, "grayf32le" if self._bits > 16 else "gray16le")
        return self._converted(frame, "rgb48le")[..., ::-1]

    def _converted(self, frame: av.VideoFrame, layout: str) -> NDArray[Any]:
        self.check_colours(frame)
        frame.colorspace = _TWINS.get(frame.colorspace, frame.colorspace)
        try:
            return frame.to_ndarray(width=self._size[0], height=self._size[1], format=layout)
        except (av.FFmpegError, OSError) as error:
            raise VideoError(
                f"{self._name} has pixels of the kind {frame.format.name}, with colour matrix "
                f"{frame.colorspace}, which cannot be read: {error.strerror}"
            ) from error
