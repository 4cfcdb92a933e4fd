"""Addresses of streams, which often hold passwords."""

import os
import re

from gatrack.errors import VideoError

STANDARD_INPUT = "-"
_SCHEMES = ("rtsp", "rtsps", "http", "https", "udp", "tcp", "srt")
# Mistyped ones count too, or they would be shown as the names of missing files.
_ADDRESS = "|".join(
    [
        r"[a-z][a-z0-9+]+:/(?:.*@)?\S*",
        r"[^\s(]*:\S*@\S*",
        # Without a scheme: a query, a password in the path, or a host by its number or port.
        r"[^\s(]*(?:\?\S*|[/&;]\S*(?:pass|pw|token|secret|auth|key)[a-z]*)=.*",
        r"(?<![\w./-])(?://)?(?:\d+(?:\.\d+){3}|(?:[\w.-]+|\[[\w:]+\]):\d{1,5})[/?]\S*",
    ]
)
# An address to listen at may leave out the host.
_HOST = r"(?:[\w.-]+|\[[\w:.%]+\])(?::\d{1,5})?|:\d{1,5}"
_PARTS = re.compile(rf"(\w+)://(?:[^/?#]*@)?({_HOST})([/?#].*)?")


def is_address(text: str) -> bool:
    return bool(re.search(_ADDRESS, text, re.IGNORECASE)) and not os.path.lexists(text)


def check_address(text: str) -> str:
    """The address as FFmpeg takes it."""
    parts = _PARTS.fullmatch(text := text.strip())
    if not parts:
        raise VideoError(
            "there is no such file, and an address must look like "
            "rtsp://USER:PASSWORD@HOST:PORT/PATH, "
            "with any / ? or # in the password written as %2F, %3F or %23"
        )
    if (scheme := parts[1].lower()) not in _SCHEMES:
        raise VideoError(f"cannot open {scheme}:// addresses, only {', '.join(_SCHEMES)}")
    return scheme + text[len(scheme) :]


def without_secrets(text: str) -> str:
    """Addresses keep only their host, since some cameras take the password in the path."""
    return re.sub(_ADDRESS, lambda found: host_of(found[0]), text, flags=re.IGNORECASE)


def host_of(address: str) -> str:
    parts = _PARTS.fullmatch(address)
    # Before a later @, what seems to be the host may be part of a password.
    return f"{parts[1]}://{parts[2]}" if parts and "@" not in (parts[3] or "") else "the address"
