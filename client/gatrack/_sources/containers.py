"""Opening a file or an address with FFmpeg, so that it leads nowhere else."""

import errno
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import av
import certifi
from av.container import InputContainer

from gatrack.errors import VideoError

_PLAYLISTS = {"hls", "dash"}
# These name other files or addresses, or draw text as pictures.
_NOT_VIDEOS = {"concat", "imf", "sdp", "vobsub", "tty", "bin", "xbin", "adf", "idf"}
# For opening, and for each read.
_NETWORK_TIMEOUTS_S = 15, 5
# TCP loses no packets, and a short look at the stream leaves no backlog.
_RTSP_OPTIONS = {"rtsp_transport": "tcp", "analyzeduration": "500000"}


@contextmanager
def opened(source: Path | str, name: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """A string is an address, of which errors show only `name`."""
    with ExitStack() as stack:
        problem = None
        try:
            container = _connect(source) if isinstance(source, str) else _open_file(source, stack)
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


def _open_file(path: Path, stack: ExitStack) -> InputContainer:
    """FFmpeg is handed the open file, and no protocol with which to open another."""
    limits = _limits("none", _NOT_VIDEOS | _PLAYLISTS) | {"pattern_type": "none"}
    file = stack.enter_context(path.open("rb", buffering=0))
    return av.open(file, "r", container_options=limits, metadata_errors="replace")


def _connect(address: str) -> InputContainer:
    # Unless told to, FFmpeg gives the password to whoever answers.
    options = {
        "tls_verify": "1",
        "ca_file": ssl.get_default_verify_paths().cafile or certifi.where(),
    }
    options |= _RTSP_OPTIONS if address.startswith("rtsp") else {}
    limits = _limits("http,https,httpproxy,tcp,tls,crypto,data", _NOT_VIDEOS)
    return av.open(
        address, "r", None, options, limits, metadata_errors="replace", timeout=_NETWORK_TIMEOUTS_S
    )


def _limits(protocols: str, refused: set[str]) -> dict[str, str]:
    formats = ",".join(av.formats_available - refused)
    return {"protocol_whitelist": protocols, "format_whitelist": formats}


def _why_not(name: str, error: av.FFmpegError | OSError) -> str:
    if error.errno == errno.EINVAL or isinstance(error, av.InvalidDataError | EOFError):
        return (
            f"cannot open {name} as a video: it is not a video, or its header is damaged. "
            "A playlist, or any file that only names others, is not followed"
        )
    problem = f"cannot open {name} as a video: {reason(error)}"
    if name.startswith(("https:", "rtsps:")):
        problem += "; if its certificate is its own, name that file in SSL_CERT_FILE"
    return problem
