"""The parts of an H.264 or H.265 packet, and their Annex B form, which needs no container."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_START = b"\0\0\0\x01"
_MAX_SETS = 32


class MalformedError(EOFError):
    """It is worded as the decoder's own refusal of such a packet."""

    def __init__(self) -> None:
        super().__init__("Invalid data found when processing input")


class _Kinds(NamedTuple):
    """How a codec marks its NAL units, by their first byte."""

    shift: int
    mask: int
    slices: range
    sets: range
    sequence_set: int

    def of(self, header: int) -> int:
        return header >> self.shift & self.mask


_KINDS = {
    "h264": _Kinds(0, 31, range(1, 6), range(7, 9), 7),
    "hevc": _Kinds(1, 63, range(32), range(32, 35), 33),
}
# A slice header's first bits, as far as the type that says B.
_GOLOMB = "(?:" + "|".join(f"0{{{zeros}}}1.{{{zeros}}}" for zeros in range(9)) + ")"
_B_SLICES = {
    "h264": re.compile(r"...00001" + "1(?:010|00111)"),
    "hevc": re.compile(r".00.{13}" + f"1{_GOLOMB}1"),
}


class AccessUnit(NamedTuple):
    data: bytes
    is_b: bool
    """Whether it may build on a picture that is shown later."""


class AnnexB:
    """Converts one stream's packets, and makes each keyframe carry the parameter sets."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self.sequence_set = b""
        """The one in force."""
        self._codec, self._kinds = codec, _KINDS[codec]
        self._sets: list[bytes] = []
        self._length_bytes = 0  # Before each NAL unit, if start codes do not part them.
        self._carried = b""
        self.configure(extradata or b"")

    def configure(self, extradata: bytes) -> None:
        if extradata and not extradata.startswith((_START, _START[1:])):
            self._length_bytes, extradata = _from_record(self._codec, extradata)
        self._remember(self._head(extradata)[0])

    def convert(self, data: bytes, keyframe: bool) -> AccessUnit | None:
        """None for a packet without a picture, which then goes with the next."""
        if self._length_bytes:
            data = b"".join(_START + unit for unit in _split(data, self._length_bytes))
        data, self._carried = self._carried + data, b""
        sets, header = self._head(data)
        is_complete = self._remember(sets)
        if not header:
            self._carried = b"".join(sets[-_MAX_SETS:])
            return None
        if keyframe and not is_complete:
            data = b"".join(self._sets) + data
        bits = f"{int.from_bytes(header):0{8 * len(header)}b}"
        return AccessUnit(data, bool(_B_SLICES[self._codec].match(bits)))

    def _head(self, data: bytes) -> tuple[list[bytes], bytes]:
        """The parameter sets before the first slice, and that slice's first bytes."""
        sets: list[bytes] = []
        at = data.find(_START[1:])
        while 0 <= at < len(data) - 3:
            if (kind := self._kinds.of(data[at + 3])) in self._kinds.slices:
                return sets, data[at + 3 : at + 9]
            start, at = at + 3, data.find(_START[1:], at + 3)
            if kind in self._kinds.sets:
                sets.append(_START + data[start : None if at < 0 else at].rstrip(b"\0"))
        return sets, b""

    def _remember(self, sets: list[bytes]) -> bool:
        """Gives whether they are all that a decoder needs."""
        kinds = {self._kinds.of(each[4]): each for each in sets if len(each) > 4}
        self.sequence_set = kinds.get(self._kinds.sequence_set, self.sequence_set)
        if is_complete := len(kinds) == len(self._kinds.sets):
            self._sets = []
        if sets:
            kept = [each for each in self._sets if each not in sets] + sets
            self._sets = kept[:3] + kept[3:][-_MAX_SETS:]
        return is_complete


def _split(data: bytes, length_bytes: int) -> Iterator[bytes]:
    at = 0
    while at + length_bytes < len(data):
        start = at + length_bytes
        at = start + int.from_bytes(data[at:start])
        if at > len(data):
            raise MalformedError
        yield data[start:at]


def _from_record(codec: str, record: bytes) -> tuple[int, bytes]:
    """The size of the lengths, and the parameter sets, from MP4's avcC or hvcC box."""
    is_h264, sets = codec == "h264", b""
    at = 5 if is_h264 else 23
    if len(record) < at:
        raise MalformedError
    for group in range(2 if is_h264 else record[22]):
        if is_h264:
            count, at = int.from_bytes(record[at : at + 1]) & (255 if group else 31), at + 1
        else:
            count, at = int.from_bytes(record[at + 1 : at + 3]), at + 3
        for _ in range(count):
            start, at = at + 2, at + 2 + int.from_bytes(record[at : at + 2])
            if at > len(record):
                raise MalformedError
            sets += _START + record[start:at]
    return (record[4 if is_h264 else 21] & 3) + 1, sets
