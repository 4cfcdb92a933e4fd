"""A source's frames on their way through a session, and back into frame order."""

import logging
import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import IO, TypeAlias, cast

from gatrack import (
    Frame,
    InvalidFrameError,
    Packet,
    RemoveTarget,
    Result,
    Results,
    SetTarget,
    VideoError,
)
from gatrack._frames import Edit
from gatrack._session.reading import ReadingSession
from gatrack.video import Pixels, Video, VideoFrame
from gatrack_cli.commands.interrupts import Interrupts
from gatrack_cli.commands.pictures import UNDECODED, Pictures, Screen, image_of
from gatrack_cli.formats.clip import Clip
from gatrack_cli.formats.keyframes import Keyframes
from gatrack_model.formats.detection_file import DetectionFile

Tracked: TypeAlias = Iterator[tuple[Pixels | None, Result]]
"""Each result with the picture that it belongs to, if one is wanted."""

_LENGTH_BYTES = 8
_log = logging.getLogger("gatrack")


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
    pictures: Pictures,
    keyframes: Keyframes,
    found: DetectionFile | None,
    names: Names,
    interrupts: Interrupts,
    *,
    renders: bool,
    reverse: bool,
) -> Tracked:
    def pixels_of(image: object, index: int) -> Pixels | None:
        if isinstance(image, Packet):
            return screen.pixels(index) if screen else None
        return cast(Pixels, image)

    first, result = pictures.first, names.restore(session.first_result)
    screen = Screen(pictures.video, first) if renders and isinstance(first, Packet) else None
    yield pixels_of(image_of(first), first.index), result
    rest = screen.watch(pictures.video.packets) if screen else pictures.rest
    edits = _edits(keyframes, names, result, reverse)
    results, is_damaged = session.track(_to_send(rest, edits, found)), False
    while True:
        try:
            for newer in interrupts.while_waiting(results):
                # The source drops frames too, which the session never sees.
                dropped = tuple(range(result.frame_id + 1, newer.frame_id))
                result, is_damaged = replace(names.restore(newer), dropped=dropped), False
                yield pixels_of(cast(Frame, results.frame).image, result.frame_id), result
            return
        except UNDECODED as error:
            if not pictures.are_packets:
                raise
            name, index = pictures.video.name, result.frame_id + 1
            if pictures.video.live and isinstance(error, InvalidFrameError):
                if not is_damaged:
                    _log.warning("%s is damaged at %s", name, error)
                is_damaged = True
            elif _has_stood_still(results) and pictures.switch_to_frames(index):
                results = session.track(_to_send(pictures.rest, edits, found))
            elif isinstance(error, InvalidFrameError):
                cause = "part of the picture is missing"
                raise VideoError(f"{name} is damaged at frame {index}: {cause}") from None
            else:
                raise


def _has_stood_still(results: Results) -> bool:
    """Whether the frames that were already on their way have failed too."""
    results.stop()
    while True:
        with suppress(*UNDECODED, VideoError):
            return next(results, None) is None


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
    pictures: Iterable[VideoFrame | Packet],
    edits: Mapping[int, list[Edit]],
    found: DetectionFile | None,
) -> Iterator[Frame]:
    for each in pictures:
        detections = found.at(each.index) if found else None
        yield Frame(image_of(each), each.index, each.time_s, edits.get(each.index, ()), detections)


def _edits(
    keyframes: Keyframes, names: Names, first: Result, reverse: bool
) -> dict[int, list[Edit]]:
    """By frame. Packets do not come in the order in which their edits apply."""
    present, edits = set(first.targets), defaultdict[int, list[Edit]](list)
    for index in sorted(keyframes.boxes, reverse=reverse):
        if index == first.frame_id or (index > first.frame_id) == reverse:
            continue
        for target, box in keyframes.boxes[index].items():
            if box:
                present.add(target)
                edits[index].append(SetTarget(names.sent(target), box))
            elif target in present:
                present.remove(target)
                edits[index].append(RemoveTarget(names.sent(target)))
    return edits


def _popped(stack: IO[bytes]) -> Iterator[Result]:
    end = stack.seek(0, os.SEEK_END)
    while end:
        end = stack.seek(end - _LENGTH_BYTES)
        end = stack.seek(end - int.from_bytes(stack.read(_LENGTH_BYTES)))
        yield pickle.load(stack)
