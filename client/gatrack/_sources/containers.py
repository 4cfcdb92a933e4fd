"""Opening a file or an address with FFmpeg, so that it leads nowhere else."""

import errno
import io
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import av
import certifi
from av.container import InputContainer

from gatrack._sources.addresses import STANDARD_INPUT
from gatrack.errors import VideoError

_PLAYLISTS = {"hls", "dash"}
# These name other files or addresses, or draw text as pictures.
_NOT_VIDEOS = {"concat", "imf", "sdp", "vobsub", "tty", "bin", "xbin", "adf", "idf"}
_OPEN_TIMEOUT_S, _READ_TIMEOUT_S = 15, 5
# A short look at a stream leaves little backlog.
_SHORT_LOOK = {"analyzeduration": "500000"}


@contextmanager
def opened(source: Path | str, name: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """A string is standard input, or an address, of which errors show only `name`."""
    with ExitStack() as stack:
        problem = None
        try:
            if isinstance(source, Path):
                container = _open_file(stack.enter_context(source.open("rb", buffering=0)))
            else:
                container = _open_input() if source == STANDARD_INPUT else _connect(source)
        except (av.FFmpegError, OSError) as error:
            problem = _why_not(name, error)
        # Outside the handler, because PyAV's error holds the whole address.
        if problem:
            raise VideoError(problem)
        stack.enter_context(container)
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & cover), None)
        if stream is None:
            raise VideoError(f"{name} is not a video: it holds no video stream")
        if stream.codec_context is None:
            raise VideoError(f"{name} is not a video of a kind that FFmpeg decodes")
        yield container, stream


def reason(error: Exception) -> str:
    if isinstance(error, av.ExitError):
        return "no answer in time"
    return str(error.strerror if isinstance(error, av.FFmpegError | OSError) else error)


def _open_file(file: BinaryIO, options: dict[str, str] | None = None) -> InputContainer:
    """FFmpeg is handed the open file, and no protocol with which to open another."""
    limits = _limits("none", _NOT_VIDEOS | _PLAYLISTS) | {"pattern_type": "none"}
    return av.open(file, "r", None, options, limits, metadata_errors="replace")


def _open_input() -> InputContainer:
    file = io.FileIO(0, closefd=False)
    if file.isatty():
        raise VideoError("standard input is a terminal; pipe a video into it")
    if file.seekable():
        file.seek(0)
    return _open_file(file, None if file.seekable() else _SHORT_LOOK)


def _connect(address: str) -> InputContainer:
    # Unless told to, FFmpeg gives the password to whoever answers.
    options = {
        "tls_verify": "1",
        "ca_file": ssl.get_default_verify_paths().cafile or certifi.where(),
    }
    scheme, read_timeout_s = address.partition(":")[0], None
    limits = _limits("http,https,httpproxy,tcp,tls,crypto,data", _NOT_VIDEOS)
    # PyAV's own timeout takes Python's lock for each read, which a busy program seldom frees.
    silence = _SHORT_LOOK | {"timeout": f"{_READ_TIMEOUT_S}000000"}
    if scheme.startswith("http"):
        # A live playlist is joined at its newest segment, and the next may be long in coming.
        options |= {"live_start_index": "-1"}
        read_timeout_s = _READ_TIMEOUT_S * (4 if ".m3u8" in address else 1)
    elif scheme.startswith("rtsp"):
        options |= silence | {"rtsp_transport": "tcp"}  # TCP loses no packets.
    else:
        options |= silence | {"overrun_nonfatal": "1"}
        limits = _limits(scheme, _NOT_VIDEOS | _PLAYLISTS)
    timeouts = _OPEN_TIMEOUT_S, read_timeout_s
    return av.open(address, "r", None, options, limits, metadata_errors="replace", timeout=timeouts)


def _limits(protocols: str, refused: set[str]) -> dict[str, str]:
    formats = ",".join(av.formats_available - refused)
    return {"protocol_whitelist": protocols, "format_whitelist": formats}


def _why_not(name: str, error: av.FFmpegError | OSError) -> str:
    if isinstance(error, av.ProtocolNotFoundError) and name.startswith("srt:"):
        return (
            f"cannot open {name}: this build of PyAV has no SRT. Pipe it in, with "
            "ffmpeg -i ADDRESS -c copy -f mpegts - | gatrack track -"
        )
    if error.errno == errno.EINVAL or isinstance(error, av.InvalidDataError | EOFError):
        return (
            f"cannot open {name} as a video: it is not a video, or its header is damaged. "
            "A playlist, or any file that only names others, is not followed"
        )
    problem = f"cannot open {name} as a video: {reason(error)}"
    if name.startswith(("https:", "rtsps:")):
        problem += "; if its certificate is its own, name that file in SSL_CERT_FILE"
    return problem
