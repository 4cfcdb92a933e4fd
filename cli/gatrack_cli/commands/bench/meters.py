"""What a server's metrics say about a stretch of time."""

import urllib.request
from collections import Counter
from http.client import HTTPException

from prometheus_client.parser import text_string_to_metric_families

from gatrack.errors import ServerUnavailableError

STAGES = ("admit", "decode", "crop", "queue", "network")
MEMORY = "process_resident_memory_bytes"
_TIMEOUT_S = 10

Reading = Counter[str]
"""Samples by name, with a label's value after a space."""


def read_metrics(url: str) -> Reading:
    # gRPC goes straight to the server, so its metrics must too.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=_TIMEOUT_S) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    except (OSError, ValueError, HTTPException) as error:
        raise ServerUnavailableError(f"cannot read metrics from {url}: {error}") from error
    samples = {" ".join([s.name, *s.labels.values()]): s.value for f in families for s in f.samples}
    if "gatrack_batch_size_count" not in samples:
        raise ServerUnavailableError(f"{url} has no metrics of a gatrack server")
    return Counter(samples)


def mean(change: Reading, histogram: str, label: str = "") -> float | None:
    total, count = (change[f"{histogram}_{part} {label}".strip()] for part in ("sum", "count"))
    return total / count if count else None
