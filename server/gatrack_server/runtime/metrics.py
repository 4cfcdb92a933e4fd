"""All Prometheus metrics. Labels come from fixed lists, never from callers."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from gatrack.v1.status import ERROR_NAMES
from gatrack_model.tracking.values import Start, Step

_STAGES = "admit", "decode", "crop", "queue", "device_queue", "network", "total", "snapshot"
_BATCH_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_SECONDS_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


class Metrics:
    def __init__(self, registry: CollectorRegistry, with_store: bool = False) -> None:
        self.registry = registry

        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"gatrack_{name}", description, registry=registry)

        def counter(name: str, description: str, label: str, *values: str) -> dict[str, Counter]:
            family = Counter(f"gatrack_{name}", description, [label], registry=registry)
            return {value: family.labels(value) for value in values}

        def batch_size(name: str, description: str) -> Histogram:
            return Histogram(
                f"gatrack_{name}", description, buckets=_BATCH_BUCKETS, registry=registry
            )

        self.sessions = gauge("sessions", "Sessions in this server.")
        self.streams = gauge("streams", "Sessions with a stream attached.")
        self.targets = gauge("targets", "Targets in all sessions.")
        self.free_slots = gauge("free_slots", "Unused slots in the node cache.")
        self.queue_depth = gauge("queue_depth", "Crops waiting for the device.")
        self.frame_memory = gauge("frame_memory_bytes", "Memory reserved by frames in progress.")
        self.decoder_memory = gauge("decoder_memory_bytes", "Memory reserved by video decoders.")
        self.frames = counter(
            "frames_total", "Frames, by outcome.", "outcome", "tracked", "dropped", "refused"
        )
        self.sessions_ended = counter(
            "sessions_ended_total", "Sessions ended, by cause.", "cause", "closed", "expired"
        )
        self.load = gauge("load", "Work in progress at the busiest stage; 1 is all that it holds.")
        self.workers = gauge("workers", "Processes that take calls.")
        self.worker_restarts = Counter(
            "gatrack_worker_restarts_total", "Workers that were replaced.", registry=registry
        )
        self.streams_opened = counter(
            "streams_opened_total", "Streams opened, by kind.", "kind", "new", "resumed"
        )
        self.calls_failed = counter(
            "calls_failed_total", "Failed calls, by code.", "code", *ERROR_NAMES.values()
        )
        self.store_up = Gauge(
            "gatrack_store_up",
            "Whether the session store takes writes.",
            registry=registry if with_store else None,
        )
        self.unsaved_seconds = gauge("unsaved_seconds", "Age of the oldest change not yet stored.")
        self.snapshots = counter(
            "snapshots_total", "Snapshots, by outcome.", "outcome", "saved", "failed", "stale"
        )
        self.snapshot_bytes = Counter(
            "gatrack_snapshot_bytes_total", "Bytes of the snapshots saved.", registry=registry
        )
        self.batch_size = batch_size("batch_size", "Search crops in a batch.")
        self.start_batch_size = batch_size("start_batch_size", "Template crops in a batch.")
        stages = Histogram(
            "gatrack_stage_seconds",
            "Latency by stage: network per batch, queue per batch's oldest crop, others per frame.",
            ["stage"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.stage_seconds = {stage: stages.labels(stage) for stage in _STAGES}

    def count_frame(self, is_tracked: bool, began: float) -> None:
        """`began` is from `time.perf_counter`."""
        self.frames["tracked" if is_tracked else "refused"].inc()
        if is_tracked:
            self.stage_seconds["total"].observe(time.perf_counter() - began)

    def count_batch(
        self, batch: Start | Step, waited_s: float, ran_s: float, queue: str = "queue"
    ) -> None:
        sizes = self.batch_size if isinstance(batch, Step) else self.start_batch_size
        sizes.observe(len(batch.crops))
        self.stage_seconds[queue].observe(waited_s)
        self.stage_seconds["network"].observe(ran_s)
