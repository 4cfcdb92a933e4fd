"""Telling a damaged JPEG from an untidy one. Decoders patch up both without a word."""

import re
from contextlib import suppress

import simplejpeg

END = b"\xff\xd9"
# libjpeg's warnings about the picture itself.
_DAMAGE = re.compile(r"premature end|bad \w+ code|instead of RST|inconsistent progression", re.I)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
# Many webcams leave a few bytes after each run of blocks.
_MAX_STRAY_BYTES = 8
_MAX_READ_AHEAD = 16


def is_damaged(data: bytes) -> bool:
    """Whether part of the picture is missing or garbled, as far as a decoder can see."""
    try:
        # The smallest picture is the quickest, and still takes reading every byte.
        simplejpeg.decode_jpeg(data + END, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        if left := _LEFT_OVER.search(str(error)):
            count, marker = int(left[1]), bytes.fromhex(f"ff{left[2]}")
            if count > _MAX_STRAY_BYTES and not _is_padding(data + END, count, marker):
                return True
        # libjpeg stops at its first complaint, so a harmless one may hide damage.
        return bool(_DAMAGE.search(str(error))) or _ffmpeg_sees_damage(data)
    return False


def _is_padding(data: bytes, count: int, marker: bytes) -> bool:
    """Whether the bytes left over are zeros. More zeros before them were decoded as the picture."""
    at = data.find(bytes(count) + marker)
    return at >= 0 and any(data[max(0, at - _MAX_READ_AHEAD) : at])


def _ffmpeg_sees_damage(data: bytes) -> bool:
    import av  # It is slow to load, and most files are tidy.

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    with suppress(av.FFmpegError):  # A kind of JPEG that it does not know.
        try:
            decoder.decode(av.Packet(data))
        except av.InvalidDataError:
            return True
    return False
