"""Valkey or Redis. `store.lua` holds the rules; this sends it requests and names its failures."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError

from gatrack.errors import ConfigurationError, ServerFullError, ServerUnavailableError
from gatrack_model.backends.backend import MEGABYTE
from gatrack_server.runtime.settings import Settings

logger = logging.getLogger(__name__)

_SCRIPT = Path(__file__).with_suffix(".lua").read_text()
_TIMEOUT_S = 2
_SLOWEST_BYTES_PER_S = 10 * MEGABYTE
_PING_INTERVAL_S = 0.25
_SETTLING_S = 2


class Reply(NamedTuple):
    outcome: str
    """ok, missing, ended, superseded, too many or over its share."""
    values: list[Any]


class Store:
    def __init__(self, redis: Redis, settings: Settings, owners: int) -> None:
        self.up = True
        self._settled_at = 0.0
        self._redis = redis
        self._script = redis.register_script(_SCRIPT)
        self._constants = {
            "longest_ms": round(1000 * settings.idle_timeout_s) + 1,
            "most_sessions": settings.max_sessions_per_token,
            "owners": owners,
        }

    def check(self) -> None:
        if not self.up:
            raise ServerUnavailableError("the session store is down; try again shortly")

    async def settle(self) -> None:
        """After an outage, wait for the replicas to save what the store has missed or lost."""
        self.check()
        if (left_s := self._settled_at - time.monotonic()) > 0:
            await asyncio.sleep(left_s)

    async def ask(
        self,
        action: str,
        session_id: str,
        owner: str,
        info: bytes = b"",
        snapshot: bytes = b"",
        reply_bytes: int = 0,
        **fields: object,
    ) -> Reply:
        self.check()
        request = json.dumps({"action": action, "owner": owner} | self._constants | fields)
        keys = f"gatrack:session:{session_id}", f"gatrack:owner:{owner}", f"gatrack:bytes:{owner}"
        arguments = request, info, snapshot
        try:
            async with asyncio.timeout(
                _TIMEOUT_S + (len(snapshot) + reply_bytes) / _SLOWEST_BYTES_PER_S
            ):
                outcome, *values = await self._script(keys, arguments)
        except OutOfMemoryError:
            raise ServerFullError("the session store is out of memory") from None
        except (RedisError, OSError) as error:
            self._set_up(False, error)
            raise ServerUnavailableError("the session store is down; try again shortly") from None
        return Reply(outcome.decode(), values)

    async def probe(self) -> None:
        """A write, since a store may answer and yet take none, as a read-only replica does."""
        async with asyncio.timeout(_TIMEOUT_S):
            await self._redis.eval("return redis.call('DEL', KEYS[1])", 1, "gatrack:probe")

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_PING_INTERVAL_S)
            try:
                await self.probe()
                self._set_up(True)
            except (RedisError, OSError) as error:
                self._set_up(False, error)

    def _set_up(self, up: bool, error: Exception | None = None) -> None:
        if up and not self.up:
            self._settled_at = time.monotonic() + _SETTLING_S
            logger.warning("the session store is back", extra={"event": "store_up"})
        elif self.up and error:
            logger.error(
                "the session store is down: %s", _cause(error), extra={"event": "store_down"}
            )
        self.up = up


@asynccontextmanager
async def open_store(settings: Settings, url: str, owners: int) -> AsyncIterator[Store]:
    try:
        # One retry replaces a connection that a restart of the store has broken.
        pool = BlockingConnectionPool.from_url(
            url, max_connections=32, timeout=None, socket_timeout=None, retry=Retry(NoBackoff(), 1)
        )
        pool.make_connection()  # type: ignore[no-untyped-call]
    except (RedisError, TypeError, ValueError):
        # Its own message may quote the password.
        raise ConfigurationError("--store has an option or a number that is not valid") from None
    async with Redis.from_pool(pool) as redis:
        store = Store(redis, settings, owners)
        try:
            await store.probe()
        except (RedisError, OSError) as error:
            raise ConfigurationError(f"cannot use the --store: {_cause(error)}") from None
        watcher = asyncio.create_task(store.watch())
        try:
            yield store
        finally:
            watcher.cancel()
            with suppress(asyncio.CancelledError):
                await watcher


def _cause(error: Exception) -> str:
    """Without what an error quotes of a command, which may be the one with the password."""
    return str(error).partition("with args")[0] or f"no answer within {_TIMEOUT_S} s"
