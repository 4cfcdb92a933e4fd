"""The log, on standard error: lines for people, or a JSON object a line."""

import logging

from pythonjsonlogger.json import JsonFormatter

from gatrack_server.runtime.settings import Settings


def configure_logging(settings: Settings, worker: int | None = None) -> None:
    """`worker` tells apart the processes that share one log."""
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        formatter: logging.Formatter = JsonFormatter(
            "%(levelname)s %(name)s %(message)s",
            rename_fields={"levelname": "level", "name": "logger"},
            static_fields={"worker": worker} if worker else {},
            timestamp="time",
        )
    else:
        place = f"worker {worker}: " if worker else ""
        formatter = logging.Formatter(f"%(asctime)s %(levelname)s {place}%(message)s")
    handler.setFormatter(formatter)
    # Libraries stay at warnings: at their debug level some would log what they send.
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in "gatrack", "gatrack_server", "gatrack_model":
        logging.getLogger(name).setLevel(settings.log_level.upper())
