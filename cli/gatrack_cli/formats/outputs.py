"""The video with its boxes drawn."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gatrack import Result, VideoError
from gatrack.video import Pixels

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")
_TICK = Fraction(1, 90_000)
_BT601, _BT709 = 6, 1
_COLOURS_BGR = ((80, 255, 80), (0, 215, 255), (255, 200, 0), (255, 90, 255), (60, 120, 255))


class VideoWriter:
    """H.264 at the source's own times, so that a variable frame rate plays as it was shot."""

    def __init__(self, path: Path, frame_rate: float, width: int, height: int) -> None:
        self._frame_rate = frame_rate
        self._last_tick = -1
        self._container = av.open(str(path.absolute()), "w")
        self._stream = self._container.add_stream(
            "libx264",
            Fraction(frame_rate).limit_denominator(1001),
            options={"preset": "veryfast", "crf": "20"},
        )
        # The pixel format that every player opens needs even sides.
        self._stream.width, self._stream.height = width + width % 2, height + height % 2
        self._stream.pix_fmt = "yuv420p"
        context = self._stream.codec_context
        context.time_base = _TICK
        # Untagged, a large picture would be played with another matrix than PyAV converts by.
        context.colorspace, context.color_primaries, context.color_trc = _BT601, _BT709, _BT709

    def write(self, pixels: Pixels, index: int, time_s: float | None = None) -> None:
        height, width = pixels.shape[:2]
        even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_ndarray(even, format="bgr24")
        tick = round((index / self._frame_rate if time_s is None else time_s) / _TICK)
        frame.pts = self._last_tick = max(tick, self._last_tick + 1)
        frame.time_base = _TICK
        self._encode(frame)

    def close(self) -> None:
        with self._container:
            self._encode(None)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        try:
            self._container.mux(self._stream.encode(frame))
        except av.FFmpegError as error:
            raise VideoError(f"cannot write the rendered video: {error.strerror}") from error


def draw(pixels: Pixels, result: Result, number: Callable[[str], int]) -> Pixels:
    """A copy of the frame with each target's mask, box, id and score, and a list of the lost."""
    canvas = Image.fromarray(pixels)  # Pillow takes it for RGB, which harms nothing.
    scale = max(0.45, min(canvas.size) / 900)
    reach = max(1, round(1.5 * scale))  # Of an outline, to each side of the box's edge.
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(round(30 * scale))

    def label(text: str, x: int, bottom: int, colour: tuple[int, int, int]) -> None:
        width, height = round(pen.textlength(text, font)) + 4, round(30 * scale) + 4
        x, top = max(0, min(x, canvas.width - width)), max(0, bottom - height)
        pen.rectangle((x, top, x + width, top + height), colour)
        pen.text((x + 2, top + height / 2), text, (0, 0, 0), font, "lm")

    for target in result.targets.values():
        if target.box:
            colour = _COLOURS_BGR[number(target.id) % len(_COLOURS_BGR)]
            left, top, right, bottom = map(round, target.box.xyxy)
            if target.run_lengths:
                half = target.run_lengths.decode(left, right) * np.uint8(128)
                pen.bitmap((left, 0), Image.fromarray(half), colour)
            corners = left - reach, top - reach, right - 1 + reach, bottom - 1 + reach
            pen.rectangle(corners, outline=colour, width=2 * reach + 1)
            name = " ".join([f"#{target.id}", *target.label.split()])
            label(f"{name} {target.score:.2f}", left - reach, top, colour)
    if lost := [f"#{target.id}" for target in result.targets.values() if not target.box]:
        label(f"lost: {' '.join(lost)}", 0, 0, (90, 90, 255))
    return np.asarray(canvas)
