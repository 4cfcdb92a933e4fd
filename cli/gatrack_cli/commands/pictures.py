"""What `track` sends: a video's packets where it can, and otherwise its frames."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar, cast

import av

from gatrack import InvalidFrameError, LimitExceededError, Packet
from gatrack._packets import OnlyFramesError
from gatrack._session.reordering import Ordered, Picture, Reorderer, Sent
from gatrack.video import Pixels, Video, VideoFrame

T = TypeVar("T")

UNDECODED = InvalidFrameError, LimitExceededError, OnlyFramesError
"""After these, a file's frames may still be read. If not, they name its damage."""
_MAX_FIRST_KEYFRAMES = 10


def image_of(picture: VideoFrame | Packet) -> Pixels | Packet:
    return picture if isinstance(picture, Packet) else picture.pixels


class Pictures:
    def __init__(
        self, video: Video, start: int, reopen: Callable[[int], Video] | None, as_packets: bool
    ) -> None:
        """`reopen` gives the video again from a frame on. A pipe has none."""
        self.video, self.are_packets = video, as_packets and video.has_packets
        self.rest: Iterator[VideoFrame | Packet] = video.frames
        if self.are_packets:
            self.rest = video.packets
        self._reopen = None if video.live else reopen
        try:
            self._take_first()
        except OnlyFramesError:
            if not self.switch_to_frames(start):
                raise
            self._take_first()

    def _take_first(self) -> None:
        self.first: VideoFrame | Packet = next(self.rest)

    @property
    def size(self) -> tuple[int, int]:
        if isinstance(self.first, Packet):
            return cast(tuple[int, int], self.video.size)
        return self.first.pixels.shape[1], self.first.pixels.shape[0]

    def switch_to_frames(self, start: int) -> bool:
        """Gives whether it could."""
        if not (self.are_packets and self._reopen):
            return False
        self.video = self._reopen(start)
        self.rest, self.are_packets = self.video.frames, False
        return True

    def begin(self, start: Callable[[VideoFrame | Packet], T], takes_packets: bool) -> T:
        """Calls `start` with a first picture that the server can decode."""
        if not takes_packets and self.switch_to_frames(self.first.index):
            self._take_first()
        for _ in range(_MAX_FIRST_KEYFRAMES):
            try:
                return start(self.first)
            except UNDECODED as error:
                if self.switch_to_frames(self.first.index):
                    self._take_first()
                elif self.are_packets and self.video.live and type(error) is InvalidFrameError:
                    keyframes = (each for each in self.video.packets if each.keyframe)
                    self.first = next(keyframes, None) or self.first
                else:
                    raise
        return start(self.first)


class Screen:
    """Decodes here too the packets whose pictures are to be drawn on."""

    def __init__(self, video: Video, first: Packet) -> None:
        self._display, self._order, self._sent = video._display, Reorderer(2**30), Sent()
        self._pictures: dict[int, Picture] = {}
        self._frames: dict[int | None, av.VideoFrame] = {}
        self._keep([self._order.first(first)])

    def watch(self, packets: Iterator[Packet]) -> Iterator[Packet]:
        """The session's thread reads these, so each picture is known here before its result."""
        try:
            for packet in packets:
                self._keep(self._order.push(packet))
                yield packet
        finally:
            self._keep(self._order.flush())

    def pixels(self, index: int) -> Pixels | None:
        """In rising order. None for a picture that a live stream's damage has touched."""
        assert self._display
        picture = self._pictures.get(index)
        for earlier in [each for each in list(self._pictures) if each <= index]:
            del self._pictures[earlier]
        if picture is None:
            return None
        given = self._sent.units_for(picture)
        if given.format:
            self._codec = cast(
                av.VideoCodecContext, av.CodecContext.create(given.format.codec, "r")
            )
            self._codec.reorder_depth = given.format.reorder_depth
        for unit in given.units:
            packet = av.Packet(unit.data)
            packet.pts = unit.index
            self._decode(packet, index)
        if given.last:
            self._decode(None, index)
        frame = self._frames.pop(index, None)
        return self._display.pixels(frame) if frame else None

    def _decode(self, packet: "av.Packet[Any] | None", wanted: int) -> None:
        with suppress(av.FFmpegError):
            frames = self._frames | {frame.pts: frame for frame in self._codec.decode(packet)}
            self._frames = {n: frame for n, frame in frames.items() if (n or 0) >= wanted}

    def _keep(self, ordered: list[Ordered]) -> None:
        self._pictures.update({each.packet.index: each for each in cast(list[Picture], ordered)})
