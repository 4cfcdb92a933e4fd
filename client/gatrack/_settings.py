"""The settings that tracking in process shares with a server, and their defaults."""

import os
from typing import Any, NamedTuple, get_args, get_type_hints

import click

from gatrack.errors import ConfigurationError

SERVER_ONLY = frozenset(
    """host port metrics_port workers store snapshot_interval_s tokens tokens_file tls_cert tls_key
    tls_client_ca allow_unauthenticated max_sessions_per_token max_load max_message_mb
    decoder_memory_mb
    frame_memory_mb idle_timeout_s stop_grace_s drain_delay_s log_format log_level""".split()  # noqa: SIM905
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TrackingSettings(NamedTuple):
    """docs/server.md explains each."""

    model: str = "fast"
    device: str = "auto"
    preset: str | None = None
    threads: int = 1
    max_batch: int | None = None
    half_precision: bool | None = None
    cuda_graphs: bool | None = None
    max_sessions: int = 1024
    max_targets: int = 1024
    max_targets_per_session: int = 256
    max_frame_pixels: int = 64_000_000
    session_memory_mb: int = 1024


def from_environment() -> dict[str, str]:
    values = {name: os.environ.get(f"GATRACK_{name.upper()}") for name in TrackingSettings._fields}
    return {name: value for name, value in values.items() if value}


def checked(given: dict[str, Any]) -> TrackingSettings:
    """A value may be text, as in a variable. None stands for the default."""
    types, values = get_type_hints(TrackingSettings), {"threads": usable_cores()}
    kinds: dict[type, click.ParamType[Any]] = {int: click.IntRange(min=1), bool: click.BOOL}
    for name, value in given.items():
        if name not in types:
            raise ConfigurationError(f"there is no setting {name!r}, only {', '.join(types)}")
        if value is not None:
            kind = kinds.get((get_args(types[name]) or [types[name]])[0], click.STRING)
            try:
                values[name] = kind(f"{value:.17g}" if isinstance(value, float) else str(value))
            except click.BadParameter as error:
                raise ConfigurationError(f"{name} cannot be {value!r}: {error}") from None
    return TrackingSettings(**values)  # type: ignore[arg-type]
