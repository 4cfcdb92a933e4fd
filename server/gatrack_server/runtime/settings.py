"""Every server setting, once. Each is a flag of `gatrack serve` and a GATRACK_* variable."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gatrack._settings import TrackingSettings, usable_cores
from gatrack.errors import ConfigurationError
from gatrack_model.backends.backend import MEGABYTE
from gatrack_model.formats.designs import PRESETS
from gatrack_server.sessions.shares import most_for_one

# Valkey and Redis take values of up to 512 MiB.
_MAX_SNAPSHOT_BYTES = 400 * MEGABYTE
# Beside a stream for each session: calls that start, describe or end one, and health checks.
_OTHER_CALLS = 1024
_DRAIN_DELAY_WITH_STORE_S = 2
_USUAL = TrackingSettings()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="GATRACK_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    host: str = Field("127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(50051, ge=0, le=65535, description="gRPC port; 0 picks a free one.")
    metrics_port: int = Field(
        9464, ge=0, le=65535, description="HTTP port for metrics and /ready; 0 picks a free one."
    )
    model: str = Field(
        "fast",
        description="fast, accurate, a model file or checkpoint, or a SAM 2.1 folder or hub name.",
    )
    preset: str | None = Field(
        None, description=f"The benchmark whose settings SiamGAT runs with: {', '.join(PRESETS)}."
    )
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    workers: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Processes that take calls. By default, one per 4 threads; per 2 on CUDA.",
    )
    threads: int = Field(
        default_factory=usable_cores,
        ge=1,
        description="Threads for the network, and for decoding. By default, one per usable core.",
    )
    max_batch: int | None = Field(
        None, ge=1, description="Crops in a batch. By default, 4 a thread; on CUDA, 256 or 64."
    )
    half_precision: bool | None = Field(
        None,
        description="Compute in 16 bits. By default on CUDA, if a check at start-up passes.",
    )
    cuda_graphs: bool | None = Field(
        None,
        description="Replay captured graphs on CUDA. By default, if a check at start-up passes.",
    )
    store: SecretStr | None = Field(
        None, description="redis://[:PASSWORD@]HOST:PORT/DB, where replicas keep their sessions."
    )
    snapshot_interval_s: float = Field(
        0.5, ge=0.01, description="Time between a session's snapshots; more for a large one."
    )
    tokens: SecretStr | None = Field(None, description="Bearer tokens, separated by commas.")
    tokens_file: Path | None = Field(None, description="A file of bearer tokens, one a line.")
    tls_cert: Path | None = Field(None, description="The server's PEM certificate chain.")
    tls_key: Path | None = Field(None, description="Its private key.")
    tls_client_ca: Path | None = Field(
        None, description="Accept only clients with a certificate from this authority."
    )
    allow_unauthenticated: bool = Field(
        False, description="Listen beyond loopback with neither tokens nor client certificates."
    )
    max_sessions: int = Field(
        _USUAL.max_sessions,
        ge=1,
        description="Sessions in this server; those in a store do not count.",
    )
    max_sessions_per_token: int = Field(
        20_000, ge=1, description="Sessions of one token, or of all callers without tokens."
    )
    max_load: float = Field(
        2, gt=0, description="Above this gatrack_load, a server with live streams refuses starts."
    )
    max_targets: int = Field(
        _USUAL.max_targets,
        ge=1,
        description="Slots in the node cache: targets with a stream attached.",
    )
    max_targets_per_session: int = Field(
        _USUAL.max_targets_per_session, ge=1, description="Targets in one session."
    )
    max_frame_pixels: int = Field(
        _USUAL.max_frame_pixels, ge=1, description="Width times height of a frame."
    )
    max_message_mb: int = Field(128, ge=1, le=2000, description="Size of one request.")
    session_memory_mb: int = Field(
        _USUAL.session_memory_mb,
        ge=1,
        description="Memory for the targets of all sessions, with or without a stream.",
    )
    frame_memory_mb: int | None = Field(
        None, ge=1, description="Memory for frames. By default 1024, or 256 a worker if more."
    )
    decoder_memory_mb: int | None = Field(
        None, ge=1, description="Memory for decoders of video. By default 4096, or 1024 a worker."
    )
    idle_timeout_s: float = Field(
        900, gt=0, description="A session that gets no frame for this long expires."
    )
    stop_grace_s: float = Field(
        5, ge=0, description="Time that frames in progress get to finish when the server stops."
    )
    drain_delay_s: float | None = Field(
        None, ge=0, description="Time to serve on, unready, at a stop. By default 2 with a store."
    )
    log_format: Literal["text", "json"] = Field("text", description="text, or json for collectors.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, which has each session's events, info, warning or error."
    )

    @field_validator("store")
    @classmethod
    def _is_store_url(cls, url: SecretStr | None) -> SecretStr | None:
        # A password with a stray sign would be read as the host, and be shown in errors.
        form = r"rediss?://([^/?#@\s]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(/\d*)?(\?[^@]*)?"
        if url is not None and not re.fullmatch(form, url.get_secret_value()):
            raise ValueError(
                "use redis://[:PASSWORD@]HOST:PORT/DB, and percent-encode the password"
            )
        return url

    @property
    def tracking(self) -> TrackingSettings:
        return TrackingSettings(**self.model_dump(include=set(TrackingSettings._fields)))

    @property
    def frame_bytes(self) -> int:
        return (self.frame_memory_mb or max(1024, 256 * (self.workers or 1))) * MEGABYTE

    @property
    def decoder_bytes(self) -> int:
        return (self.decoder_memory_mb or max(4096, 1024 * (self.workers or 1))) * MEGABYTE

    @property
    def frame_bytes_each(self) -> int:
        """A worker's part."""
        return self.frame_bytes // (self.workers or 1)

    @property
    def drain_s(self) -> float:
        if self.drain_delay_s is None:
            return _DRAIN_DELAY_WITH_STORE_S if self.store else 0
        return self.drain_delay_s

    @property
    def max_calls(self) -> int:
        return 2 * self.max_sessions + _OTHER_CALLS

    def fitted(self, slots: int, slot_bytes: int, owners: int) -> "Settings":
        """With limits that the cache can meet, so that no hopeless request is called retryable."""
        storable = max(_MAX_SNAPSHOT_BYTES // slot_bytes, 1) if self.store else slots
        limits = {
            "max_targets": slots,
            "max_targets_per_session": min(
                self.max_targets_per_session, most_for_one(slots, owners), storable
            ),
        }
        return self.model_copy(update=limits)


def load_settings(**flags: Any) -> Settings:
    """Flags that are not None override the environment."""
    if unknown := flags.keys() - Settings.model_fields.keys():
        raise ConfigurationError(f"a server has no setting {min(unknown)!r}")
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        shown = "used" if name in ("store", "tokens") else repr(fault["input"])
        raise ConfigurationError(
            f"--{name.replace('_', '-')} (GATRACK_{name.upper()}) cannot be {shown}: "
            f"{fault['msg'].removeprefix('Value error, ')}"
        ) from None


def private_settings(**flags: Any) -> Settings:
    """For a server that only this command uses, whatever the environment says of a shared one."""
    shared = ("store", "tokens", "tokens_file", "tls_cert", "tls_key", "tls_client_ca")
    own = {"host": "127.0.0.1", "port": 0, "metrics_port": 0, "drain_delay_s": 0}
    return load_settings(**flags).model_copy(update=dict.fromkeys(shared) | own)
