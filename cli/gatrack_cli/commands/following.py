"""A source's frames on their way through a session, and back into frame order."""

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
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.keyframes import Keyframes
from gatrack_model.formats.detection_file import DetectionFile

Tracked: TypeAlias = Iterator[tuple[Pixels | None, Result]]
"""Each result with the picture that it belongs to, if one is wanted."""

_LENGTH_BYTES = 8


class Names:
    """Keeps a clip's marked targets apart from detected ones. Without a clip, it changes nothing.

    A session cannot know the numbers that later keyframes will use. So marked targets travel
    under names that are no numbers, and detected ones are numbered on from the highest of them.
    """

    def __init__(self, clip: Clip | None) -> None:
        numbers = {name: clip.number(name) for name in clip.labels} if clip else {}
        self._sent = {name: f"marked {number}" for name, number in numbers.items()}
        self._marked = {sent: name for name, sent in self._sent.items()}
        self._highest = max(numbers.values(), default=0)

    def sent(self, name: str) -> str:
        return self._sent.get(name, name)

    def restore(self, result: Result) -> Result:
        if not self._sent:
            return result
        targets = [replace(each, id=self._name(each.id)) for each in result.targets.values()]
        return replace(
            result,
            targets={target.id: target for target in targets},
            started=tuple(map(self._name, result.started)),
            ended=tuple(map(self._name, result.ended)),
        )

    def _name(self, sent: str) -> str:
        return self._marked.get(sent) or str(int(sent) + self._highest)


def follow(
    session: ReadingSession,
    first: VideoFrame,
    video: Video,
    keyframes: Keyframes,
    found: DetectionFile | None,
    names: Names,
    interrupts: Interrupts,
) -> Tracked:
    result = names.restore(session.first_result)
    yield first.pixels, result
    results = session.track(_to_send(video.frames, keyframes, found, names, set(result.targets)))
    for newer in interrupts.while_waiting(results):
        # The source drops frames too, which the session never sees.
        dropped = tuple(range(result.frame_id + 1, newer.frame_id))
        result = replace(names.restore(newer), dropped=dropped)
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


def _to_send(
    frames: Iterable[VideoFrame],
    keyframes: Keyframes,
    found: DetectionFile | None,
    names: Names,
    present: set[str],
) -> Iterator[Frame]:
    for frame in frames:
        edits: list[SetTarget | RemoveTarget] = []
        for target, box in keyframes.boxes.get(frame.index, {}).items():
            if box:
                present.add(target)
                edits.append(SetTarget(names.sent(target), box))
            elif target in present:
                present.remove(target)
                edits.append(RemoveTarget(names.sent(target)))
        detections = found.at(frame.index) if found else None
        yield Frame(frame.pixels, frame.index, frame.time_s, edits, detections)


def _popped(stack: IO[bytes]) -> Iterator[Result]:
    end = stack.seek(0, os.SEEK_END)
    while end:
        end = stack.seek(end - _LENGTH_BYTES)
        end = stack.seek(end - int.from_bytes(stack.read(_LENGTH_BYTES)))
        yield pickle.load(stack)
