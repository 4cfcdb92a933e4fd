"""The few fields of H.264's and H.265's headers that must be known before a packet is decoded.

FFmpeg allocates for whatever size a stream declares, and hides a missing H.264 frame in silence.
"""

import re
from itertools import islice
from typing import NamedTuple

from gatrack.errors import InvalidFrameError
from gatrack.geometry import FrameSize

_SEQUENCE_HEADERS = {
    "h264": re.compile(rb"\0\0\x01[\x07\x27\x47\x67]"),
    "hevc": re.compile(rb"\0\0\x01\x42[\x01-\x07]"),
}
_H264_SLICE = re.compile(rb"\0\0\x01([\x01\x21\x41\x61\x25\x45\x65])")
_H264_PLAIN_PROFILES = (66, 77, 88)
_MAX_HEADERS = 32
_SAMPLES_PER_PIXEL = (1.5, 1.5, 2, 3)
# Motion vectors and the like, which a decoder keeps beside each picture.
_SIDE_BYTES_PER_PIXEL = 0.75


class Declared(NamedTuple):
    """What a sequence parameter set says."""

    size: FrameSize
    chroma_format: int
    bits: int
    references: int
    counter_bits: int = 0
    """Of H.264's `frame_num`, or 0 if that may jump."""

    @property
    def picture_bytes(self) -> int:
        samples = _SAMPLES_PER_PIXEL[self.chroma_format & 3] * (1 + (self.bits > 8))
        return round(self.size.width * self.size.height * (samples + _SIDE_BYTES_PER_PIXEL))


class _Bits:
    """Raises ValueError past the end."""

    def __init__(self, data: bytes) -> None:
        plain = data.replace(b"\0\0\x03", b"\0\0")
        self._digits, self._at = f"{int.from_bytes(plain):0{8 * len(plain)}b}", 0

    def take(self, count: int) -> int:
        self._at += count
        if self._at > len(self._digits):
            raise ValueError("cut off")
        return int("0" + self._digits[self._at - count : self._at], 2)

    def golomb(self) -> int:
        zeros = self._digits.index("1", self._at, self._at + 32) - self._at
        return self.take(2 * zeros + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def declared(codec: str, data: bytes) -> list[Declared]:
    found = list(islice(_SEQUENCE_HEADERS[codec].finditer(data), _MAX_HEADERS + 1))
    if len(found) > _MAX_HEADERS:
        raise InvalidFrameError(f"a packet has over {_MAX_HEADERS} sequence parameter sets")
    read = _h264 if codec == "h264" else _hevc
    try:
        return [read(_Bits(data[each.end() : each.end() + 2048])) for each in found]
    except ValueError:
        raise InvalidFrameError("the stream's sequence parameter set is damaged") from None


def has_idr_slice(data: bytes) -> bool:
    """Whether this H.264 picture, and all after it, need nothing that came before."""
    return bool((found := _H264_SLICE.search(data)) and found[1][0] & 31 == 5)


class FrameCounter:
    """Follows H.264's `frame_num`, which goes up by one after each picture that others need."""

    def __init__(self) -> None:
        self._last: int | None = None

    def has_jumped(self, data: bytes, keyframe: bool, counter_bits: int) -> bool:
        if not (counter_bits and (found := _H264_SLICE.search(data))):
            return False
        try:
            bits = _Bits(data[found.end() : found.end() + 32])
            bits.skip_golombs(3)
            number = bits.take(counter_bits)
        except ValueError:
            return True
        last, is_needed = self._last, found[1][0] >> 5
        self._last = number if is_needed else last
        return not keyframe and last is not None and (number - last) % 2**counter_bits > 1


def _h264(bits: _Bits) -> Declared:
    profile, chroma_format, depth, may_jump = bits.take(24) >> 16, 1, 8, 0
    bits.golomb()
    if profile not in _H264_PLAIN_PROFILES:
        if (chroma_format := bits.golomb()) == 3:
            may_jump = bits.take(1)  # With planes coded apart, the counter lies elsewhere.
        depth += max(bits.golomb(), bits.golomb())
        if bits.take(2) & 1:
            for matrix in range(12 if chroma_format == 3 else 8):
                _skip_scaling_list(bits, (16 if matrix < 6 else 64) * bits.take(1))
    counter_bits = min(bits.golomb() + 4, 16)
    if (ordering := bits.golomb()) == 0:
        bits.golomb()
    elif ordering == 1:
        bits.take(1)
        bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb())
    references, may_jump = bits.golomb(), may_jump | bits.take(1)
    width, height, fields = 16 * (bits.golomb() + 1), 16 * (bits.golomb() + 1), 2 - bits.take(1)
    size = FrameSize(width, height * fields)
    return Declared(size, chroma_format, depth, references, 0 if may_jump else counter_bits)


def _skip_scaling_list(bits: _Bits, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.golomb()
        if not (scale := (scale + (code + 1) // 2 * (1 if code % 2 else -1)) % 256):
            break


def _hevc(bits: _Bits) -> Declared:
    layers = bits.take(8) >> 1 & 7
    bits.take(96)
    present = [bits.take(2) for _ in range(8 if layers else 0)][:layers]
    bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
    bits.golomb()
    if (chroma_format := bits.golomb()) == 3:
        bits.take(1)
    size = FrameSize(bits.golomb(), bits.golomb())
    bits.skip_golombs(4 * bits.take(1))
    depth = 8 + max(bits.golomb(), bits.golomb())
    bits.golomb()
    bits.skip_golombs(3 * layers * bits.take(1))  # The highest layer's figures come last.
    return Declared(size, chroma_format, depth, bits.golomb())
