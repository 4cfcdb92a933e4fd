"""One page of metrics from those of several processes."""

from collections.abc import Callable, Iterable
from operator import add

from prometheus_client import Metric

# All other samples are added up.
_RULES: dict[str, Callable[[float, float], float]] = {
    "gatrack_load": max,
    "gatrack_free_slots": max,
    "gatrack_unsaved_seconds": max,
    "gatrack_store_up": min,
    "process_start_time_seconds": min,
    "process_max_fds": min,
}


def merged(families: Iterable[Metric]) -> list[Metric]:
    firsts: dict[str, Metric] = {}
    values: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
    for family in families:
        firsts.setdefault(family.name, family)
        known = values.setdefault(family.name, {})
        for sample in family.samples:
            key = sample.name, tuple(sample.labels.items())
            rule = min if sample.name.endswith("_created") else _RULES.get(sample.name, add)
            known[key] = rule(known[key], sample.value) if key in known else sample.value
    totals = [Metric(each.name, each.documentation, each.type) for each in firsts.values()]
    for total in totals:
        for (name, labels), value in values[total.name].items():
            total.add_sample(name, dict(labels), value)
    return totals


def lasting(families: Iterable[Metric]) -> list[Metric]:
    """Those that outlive their process, since a counter must never fall."""
    return [family for family in families if family.type != "gauge"]
