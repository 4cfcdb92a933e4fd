"""A file's or a stream's H.264 or H.265 as it came, with the numbers that its frames would have."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise

import av

from gatrack._packets import MAX_PACKETS, MAX_REORDER_DEPTH, Packet
from gatrack._sources.containers import reason
from gatrack._sources.demuxer import Demuxer
from gatrack._sources.nal_units import AnnexB, MalformedError
from gatrack._sources.pictures import Coded, DisplayOrder, Unpacker, refusal
from gatrack._sources.streams import MAX_BACKLOG_BYTES, Clock, arrivals
from gatrack._sources.video_file import damage, numbered
from gatrack.errors import InvalidFrameError, VideoError

# How many packets show whether B-frames have their times. A stream's must be waited for.
_TRIAL_PACKETS, _LIVE_TRIAL_PACKETS = 64, 8
# A live session skips by itself, so only a caller that is this far behind loses packets.
_PATIENCE_S = 1

Numbered = Iterator[tuple[Coded, float | None, int]]


def check(source: Demuxer) -> None:
    """Raises VideoError if it cannot go as packets. Either way, all of it is still to be read."""
    link = source.link
    try:
        Unpacker(source, link)
        if source.is_live:
            source.skip_to_keyframe()
        first = _first_picture(source)
        display = source.display_of(first, link)
        display.check_colours(first)
        display.format(link.codec.name, link.codec.reorder_depth)
        if display.is_stretched:
            raise refusal(source, "its values are a sensor's raw counts, which need stretching")
        if first.interlaced_frame:
            raise refusal(source, "it is interlaced")
        if link.codec.reorder_depth and _lacks_times(source):
            raise refusal(source, "it has B-frames, but not the times at which to show them")
    except (av.FFmpegError, EOFError) as error:
        raise damage(source, 0, reason(error)) from None
    except InvalidFrameError as error:
        raise refusal(source, str(error)) from None


def recorded_packets(source: Demuxer, start: int, end: int | None) -> Iterator[Packet]:
    def pictures() -> Iterator[Coded]:
        found = map(Unpacker(source, source.link).unpack, source.checked_packets())
        for number, each in enumerate(filter(None, found)):
            each.number = number
            yield each

    order = DisplayOrder(source)
    shown = ((each, each.stamp, False) for each in order.shown(pictures()))
    with closing(source):
        indexed = _in_decoding_order(order, numbered(source, shown, start, end, start), start)
        yield from _with_earlier(source, indexed, start)


def live_packets(source: Demuxer, end: int | None, reconnect_s: float) -> Iterator[Packet]:
    def timed(shown: Iterable[Coded]) -> Numbered:
        clock, index = Clock(source.period_s), -1
        for each in shown:
            index += 1 + each.missed * (index >= 0)
            if end is None or index <= end:
                yield each, clock.time_of(each.stamp, each.link, each.arrived_s, index), index
            if end is not None and index >= end:
                return

    order = DisplayOrder(source)
    with closing(_arriving(source, reconnect_s)) as pictures:
        yield from _with_earlier(source, _in_decoding_order(order, timed(order.shown(pictures))), 0)


def _first_picture(source: Demuxer) -> av.VideoFrame:
    codec, key = source.link.codec, None
    try:
        for packet in islice(source.peek(), 2 * MAX_PACKETS):
            key = key or (packet if packet.is_keyframe else None)
            frames = []
            with suppress(av.InvalidDataError):
                frames = codec.decode(packet)
            if not frames:
                continue
            first = frames[0]
            if first.is_corrupt and not source.is_live:
                raise EOFError("part of the picture is missing")
            if key and (key.is_discard or (first.pts == key.pts and first.key_frame)):
                return first
            break
    finally:
        codec.flush_buffers()
    raise refusal(source, "its first picture is not a whole keyframe")


def _lacks_times(source: Demuxer) -> bool:
    annex_b, stamps = AnnexB(source.link.codec.name, source.link.codec.extradata), []
    has_b_frames = False
    for packet in islice(source.peek(), _LIVE_TRIAL_PACKETS if source.is_live else _TRIAL_PACKETS):
        with suppress(MalformedError):
            unit = annex_b.convert(bytes(packet), False)
            has_b_frames |= bool(unit and unit.is_b)
        if (stamp := source.stamp_of(packet)) is not None:
            stamps.append(stamp)
        if any(later < earlier for earlier, later in pairwise(stamps[-2:])):
            return False
    return has_b_frames


def _arriving(source: Demuxer, reconnect_s: float) -> Generator[Coded, None, None]:
    """A packet that was skipped or damaged leaves out its number, and so does a break."""
    unpacker, due, number, missed = None, 0, 0, 0
    with closing(arrivals(source, reconnect_s, _PATIENCE_S, threading.Event())) as arrived:
        for (packet, link, count, _, arrived_s), _ in arrived:
            if not (unpacker and unpacker.link is link):
                unpacker, number = Unpacker(source, link), number + bool(unpacker)
            due, missed = count + bool(packet.size), missed + count - due
            try:
                coded = None if packet.is_corrupt else unpacker.unpack(packet)
                missed += packet.is_corrupt
            except MalformedError:
                coded, missed = None, missed + 1
            if coded:
                coded.number, coded.missed, coded.arrived_s = number + missed, missed, arrived_s
                number, missed = coded.number + 1, 0
                yield coded


def _in_decoding_order(order: DisplayOrder, shown: Numbered, start: int = 0) -> Iterator[Coded]:
    try:
        for each, time_s, index in shown:
            each.index, each.time_s, each.shown = index, time_s, index >= start
            yield from order.ready()
    except VideoError:
        yield from order.rest()
        raise
    yield from order.rest()


def _with_earlier(source: Demuxer, pictures: Iterable[Coded], start: int) -> Iterator[Packet]:
    """Picture `start` comes first. The packets in `earlier` have none, so they keep no others."""
    assert source.display
    format_of = cache(source.display.format)
    groups, first_size = _Groups(), None
    ahead: list[Packet] | None = []  # Shown after the first picture, but decoded before it.
    for each in pictures:
        assert each.index is not None
        first_size, format = (
            first_size or each.size,
            format_of(each.link.codec.name, each.reorder_depth),
        )
        bare = Packet(
            each.data, format, each.keyframe, each.number, each.index, each.time_s, (), each.shown
        )
        earlier = groups.add(bare)
        if not each.shown:
            continue
        packet = replace(bare, earlier=tuple(earlier))
        if ahead is None:
            yield packet
        elif each.index > start:
            ahead.append(packet)
        elif each.size != first_size:
            raise refusal(source, f"its size changes before frame {start}")
        elif not (each.keyframe or (earlier[0].keyframe and len(earlier) < MAX_PACKETS)):
            raise refusal(source, f"frame {start} is too far from a keyframe")
        else:
            yield from (packet, *ahead)
            ahead = None


class _Groups:
    """The packets since the latest keyframe, and while they may be needed, those before it."""

    def __init__(self) -> None:
        self._previous: list[Packet] = []
        self._current: list[Packet] = []
        self._key_index = self._bytes = 0

    def add(self, packet: Packet) -> list[Packet]:
        """Gives those that it needs."""
        if packet.keyframe:
            self._previous, self._current = self._current, []
            self._key_index, self._bytes = packet.index, 0
            # Pictures that are shown before it may need hidden ones that no packet has carried.
            is_due = any(each.shown for each in self._previous) and not self._previous[-1].shown
            needs = self._previous if is_due else []
        else:
            self._previous = self._previous if packet.index < self._key_index else []
            needs = self._previous + self._current
        self._current.append(packet)
        self._bytes += len(packet.data)
        if len(self._current) >= MAX_PACKETS or self._bytes > MAX_BACKLOG_BYTES:
            # No session can start from so far back, but a running one needs those that are hidden.
            self._current, self._bytes = self._current[-MAX_REORDER_DEPTH:], 0
        return needs
