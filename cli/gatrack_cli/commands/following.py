"""A source's frames on their way through a session, with keyframes, and back into frame order."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import IO, TypeAlias, cast

from gatrack import Frame, RemoveTarget, Result, SetTarget
from gatrack._session.reading import ReadingSession
from gatrack.video import Pixels, Video, VideoFrame
from gatrack_cli.commands.interrupts import Interrupts
from gatrack_cli.formats.keyframes import Keyframes

Tracked: TypeAlias = Iterator[tuple[Pixels | None, Result]]
"""Each result with the picture that it belongs to, if one is wanted."""

_LENGTH_BYTES = 8


def follow(
    session: ReadingSession,
    first: VideoFrame,
    video: Video,
    keyframes: Keyframes,
    interrupts: Interrupts,
) -> Tracked:
    result = session.first_result
    yield first.pixels, result
    results = session.track(_with_edits(video.frames, keyframes, set(result.targets)))
    for newer in interrupts.while_waiting(results):
        # The source drops frames too, which the session never sees.
        result = replace(newer, dropped=tuple(range(result.frame_id + 1, newer.frame_id)))
        yield cast(Pixels, cast(Frame, results.frame).image), result


def in_frame_order(tracked: Tracked, reopen: Callable[[int, int], Video] | None) -> Tracked:
    """Turns a backward run around on disk, as far as it got. `reopen` gives the pictures again."""
    with tempfile.TemporaryFile() as stack:
        last = None
        try:
            for _, result in tracked:
                data = pickle.dumps(result)
                stack.write(data + len(data).to_bytes(_LENGTH_BYTES))
                first, last = result.frame_id, result.frame_id if last is None else last
        finally:
            if last is not None:
                pictures = (
                    (f.pixels for f in reopen(first, last).frames) if reopen else repeat(None)
                )
                yield from zip(pictures, _popped(stack), strict=False)


def _with_edits(
    frames: Iterable[VideoFrame], keyframes: Keyframes, present: set[str]
) -> Iterator[Frame]:
    for frame in frames:
        edits: list[SetTarget | RemoveTarget] = []
        for target, box in keyframes.boxes.get(frame.index, {}).items():
            if box:
                present.add(target)
                edits.append(SetTarget(target, box))
            elif target in present:
                present.remove(target)
                edits.append(RemoveTarget(target))
        yield Frame(frame.pixels, frame.index, frame.time_s, edits)


def _popped(stack: IO[bytes]) -> Iterator[Result]:
    end = stack.seek(0, os.SEEK_END)
    while end:
        end = stack.seek(end - _LENGTH_BYTES)
        end = stack.seek(end - int.from_bytes(stack.read(_LENGTH_BYTES)))
        yield pickle.load(stack)
