"""One stream's decoder of H.264 or H.265. It gives no picture that damage may have touched."""

from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, cast

from gatrack._packets import MAX_PACKETS, MAX_REORDER_DEPTH, START_CODES, Unit, Units, VideoFormat
from gatrack.errors import InvalidFrameError, InvalidInputError, LimitExceededError
from gatrack.geometry import FrameSize
from gatrack_model.decoding.headers import Declared, FrameCounter, declared, has_idr_slice
from gatrack_model.decoding.planes import Planes

if TYPE_CHECKING:
    import av

# Pictures that may be decoded before their turn, beyond those that reordering takes.
_HELD_AHEAD = 2
# Damage that went unnoticed can make this many packets fail, from the next keyframe on.
_RETRIED = 4


class VideoDecoder:
    """For each frame, `check` comes first, and then either `picture` or `skip`."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._start_afresh(None)

    def _start_afresh(self, format: VideoFormat | None) -> None:
        self._format = format
        self._codec: av.VideoCodecContext | None = None  # None until a keyframe comes.
        self._counter, self._counter_bits = FrameCounter(), 0
        self._cause = "no keyframe has come yet"
        self._skipped: str | None = None
        self._since_key: list[Unit] = []  # For a second try, with a new decoder.
        # Each picture has its index in display order, and a serial number in decoding order.
        self._serials = count()
        self._fed: dict[int, int] = {}
        self._held: dict[int, tuple[int, av.VideoFrame]] = {}
        self._bytes = self._wanted = self._first_index = self._key_index = self._key_serial = 0

    def check(self, given: Units) -> int:
        """Reads only headers. Gives the bytes that the decoder may hold once it has these too."""
        if given.format:
            self._start_afresh(given.format)
        if (format := self._format) is None:
            raise InvalidInputError("a stream's first packets must come with their format")
        try:
            if len(given.units) > MAX_PACKETS:
                raise LimitExceededError(f"the frame has over {MAX_PACKETS:,} packets, the limit")
            first = [format.parameter_sets] * any(unit.keyframe for unit in given.units)
            found = [
                each
                for data in (*first, *(unit.data for unit in given.units))
                for each in declared(format.codec, data)
            ]
            for each in found:
                each.size.check(self._max_pixels)
        except InvalidInputError as error:
            self.skip(str(error))
            raise
        self._counter_bits = found[-1].counter_bits if found else self._counter_bits
        return max([self._bytes, *(self._bytes_for(each, format) for each in found)])

    def skip(self, cause: str) -> None:
        """The packets that were checked will not be decoded."""
        self._skipped = cause

    def picture(self, given: Units, size: FrameSize | None, room: int) -> Planes:
        """`room` is what `check` gave. The picture is scaled to any `size`."""
        assert self._format
        self._bytes, self._wanted = room, given.index
        self._held = {index: each for index, each in self._held.items() if index >= given.index}
        if self._skipped:
            self._break(self._skipped)
            self._cause, self._skipped = self._skipped, None
        for unit in given.units:
            self._feed(self._format, unit)
        if given.last:
            self._break("the packets were said to have ended")
        if held := self._held.pop(given.index, None):
            planes = Planes(held[1], self._format, size)
            planes.size.check(self._max_pixels)
            return planes
        if self._codec and given.index in self._fed:
            holds, told = self._codec.reorder_depth, self._format.reorder_depth
            cause = (
                f"the decoder has not given this picture yet: it may hold back {holds}, "
                f"and the format's reorder_depth is {told}"
            )
            if holds > told:  # FFmpeg's own guess never falls again, so it would always be late.
                self._break(cause)
            raise InvalidFrameError(cause)
        raise InvalidFrameError(f"there is no picture until the next keyframe: {self._cause}")

    def _feed(self, format: VideoFormat, unit: Unit) -> None:
        import av  # It is slow to load, and many servers get no packets.

        if self._counter.has_jumped(unit.data, unit.keyframe, self._counter_bits) or unit.after_gap:
            self._break("packets are missing")
        if not unit.data.startswith(START_CODES):
            self._break(cause := "a packet does not begin with a start code, as Annex B has it")
            self._cause = cause
            return
        if self._codec is None and not unit.keyframe:
            return
        self._note(unit)
        packet = av.Packet(unit.data if self._codec else format.parameter_sets + unit.data)
        if self._codec is None:
            self._codec, self._first_index = self._opened(format, unit), unit.index
        packet.pts, serial = unit.index, next(self._serials)
        if unit.keyframe:
            self._key_index, self._key_serial = unit.index, serial
        # What is shown before the first keyframe needs pictures that this decoder never had.
        if is_decodable := unit.index >= self._first_index:
            self._fed[unit.index] = serial
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            if is_decodable:
                del self._fed[unit.index]
                retried = self._since_key
                self._break("a packet is damaged")
                for each in retried:
                    self._feed(format, each)
        else:
            self._keep(frames)

    def _note(self, unit: Unit) -> None:
        units = [unit] if unit.keyframe else self._since_key and [*self._since_key, unit]
        is_small = len(units) <= _RETRIED and sum(len(u.data) for u in units) < self._bytes / 8
        self._since_key = units if self._codec and is_small else []

    def _opened(self, format: VideoFormat, keyframe: Unit) -> "av.VideoCodecContext":
        import av

        codec = cast(av.VideoCodecContext, av.CodecContext.create(format.codec, "r"))
        codec.thread_count, codec.reorder_depth = 1, format.reorder_depth
        codec.options = {"max_pixels": str(2 * self._max_pixels)}  # Rows are padded.
        # A strict decoder objects at the damaged packet itself, before any B-frame builds on it.
        # But it would also object to the references that an open group makes to earlier ones.
        if format.codec != "h264" or has_idr_slice(keyframe.data):
            codec.options |= {"err_detect": "explode"}
        return codec

    def _keep(self, frames: "list[av.VideoFrame]") -> None:
        assert self._format
        for frame in frames:
            if frame.pts is None or (serial := self._fed.pop(frame.pts, None)) is None:
                continue
            # Pictures come out in order, so an earlier one that is still due will never come.
            self._fed = {index: each for index, each in self._fed.items() if index > frame.pts}
            if frame.is_corrupt:
                self._discard_from(serial)
            elif frame.pts >= self._wanted:
                if len(self._held) <= self._format.reorder_depth + _HELD_AHEAD:
                    self._held[frame.pts] = serial, frame
                else:
                    self._cause = "its packet came too many frames before its own"
        if len(self._fed) > 2 * MAX_REORDER_DEPTH:
            del self._fed[next(iter(self._fed))]

    def _discard_from(self, serial: int) -> None:
        """The decoder has patched that picture up, and those after it may build on it."""
        is_mended, self._cause = serial < self._key_serial, "part of a picture is missing"
        self._fed = {
            index: each
            for index, each in self._fed.items()
            if each < serial or (is_mended and index >= self._key_index)
        }
        self._held = {index: each for index, each in self._held.items() if each[0] < serial}
        if is_mended:
            self._first_index = self._key_index
        else:
            self._break(self._cause)

    def _break(self, cause: str) -> None:
        """Takes the good pictures that the decoder still holds, and waits for a keyframe."""
        import av

        codec, self._codec, self._since_key = self._codec, None, []
        if codec:
            self._cause = cause
            with suppress(av.FFmpegError):
                self._keep(codec.decode(None))
            self._fed.clear()

    @staticmethod
    def _bytes_for(found: Declared, format: VideoFormat) -> int:
        pictures = found.references + 2 * format.reorder_depth + _HELD_AHEAD + 1
        return pictures * found.picture_bytes
