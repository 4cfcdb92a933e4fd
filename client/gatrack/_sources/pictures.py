"""A stream's pictures while they are still compressed, and the order in which they are shown."""

from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, dropwhile
from operator import attrgetter
from typing import cast

import av

from gatrack._packets import CODECS, MAX_REORDER_DEPTH, OnlyFramesError
from gatrack._sources.demuxer import Demuxer, Link, Stored
from gatrack._sources.nal_units import AnnexB, MalformedError
from gatrack.errors import VideoError

# With up to this many B-frames in a row, a live stream's packets go on at an even pace.
_USUAL_B_FRAMES = 3
_place = attrgetter("place")


def refusal(source: Demuxer, cause: str) -> VideoError:
    return OnlyFramesError.of(source.name, cause)


@dataclass(eq=False, slots=True)
class Coded:
    data: bytes
    keyframe: bool
    is_b: bool
    stamp: int | None
    is_discarded: bool
    """An edit list leaves it out."""
    link: Link
    reorder_depth: int
    size: tuple[int, int] | None
    number: int = 0
    missed: int = 0
    """How many pictures were lost just before it."""
    arrived_s: float = 0
    place: tuple[int, int] = (0, 0)
    """It sorts in display order."""
    index: int | None = None
    time_s: float | None = None
    shown: bool = False


class Unpacker:
    """Reads one connection's packets. It decodes one only where a new sequence header begins."""

    def __init__(self, source: Demuxer, link: Link) -> None:
        if link.codec.name not in CODECS:
            raise refusal(source, f"it is {link.codec.name}, and not H.264 or H.265")
        self.link, self._source = link, source
        self._annex_b = AnnexB(link.codec.name, link.codec.extradata)
        self._sequence_set: bytes | None = None
        self._depth, self._size = link.codec.reorder_depth, cast(tuple[int, int] | None, None)

    def unpack(self, packet: Stored) -> Coded | None:
        if packet.has_sidedata("new_extradata"):
            self._annex_b.configure(bytes(packet.get_sidedata("new_extradata")))
        if not (unit := self._annex_b.convert(bytes(packet), packet.is_keyframe)):
            return None
        if packet.is_keyframe and self._sequence_set != self._annex_b.sequence_set:
            self._inspect(unit.data)
        stamp, key, is_discarded = (
            self._source.stamp_of(packet),
            packet.is_keyframe,
            packet.is_discard,
        )
        return Coded(
            unit.data, key, unit.is_b, stamp, is_discarded, self.link, self._depth, self._size
        )

    def _inspect(self, keyframe: bytes) -> None:
        codec = cast(av.VideoCodecContext, av.CodecContext.create(self.link.codec.name, "r"))
        codec.thread_count = 1
        # H.264 need not declare its depth, which FFmpeg has then found from the first pictures.
        codec.reorder_depth = self._depth if self._sequence_set is None else 0
        with suppress(av.FFmpegError):  # The damage shows when the picture is tracked.
            for frame in codec.decode(av.Packet(keyframe)) + codec.decode(None):
                self._depth, self._size = codec.reorder_depth, (frame.width, frame.height)
        self._sequence_set = self._annex_b.sequence_set


class DisplayOrder:
    """Sorts pictures by their stamps, so that they can be numbered, and then puts them back."""

    def __init__(self, source: Demuxer) -> None:
        self._source = source
        self._waiting: deque[Coded] = deque()
        self._recent: deque[Coded] = deque(maxlen=MAX_REORDER_DEPTH)
        self._group = self._declared_depth = self._depth = 0
        self._entry: Coded | None = None  # The keyframe at the start, or after the latest loss.
        self._indexes_before = count(-(2**31))
        self._highest = -1

    def shown(self, pictures: Iterable[Coded]) -> Iterator[Coded]:
        """In display order. The caller sets each one's `index`."""
        has_begun = has_ended = False
        for each in self._sorted(dropwhile(lambda each: not each.keyframe, pictures)):
            if each.index is not None:
                continue
            if not each.is_discarded:
                if has_ended:
                    raise refusal(self._source, "its edit list leaves out a part in the middle")
                has_begun = True
                yield each
            elif not (has_ended := has_begun):
                each.index = next(self._indexes_before)

    def ready(self) -> Iterator[Coded]:
        """In decoding order, those whose index is known. A burst would make a session skip."""
        is_first, waiting = True, self._waiting
        while waiting and (index := waiting[0].index) is not None:
            if not is_first and len(waiting) <= self._depth + _USUAL_B_FRAMES:
                return
            is_first, self._highest = False, max(self._highest, index)
            yield waiting.popleft()

    def rest(self) -> Iterator[Coded]:
        """Those that are still without an index come after the end, and are not shown."""
        known = [each.index for each in self._waiting if each.index is not None]
        late = sorted((each for each in self._waiting if each.index is None), key=_place)
        for index, each in enumerate(late, max([self._highest, *known]) + 1):
            each.index = index
        return iter(self._waiting)

    def _sorted(self, pictures: Iterable[Coded]) -> Iterator[Coded]:
        held: list[Coded] = []
        try:
            for each in pictures:
                self._admit(each)
                insort(held, each, key=_place)
                # A file can be read further ahead than it says it must be.
                while len(held) > (self._depth if self._source.is_live else MAX_REORDER_DEPTH):
                    yield held.pop(0)
        except (av.FFmpegError, EOFError, VideoError) as error:
            # What a decoder still held back at a broken packet may belong after the lost pictures.
            is_abrupt = isinstance(error, MalformedError | av.FFmpegError)
            yield from held[: max(0, len(held) - self._depth * is_abrupt)]
            raise
        yield from held

    def _admit(self, new: Coded) -> None:
        last = self._recent[-1] if self._recent else None
        if new.keyframe and (not last or new.number > last.number + 1):
            self._entry = new
        if new.reorder_depth != self._declared_depth:
            self._depth = self._declared_depth = new.reorder_depth
        self._group += new.keyframe or new.stamp is None or not last or last.stamp is None
        new.place = self._group, new.stamp or 0
        later = [each for each in self._recent if each.place > new.place]
        if len(later) > self._depth and new.is_b and new.link.codec.name == "h264":
            self._depth = len(later)
            for each in self._waiting:
                each.reorder_depth = (
                    self._depth if each.number >= later[0].number else each.reorder_depth
                )
        elif len(later) > self._depth:  # The clock has been set back.
            self._group += 1
            new.place = self._group, new.stamp or 0
        # What is shown before that keyframe builds on pictures that never came.
        if self._entry and self._group == self._entry.place[0] and new.place < self._entry.place:
            new.index = next(self._indexes_before)
        new.reorder_depth = self._depth
        self._recent.append(new)
        self._waiting.append(new)
