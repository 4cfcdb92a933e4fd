"""A recording's frames, as BGR pixels, seconds since the first frame, and an index."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice, takewhile
from typing import TypeVar

import av
import numpy as np

from gatrack._sources.containers import reason
from gatrack._sources.demuxer import Demuxer, GapError
from gatrack._sources.levels import Pixels
from gatrack.errors import VideoError

T = TypeVar("T")

# The most decoded frames held at once on the way backwards.
_REVERSE_BYTES = 256 << 20


def forwards(
    source: Demuxer, start: int, end: int | None
) -> Iterator[tuple[Pixels, float | None, int]]:
    with closing(source):
        for frame, time_s, index in numbered(source, _decode(source), start, end, start):
            if index >= start:
                yield _pixels(source, frame), time_s, index


def backwards(
    source: Demuxer, start: int, end: int | None
) -> Iterator[tuple[Pixels, float | None, int]]:
    """A first pass finds the times and keyframes. Then one stretch at a time is decoded."""
    times, keys, size = array("d"), {}, 1
    needed = start if end is None else end
    try:
        for frame, time_s, index in numbered(source, _decode(source), start, end, needed):
            times.append(np.nan if time_s is None else time_s)
            size = max(size, sum(plane.buffer_size for plane in frame.planes))
            if frame.key_frame and frame.pts is not None:
                keys[index] = frame.pts
        # Joined recordings repeat their stamps, which then identify no frame.
        uses = Counter(keys.values())
        by_stamp = {stamp: index for index, stamp in keys.items() if uses[stamp] == 1}
        entries = list(by_stamp.values())
        stop = len(times)
        while stop > start:
            place = bisect_right(entries, stop - 1)
            nearest = entries[max(0, place - 2) : place][::-1]
            first = max(start, stop - max(1, _REVERSE_BYTES // size), *nearest[:1])
            stretch = _stretch(source, first, stop, [keys[each] for each in nearest], by_stamp)
            for index in reversed(range(first, stop)):
                time_s = None if np.isnan(times[index]) else times[index]
                yield _pixels(source, stretch.pop()), time_s, index
            stop = first
    finally:
        source.close()


def numbered(
    source: Demuxer,
    pictures: Iterator[tuple[T, int | None, bool]],
    start: int,
    end: int | None,
    needed: int,
) -> Iterator[tuple[T, float | None, int]]:
    """Every picture up to `end`. It is an error if they run out before frame `needed`.

    They come in display order, each with its stamp and whether it is damaged.
    """
    count, why = 0, None
    start_s: float | None = None
    time_s: float | None = None
    try:
        for picture, stamp, is_damaged in pictures:
            if count == source.frame_count:
                source.frame_count = None
            # One picture more is read, to learn whether `end` was the last.
            if end is not None and count > end:
                return
            # The decoder has patched it up, so a later start can pass over it.
            if is_damaged and count >= start:
                raise EOFError("part of the picture is missing")
            previous_s, time_s = time_s, source.link.seconds(stamp)
            if previous_s is not None and (time_s is None or time_s <= previous_s):
                time_s = previous_s + source.period_s
            start_s = time_s if start_s is None else start_s
            yield picture, None if time_s is None or start_s is None else time_s - start_s, count
            count += 1
    except (av.FFmpegError, EOFError) as error:
        why = reason(error)
    if why and (end is None or count <= end):
        raise damage(source, count, why)
    if count == 0:
        raise VideoError(f"{source.name} is not a video: it holds no frames")
    if count <= needed:
        raise VideoError(f"{source.name} has no frame {needed}; its last is {count - 1}")
    source.frame_count = count


def damage(source: Demuxer, index: int, why: str) -> VideoError:
    doubt = "" if index else "is not a video, or "
    return VideoError(f"{source.name} {doubt}is damaged at frame {index}: {why}")


def _decode(source: Demuxer) -> Iterator[tuple[av.VideoFrame, int | None, bool]]:
    link = source.link
    try:
        for packet in source.checked_packets():
            is_damaged = link.is_damaged_jpeg(packet)
            for frame in link.codec.decode(packet):
                source.display_of(frame, link)
                yield frame, source.stamp_of(frame), is_damaged or frame.is_corrupt
    except GapError:
        for frame in takewhile(lambda frame: not frame.is_corrupt, link.codec.decode(None)):
            yield frame, source.stamp_of(frame), False
        raise


def _stretch(
    source: Demuxer, first: int, stop: int, stamps: list[int], by_stamp: dict[int, int]
) -> list[av.VideoFrame]:
    """A seek may land elsewhere than asked, so frames count from a keyframe that is known."""
    for stamp in stamps:
        with suppress(av.FFmpegError):
            source.container.seek(stamp, stream=source.stream)
            frames = source.container.decode(source.stream)
            key = next((frame for frame in frames if frame.key_frame), None)
            at = None if key is None or key.pts is None else by_stamp.get(key.pts)
            if key and at is not None and at <= first:
                stretch = list(islice(chain([key], frames), first - at, stop - at))
                if len(stretch) == stop - first:
                    return stretch
    source.open()
    stretch = []
    with suppress(av.FFmpegError):
        stretch = list(islice(source.container.decode(source.stream), first, stop))
    if len(stretch) < stop - first:
        raise VideoError(f"frame {stop - 1} of {source.name} cannot be read a second time")
    return stretch


def _pixels(source: Demuxer, frame: av.VideoFrame) -> Pixels:
    return source.display_of(frame, source.link).pixels(frame)
