"""Counters, gauges and histograms, for us and for plugins."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import CollectorRegistry

MAX_SERIES = 1000
DEFAULT_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0)

# By family: its shape, then each series' label values and numbers.
Snapshot = dict[str, tuple[str, list[tuple[list[str], dict[str, float]]]]]


def bucket_of(value: float, buckets: Sequence[float]) -> str:
    return next((repr(float(bound)) for bound in buckets if value <= bound), "+Inf")


def cumulative(counts: Mapping[str, float], buckets: Sequence[float]) -> list[tuple[str, float]]:
    """Counts are kept by their upper bound, so they stay right when a release changes the buckets."""
    seen = [(float(bound), count) for bound, count in counts.items() if bound != "sum"]
    bounds = [*(repr(float(bound)) for bound in buckets), "+Inf"]
    return [(bound, sum(count for top, count in seen if top <= float(bound))) for bound in bounds]


class _Family:
    def __init__(self, name: str, help: str, labels: Sequence[str]) -> None:
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise ValueError(f"{name!r} is not a metric name")
        if isinstance(labels, str):
            raise ValueError(f"the labels of {name} are a list of names, such as [{labels!r}]")
        for label in labels:
            if label in ("job", "instance", "le") or not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", label):
                raise ValueError(f"metric {name} cannot have a label called {label!r}")
        self._name, self._help, self._labels = name, help, tuple(labels)
        self._series: dict[tuple[str, ...], dict[str, float]] = {} if labels else {(): {}}

    def _numbers(self, labels: tuple[str, ...], value: float) -> dict[str, float]:
        if not math.isfinite(value):
            raise ValueError(f"metric {self._name} takes finite numbers, not {value}")
        if (numbers := self._series.get(labels)) is None:
            if len(labels) != len(self._labels) or not all(isinstance(label, str) for label in labels):
                raise ValueError(f"metric {self._name} needs one string for each of {self._labels}")
            "".join(labels).encode()  # A lone surrogate would fail every later scrape.
            if len(self._series) >= MAX_SERIES:
                labels = ("other",) * len(labels)
            numbers = self._series.setdefault(labels, {})
        return numbers

    def _collect(self) -> Metric:
        kind = CounterMetricFamily if isinstance(self, Counter) else GaugeMetricFamily
        family = kind(self._name, self._help, labels=self._labels)
        for labels, numbers in self._series.items():
            family.add_metric(labels, numbers.get("", 0))
        return family


class Counter(_Family):
    """Continues across a handoff."""

    def inc(self, *labels: str, amount: float = 1) -> None:
        if amount < 0:
            raise ValueError(f"counter {self._name} cannot go down")
        numbers = self._numbers(labels, amount)
        numbers[""] = numbers.get("", 0) + float(amount)


class Gauge(_Family):
    """Starts afresh in each generation."""

    def set(self, value: float, *labels: str) -> None:
        self._numbers(labels, value)[""] = float(value)


class Histogram(_Family):
    """Continues across a handoff."""

    def __init__(self, name: str, help: str, labels: Sequence[str], buckets: Sequence[float]) -> None:
        super().__init__(name, help, labels)
        self._buckets = sorted({bound for bound in buckets if math.isfinite(bound)})

    def observe(self, value: float, *labels: str) -> None:
        numbers, bucket = self._numbers(labels, value), bucket_of(value, self._buckets)
        numbers[bucket] = numbers.get(bucket, 0) + 1
        numbers["sum"] = numbers.get("sum", 0) + float(value)

    def _collect(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._help, labels=self._labels)
        for labels, numbers in self._series.items():
            family.add_metric(labels, cumulative(numbers, self._buckets), numbers.get("sum", 0))
        return family


class Registry:
    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._collectors: list[Callable[[], Iterable[Metric]]] = []
        self._exposed = CollectorRegistry()
        self._exposed.register(self)

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter:
        self._add(counter := Counter(name, help, labels))
        return counter

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge:
        self._add(gauge := Gauge(name, help, labels))
        return gauge

    def histogram(
        self, name: str, help: str, labels: Sequence[str] = (), buckets: Sequence[float] = DEFAULT_BUCKETS
    ) -> Histogram:
        self._add(histogram := Histogram(name, help, labels, buckets))
        return histogram

    def _add(self, family: _Family) -> None:
        if self._families.setdefault(family._name.removesuffix("_total"), family) is not family:
            raise ValueError(f"there is already a metric called {family._name}")

    def add_collector(self, collector: Callable[[], Iterable[Metric]]) -> None:
        self._collectors.append(collector)

    def collect(self) -> Iterator[Metric]:
        for collector in self._collectors:
            yield from collector()
        for family in self._families.values():
            yield family._collect()

    def render(self) -> bytes:
        return generate_latest(self._exposed)

    def snapshot(self) -> Snapshot:
        return {
            name: (_shape(family), [(list(labels), numbers) for labels, numbers in family._series.items()])
            for name, family in self._families.items()
            if not isinstance(family, Gauge)
        }

    def restore(self, snapshot: Snapshot) -> None:
        for name, (shape, series) in snapshot.items():
            if (family := self._families.get(name)) and _shape(family) == shape:
                family._series = {tuple(labels): numbers for labels, numbers in series}


def _shape(family: _Family) -> str:
    return " ".join((type(family).__name__, *family._labels))
