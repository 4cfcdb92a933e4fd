"""What the load generator sends: a short clip, encoded beforehand and played back and forth."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import av
import cv2
import numpy as np
import simplejpeg

from gatrack import Packet, VideoFormat
from gatrack.errors import InvalidInputError
from gatrack.geometry import Box, FrameSize, Point, visible_part
from gatrack.video import Pixels, open_video

JPEG_QUALITY = 85
FRAMES = 30
_MIN_TARGET_SIDE = 8
_BITS_PER_PIXEL = 0.048


class Footage(NamedTuple):
    size: FrameSize
    jpegs: list[bytes]
    boxes: list[Box]
    """In the first frame."""
    packets: Sequence[Packet] = ()
    """The clip there and back as H.264, if that is sent in place of the JPEGs."""

    @property
    def first(self) -> bytes | Packet:
        return self.packets[0] if self.packets else self.jpegs[0]

    @property
    def mean_bytes(self) -> float:
        return fmean(map(len, [packet.data for packet in self.packets] or self.jpegs))

    def playing(self) -> Iterator[bytes | Packet]:
        """The frames after the first, without end and without a cut."""
        if not self.packets:
            return cycle(self.jpegs[1:] + self.jpegs[-2::-1] or self.jpegs)
        laps = islice(enumerate(cycle(self.packets)), 1, None)
        return (replace(packet, number=n, index=n) for n, packet in laps)

    def as_packets(self) -> "Footage":
        """As a camera sends it: without B-frames, at 3 Mbit/s for 1080p, and one keyframe a lap."""
        if self.size.width % 2 or self.size.height % 2:
            raise InvalidInputError(f"H.264 needs even sides, and the frames are {self.size}")
        encoder = av.CodecContext.create("libx264", "w")
        encoder.width, encoder.height, encoder.pix_fmt = *self.size, "yuv420p"
        encoder.time_base, encoder.framerate = Fraction(1, 30), Fraction(30)
        encoder.bit_rate = max(round(_BITS_PER_PIXEL * math.prod(self.size) * 30), 10_000)
        encoder.options = {"preset": "veryfast", "bf": "0", "sc_threshold": "0"}
        units = []
        for jpeg in self.jpegs + self.jpegs[-2:0:-1]:
            pixels = simplejpeg.decode_jpeg(jpeg, "BGR")
            units += encoder.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24"))
        format, numbered = VideoFormat("h264"), enumerate(units + encoder.encode(None))
        packets = [Packet(bytes(unit), format, unit.is_keyframe, n, n) for n, unit in numbered]
        return self._replace(packets=packets)


def generate(size: FrameSize, targets: int) -> Footage:
    """Chequered discs that circle over a grainy scene, which compresses as real footage does."""
    rng = np.random.default_rng(0)
    columns = math.ceil(math.sqrt(targets * size.width / size.height))
    rows = math.ceil(targets / columns)
    cell = np.divide(size, (columns, rows))
    side = int(min(*cell / 2, min(size) / 12))
    if side < _MIN_TARGET_SIDE:
        raise InvalidInputError(f"a {size} frame is too small for {targets} generated targets")
    scene = np.full((size.height, size.width, 3), 120, np.float32)
    for pitch, strength in (128, 25), (16, 10), (2, 7):
        noise = rng.normal(0, strength, (size.height // pitch + 2, size.width // pitch + 2))
        scene += cv2.resize(noise.astype(np.float32), size)[..., None]
    backdrop = scene.clip(0, 255).astype(np.uint8)
    squares = rng.integers(0, 256, (targets, 3, 3, 3), np.uint8)
    discs = [cv2.resize(each, (side, side), interpolation=cv2.INTER_NEAREST) for each in squares]
    inside = np.hypot(*(np.indices((side, side)) - (side - 1) / 2)) <= side / 2

    def boxes_at(index: int) -> Iterator[Box]:
        for n in range(targets):
            angle = n + 2 * math.pi * index / FRAMES
            home = cell * (n % columns + 0.5, n // columns + 0.5)
            center = home + 0.4 * side * np.array([math.cos(angle), math.sin(angle)])
            yield Box(*map(round, Box.from_center(Point(*center), side, side)))

    def draw(index: int) -> Pixels:
        frame = backdrop.copy()
        for disc, box in zip(discs, boxes_at(index), strict=True):
            frame[int(box.y) :, int(box.x) :][:side, :side][inside] = disc[inside]
        return frame

    return Footage(size, [encode(draw(index)) for index in range(FRAMES)], list(boxes_at(0)))


def read(source: Path, boxes: Sequence[Box], size: FrameSize | None, targets: int) -> Footage:
    """The start of a video. Its boxes are repeated as often as `targets` takes."""
    with closing(open_video(source).frames) as frames:
        first = next(frames).pixels
        own = FrameSize(*first.shape[1::-1])
        marked = [visible_part(box, *own) for box in boxes]
        size = size or own
        pictures = chain([first], (frame.pixels for frame in islice(frames, FRAMES - 1)))
        jpegs = [encode(cv2.resize(p, size, interpolation=cv2.INTER_AREA)) for p in pictures]
    zoom = np.tile(np.divide(size, own), 2)
    return Footage(size, jpegs, [Box(*zoom * box) for box in islice(cycle(marked), targets)])


def encode(picture: cv2.typing.MatLike) -> bytes:
    return cv2.imencode(".jpg", picture, (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))[1].tobytes()
