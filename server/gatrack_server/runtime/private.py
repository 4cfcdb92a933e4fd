"""The child process of a private server, which takes its settings as JSON.

It prints its addresses or its error as a line of JSON, and serves until its input is closed.
"""

import asyncio
import json
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any

from gatrack._extras import require
from gatrack.errors import GatrackError


async def _serve(flags: dict[str, Any]) -> None:
    for module in "pydantic_settings", "prometheus_client":
        require(module, "a local server", "server")
    from gatrack_server.runtime.logs import configure_logging
    from gatrack_server.runtime.server import serve
    from gatrack_server.runtime.settings import private_settings

    closed: Future[Any] = Future()
    threading.Thread(target=lambda: closed.set_result(os.read(0, 1)), daemon=True).start()
    configure_logging(settings := private_settings(**{"log_level": "warning"} | flags))
    await serve(
        settings,
        asyncio.wrap_future(closed),
        lambda server: _report(address=server.address, metrics_url=server.metrics_url),
    )


def _report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    try:
        asyncio.run(_serve(json.loads(sys.argv[1])))
    except GatrackError as error:
        _report(error=str(error))
