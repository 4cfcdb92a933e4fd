"""Who may call: TLS, client certificates and bearer tokens."""

import hashlib
import ipaddress
import logging
import re
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grpc
from charset_normalizer import from_bytes

from gatrack.errors import AuthenticationError, ConfigurationError
from gatrack_server.runtime.settings import Settings

logger = logging.getLogger(__name__)

_TOKEN = re.compile(r"[\w.~+/=-]{16,512}", re.ASCII)


class Access:
    def __init__(self, settings: Settings) -> None:
        """Refuses settings that would leave the server open by mistake."""
        self._owners = {_owner(token) for token in _tokens(settings)}
        self._tls = _tls_files(settings)
        if _is_loopback(settings.host):
            return
        if not (self._owners or settings.tls_client_ca or settings.allow_unauthenticated):
            raise ConfigurationError(
                f"--host {settings.host} lets other machines call, and nothing checks who they "
                "are; give --tokens-file or --tls-client-ca, or say --allow-unauthenticated"
            )
        if self._owners and not self._tls:
            logger.warning("tokens travel in the clear, unless a proxy in front has TLS")

    @property
    def owners(self) -> list[str]:
        return sorted(self._owners) or [""]

    @property
    def credentials(self) -> grpc.ServerCredentials | None:
        if self._tls is None:
            return None
        pair, trusted = self._tls
        return grpc.ssl_server_credentials([pair], trusted, require_client_auth=bool(trusted))

    def owner(self, metadata: Iterable[Any] | None) -> str:
        """Stands for the caller's token, without giving it away. Empty if none is needed."""
        if not self._owners:
            return ""
        header = next((value for key, value in metadata or () if key == "authorization"), "")
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError(
                "this server needs a token: give a command GATRACK_TOKEN, the SDK `token=`, "
                "or plain gRPC the metadata `authorization: Bearer TOKEN`"
            )
        if (owner := _owner(token.strip())) not in self._owners:
            raise AuthenticationError("this server does not know that token")
        return owner


def _owner(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _tokens(settings: Settings) -> list[str]:
    sources = (
        {"--tokens": settings.tokens.get_secret_value()} if settings.tokens is not None else {}
    )
    if path := settings.tokens_file:
        sources[f"--tokens-file {path}"] = str(
            from_bytes(_read(path, "--tokens-file")).best() or ""
        )
    tokens = []
    for source, text in sources.items():
        if not (found := re.findall(r"[^\s,]+", re.sub(r"(?m)(^|\s)#.*", "", text))):
            raise ConfigurationError(f"{source} holds no token")
        for number, token in enumerate(found, 1):
            if not _TOKEN.fullmatch(token):
                raise ConfigurationError(
                    f"token {number} of {source} needs 16 to 512 letters, digits or -._~+/=; "
                    "`openssl rand -hex 24` makes one"
                )
        tokens += found
    return tokens


def _tls_files(settings: Settings) -> tuple[tuple[bytes, bytes], bytes | None] | None:
    """The key with its certificate, and the authority of clients."""
    certificate, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (certificate or key or authority):
        return None
    if not (certificate and key):
        raise ConfigurationError("TLS needs both --tls-cert and --tls-key")
    pair = _read(key, "--tls-key"), _read(certificate, "--tls-cert")
    trusted = _read(authority, "--tls-client-ca") if authority else None
    # gRPC would only say that it cannot bind the port.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        fault = "--tls-cert and --tls-key are not a PEM certificate and its unencrypted key"
        context.load_cert_chain(certificate, key, password="")
        if authority:
            fault = "--tls-client-ca holds no PEM certificate"
            context.load_verify_locations(authority)
    except ssl.SSLError as error:
        raise ConfigurationError(fault) from error
    return pair, trusted


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"cannot read the file of {flag}: {error.strerror}") from None


def _is_loopback(host: str) -> bool:
    try:
        places = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"cannot find --host {host}: {error}") from error
    return all(ipaddress.ip_address(place[4][0]).is_loopback for place in places)
