"""What `get_metrics` returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import prometheus_client


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Vector(Metric):
    values: list[int]  # a counter for each position in a draft


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # by upper bound, each including those below it


def snapshot(families: Iterable["prometheus_client.Metric"]) -> list[Metric]:
    """Of one engine, so that each histogram has one series."""
    metrics: list[Metric] = []
    for family in families:
        name, samples = family.name, family.samples
        if family.type == "gauge":
            metrics += [Gauge(name, one.labels, one.value) for one in samples]
        elif family.type == "histogram":
            buckets = {one.labels["le"]: int(one.value) for one in samples if "le" in one.labels}
            [total] = (one for one in samples if one.name == f"{name}_sum")
            metrics.append(Histogram(name, total.labels, buckets["+Inf"], total.value, buckets))
        elif totals := [one for one in samples if one.name == f"{name}_total"]:
            if "position" in totals[0].labels:
                labels = {key: text for key, text in totals[0].labels.items() if key != "position"}
                metrics.append(Vector(name, labels, [int(one.value) for one in totals]))
            else:
                metrics += [Counter(name, one.labels, int(one.value)) for one in totals]
    return metrics
