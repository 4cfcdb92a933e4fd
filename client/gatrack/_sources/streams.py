"""A live stream's packets. Reading them is cheap, so one thread keeps up whatever decoding does."""

import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import av

from gatrack._packets import MAX_PACKETS
from gatrack._sources.containers import reason
from gatrack._sources.demuxer import Demuxer, Link, Stored
from gatrack._sources.live import Shot, Shots, across_breaks, read_ahead
from gatrack.errors import VideoError

MAX_BACKLOG_BYTES = 64 << 20
_MAX_FRAME_AGE_S = 0.2
_MAX_DAMAGED_IN_A_ROW = 50
# A longer step in a playlist's times is a new clock, and no pause.
_MAX_STEP_S = 5


class Arrival(NamedTuple):
    packet: Stored
    link: Link
    number: int
    """How many came before it, over all connections."""
    offset: int
    """And how many bytes."""
    arrived_s: float

    def lag_s(self, newer: "Arrival") -> float:
        """By the stream's clock too, since a stalled reader gets all its packets at once."""
        ours, theirs = self.packet.dts, newer.packet.dts
        is_timed = self.link is newer.link and ours is not None and theirs is not None
        played_s = self.link.seconds((theirs or 0) - (ours or 0)) if is_timed else 0
        return max(newer.arrived_s - self.arrived_s, played_s or 0)


class Clock:
    """The stream's own times, which go on rising although each connection's start afresh."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._time_s = 0.0
        self._last: tuple[Link, float | None, float, int] | None = None

    def time_of(self, stamp: int | None, link: Link, arrived_s: float, index: int) -> float:
        stamp_s = link.seconds(stamp) if link.has_clock else arrived_s
        if self._last:
            last_link, last_stamp_s, last_arrived_s, last_index = self._last
            if link is not last_link:
                step_s = arrived_s - last_arrived_s
            else:
                step_s = 0 if stamp_s is None or last_stamp_s is None else stamp_s - last_stamp_s
            self._time_s += step_s if step_s > 0 else self._period_s * (index - last_index)
        self._last = link, stamp_s, arrived_s, index
        return self._time_s


def arrivals(
    source: Demuxer, reconnect_s: float, patience_s: float, stopped: threading.Event
) -> Generator[tuple[Arrival, Arrival], None, None]:
    """Each with the newest. A keyframe replaces a backlog that is longer than `patience_s`."""

    def read() -> Generator[Arrival, None, None]:
        attempts, number, offset = count(), 0, 0

        def connect() -> Generator[Stored, None, None]:
            return _connection(source, bool(next(attempts)), stopped)

        waited_s = 0 if source.is_piped else reconnect_s
        with closing(across_breaks(source.name, connect, waited_s, stopped)) as packets:
            for packet in packets:
                yield Arrival(packet, source.link, number, offset, time.monotonic())
                number, offset = number + bool(packet.size), offset + packet.size

    def is_outdated(oldest: Arrival, new: Arrival) -> bool:
        return (
            (new.packet.is_keyframe and oldest.lag_s(new) > patience_s)
            or new.number - oldest.number > MAX_PACKETS
            or new.offset - oldest.offset > MAX_BACKLOG_BYTES
        )

    return read_ahead(read(), stopped, is_outdated)


def stream_shots(source: Demuxer, reconnect_s: float, stopped: threading.Event) -> Shots:
    """A decoder that has fallen behind gives nothing until it catches up, or a keyframe comes."""
    clock, due, index, is_first = Clock(source.period_s), None, 0, True
    with closing(arrivals(source, reconnect_s, _MAX_FRAME_AGE_S, stopped)) as arrived:
        for arrival, newest in arrived:
            packet, link = arrival.packet, arrival.link
            if (link, arrival.number) != due:
                if not packet.is_keyframe:
                    continue
                link.codec.flush_buffers()
                index, is_first = arrival.number, True
            due, frames = (link, arrival.number + 1), []
            if link.is_damaged_jpeg(packet):
                link.is_suspect = True
                continue
            with suppress(av.FFmpegError):  # The next keyframe mends it.
                frames = link.codec.decode(packet)
            for frame in frames:
                convert = partial(source.display_of(frame, link).pixels, frame)
                shot = Shot(
                    convert, clock.time_of(frame.pts, link, arrival.arrived_s, index), index
                )
                yield shot if is_first or arrival.lag_s(newest) <= _MAX_FRAME_AGE_S else None
                index, is_first = index + 1, False


def _connection(
    source: Demuxer, is_new: bool, stopped: threading.Event
) -> Generator[Stored, None, None]:
    why, damaged = "the stream ended", 0
    with closing(source):
        if is_new:
            source.open()
            if source.format == "hls" and not source.is_endless:
                return  # The broadcast is over, and its playlist has become a recording.
        link, pace = source.link, _Pace(stopped)
        try:
            source.skip_to_keyframe()
            for packet in (each for each in source.packets() if each.stream is source.stream):
                link.is_suspect = link.is_suspect and link.is_damaged_jpeg(packet)
                damaged = damaged + 1 if link.is_suspect else 0
                if damaged == _MAX_DAMAGED_IN_A_ROW:
                    raise VideoError(f"{source.name} sends only damaged JPEGs")
                if source.format == "hls":
                    pace.wait_for(link.seconds(packet.dts))
                if not damaged:
                    yield packet
            if source.is_piped:
                return
        except av.FFmpegError as error:
            why = reason(error)
    raise VideoError(f"{source.name} broke off: {why}")


class _Pace:
    """A playlist's segments come whole, and all but their last frames would count as stale."""

    def __init__(self, stopped: threading.Event) -> None:
        self._stopped = stopped
        self._due_s = time.monotonic()
        self._last_s: float | None = None

    def wait_for(self, stamp_s: float | None) -> None:
        if stamp_s is None:
            return
        if self._last_s is not None and 0 < stamp_s - self._last_s < _MAX_STEP_S:
            self._due_s += stamp_s - self._last_s
        self._last_s = stamp_s
        self._stopped.wait(self._due_s - time.monotonic())
