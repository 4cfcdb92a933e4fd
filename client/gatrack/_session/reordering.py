"""Packets come in decoding order, and a session's frames go in display order.

Each picture keeps all the packets that it needs, from a keyframe on, and a decoder is sent those
that it lacks. So a start between keyframes, a skipped picture and a new server need nothing more.
"""

import heapq
import math
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from gatrack._frames import Frame, Image
from gatrack._packets import MAX_PACKETS, Packet, Unit, Units


class Picture(NamedTuple):
    given: Frame | Image
    packet: Packet
    needs: tuple[Packet, ...]
    """They go on past its own, far enough for a decoder to let go of it."""
    last: bool
    """No more follow, so the decoder must be drained instead."""
    run: int
    """Pictures of different runs share no packets, even if those have the same numbers."""


Ordered = Frame | Image | Picture


class Reorderer:
    """Holds back as many pictures as the decoder will. Any other frame passes at once."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._known: dict[int, Packet] = {}
        self._waiting: list[tuple[int, int, Frame | Image, Packet]] = []
        self._arrivals = count()
        self._latest: Packet | None = None  # Of those that were let go.
        self._first_number: int | None = None  # Since the last flush.
        self._first_index = -math.inf
        self._run = 0

    def first(self, given: Frame | Image) -> Ordered:
        """A session's first frame. Pictures that are shown before it will get no answer."""
        [ordered] = self.push(given) + self.flush()
        if isinstance(ordered, Picture):
            self._first_index = ordered.packet.index
        return ordered

    def push(self, given: Frame | Image) -> list[Ordered]:
        packet = given.image if isinstance(given, Frame) else given
        if not isinstance(packet, Packet):
            return [*self.flush(), given]
        ready = self._start_afresh() if self._is_of_another_run(packet) else []
        if self._first_number is None:
            self._first_number = packet.number
        # What the caller left out before this run is made up for. Within it, that is a loss.
        for each in packet.earlier:
            if each.number < self._first_number or not each.shown:
                self._known.setdefault(each.number, each)
        self._known[packet.number] = packet
        if packet.index >= self._first_index:
            heapq.heappush(self._waiting, (packet.index, next(self._arrivals), given, packet))
        if len(self._waiting) > packet.format.reorder_depth:
            ready.append(self._let_go(last=False))
        return ready

    def flush(self) -> list[Ordered]:
        self._first_number = None
        return [self._let_go(last=True) for _ in range(len(self._waiting))]

    @property
    def has_hole(self) -> bool:
        """Whether a flush would give a picture before an earlier one that has yet to come."""
        if not (indexes := [index for index, *_ in self._waiting]):
            return False
        first = self._latest.index + 1 if self._latest else min(indexes)
        return max(indexes) - first >= len(indexes)

    def _is_of_another_run(self, packet: Packet) -> bool:
        """Such as the same file again, or a camera that has changed its settings."""
        if any(packet.format != each.format for *_, each in self._waiting[:1]):
            return True
        # Another file's numbers may carry on from these.
        for each in packet.earlier[:1]:
            if self._known.get(each.number, each).data != each.data:
                return True
        if (latest := self._latest) is None:
            return False
        is_repeat = packet.number <= latest.number and packet.index <= latest.index
        return is_repeat or (packet.format != latest.format and not self._waiting)

    def _start_afresh(self) -> list[Ordered]:
        ready = self.flush()
        self._known, self._latest, self._first_index = {}, None, -math.inf
        self._run += 1
        return ready

    def _let_go(self, last: bool) -> Picture:
        index, _, given, packet = heapq.heappop(self._waiting)
        needs = sorted(self._known.values(), key=attrgetter("number"))[-MAX_PACKETS:]
        # In an open group, the pictures just before a keyframe come after it, yet need the last.
        keys = [n for n, each in enumerate(needs) if each.keyframe and each.index <= index]
        needs = needs[keys[-1] if keys else 0 :]
        size = sum([len(each.data) for each in needs])
        while size > self._max_bytes and len(needs) > 1:
            size -= len(needs.pop(0).data)
        self._known, self._latest = {each.number: each for each in needs}, packet
        return Picture(given, packet, tuple(needs), last, self._run)


class Sent:
    """What one decoder has been given."""

    def __init__(self) -> None:
        self._run: int | None = None
        self._number = self._index = 0
        self._drained = False

    def units_for(self, picture: Picture) -> Units:
        packet, needs = picture.packet, picture.needs
        unsent = [each for each in needs if each.number > self._number]
        restarts = (
            picture.run != self._run
            or packet.index <= self._index
            or (self._drained and bool(unsent))
            or (needs[0].keyframe and needs[0].number > self._number + 1)
        )
        if restarts:
            unsent, self._number = list(needs), needs[0].number - 1
        units = []
        for each in unsent:
            units.append(Unit(each.data, each.index, each.keyframe, each.number > self._number + 1))
            self._number = each.number
        self._run, self._index, self._drained = picture.run, packet.index, picture.last
        return Units(packet.format if restarts else None, units, packet.index, picture.last)
