"""Noticing frames that are missing from the middle of a file, which FFmpeg skips in silence.

A jump in time proves nothing, as the frame rate may vary. It counts only beside lost bytes.
"""

from __future__ import annotations

import re
import struct
from collections import deque
from pathlib import Path
from typing import Any

import av

_MAX_GAP_BYTES = 512
# MPEG-TS comes in cells of one size: plain, after a time stamp, or before a checksum.
_CELL_SIZES, _SYNC, _FILLER = (188, 192, 204), 0x47, 0x1FFF
_CELLS_AROUND = 1000
# Where a header states the file's size, and as what kind of number.
_DECLARED_SIZES = {
    "flv": (rb"\x08filesize\0(.{8})", ">d"),
    "asf": (re.escape(bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")) + rb".{24}(.{8})", "<Q"),
}


class Gaps:
    """It is shown every packet of a container, in order."""

    def __init__(self, format: str, stream: av.VideoStream, file: Path | None) -> None:
        self._format, self._stream, self._file = format, stream, file
        # Transparency is stored between the packets.
        has_alpha = "alpha_mode" in map(str.lower, stream.metadata)
        self._is_gapless = format in ("matroska", "flv") and not has_alpha
        self._is_counted = format in ("mpegts", "hls")
        self._read_to = 0
        self._recent: deque[av.Packet[Any]] = deque(maxlen=3)

    def is_after_one(self, packet: av.Packet[Any], reached_s: float) -> bool:
        if self._is_gapless and packet.pos and packet.pts is not None:
            is_late = packet.pts * (packet.time_base or 0) > reached_s + 0.01
            skipped = self._read_to and packet.pos - self._read_to
            self._read_to = max(self._read_to, packet.pos) + packet.size
            return is_late and skipped > _MAX_GAP_BYTES
        if self._is_counted and packet.stream is self._stream and packet.dts is not None:
            follows = bool(self._recent) and self._follows_loss(self._recent[-1], packet)
            self._recent.append(packet)
            return follows
        return False

    def missing_bytes(self) -> int:
        """By the header's own count, for the formats that may show a gap in no other way."""
        if not self._file or self._format not in _DECLARED_SIZES:
            return 0
        pattern, number = _DECLARED_SIZES[self._format]
        with self._file.open("rb") as file:
            found = re.search(pattern, file.read(1 << 16), re.DOTALL)
        declared, size = (
            struct.unpack(number, found[1])[0] if found else 0,
            self._file.stat().st_size,
        )
        # A tool that edits the tags may leave the count a little off.
        return int(declared) - size if 1.01 * size < declared < 2**63 else 0

    def _follows_loss(self, last: av.Packet[Any], packet: av.Packet[Any]) -> bool:
        if (packet.dts or 0) - (last.dts or 0) <= 1.5 * (last.duration or 0):
            return False
        # FFmpeg flags a break in the video's counter, which one gap in 16 leaves unbroken.
        if any(each.is_corrupt for each in (*self._recent, packet)):
            return True
        if not (self._format == "mpegts" and self._file and last.pos and packet.pos):
            return False
        return _skips_cells(self._file, last.pos, packet.pos)


def _skips_cells(path: Path, start: int, stop: int) -> bool:
    """Whether any of the file's streams breaks its count between these two cells."""
    first = max(0, start - _CELLS_AROUND * max(_CELL_SIZES))
    with path.open("rb") as file:
        file.seek(first)
        data = file.read(max(stop, start) - first + _CELLS_AROUND * max(_CELL_SIZES))
    start, stop = start - first, stop - first
    layouts = ((size, lead) for size in _CELL_SIZES for lead in (0, size - _CELL_SIZES[0]))
    size, lead = next(
        ((s, n) for s, n in layouts if set(data[stop + n :: s][:4]) == {_SYNC}), (0, 0)
    )
    if not size:
        return False
    if (stop - start) % size:
        return True
    latest: dict[int, tuple[int, int]] = {}
    for at in range((start + lead) % size, len(data) - 3, size):
        stream, flags = int.from_bytes(data[at + 1 : at + 3]) & _FILLER, data[at + 3]
        if data[at] == _SYNC and stream != _FILLER and flags & 0x10:  # Only payloads count.
            before, count = latest.get(stream, (at, flags))
            if (flags - count) % 16 > 1 and before < stop + lead and at > start + lead:
                return True
            latest[stream] = at, flags
    return False
