"""Prometheus metrics. A label is a route, a status or a served model: never a client's words."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from onnxruntime_ep_amx.running.kv_cache import KvCache

_SECONDS = [scale * 10.0**power for power in range(-3, 2) for scale in (1, 2.5, 5)]
_SIZES = [2.0**power for power in range(10)]


class ModelMetrics(NamedTuple):
    """One model's series, which so exist from the start and cost no look-up."""

    queue_seconds: Histogram
    first_token_seconds: Histogram
    batch_seconds: Histogram
    batch_size: Histogram
    input_tokens: Counter
    generated_tokens: Counter
    truncated_texts: Counter


class Metrics:
    def __init__(self, caches: Mapping[str, KvCache]) -> None:
        """`caches` has every model's, by its name."""
        # Not the global registry, so that a process may hold several applications.
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_CacheCollector(caches))

        self.requests = self._counter("requests", "Requests that have ended", "route", "status")
        self.request_seconds = self._histogram(
            "request_seconds", "From a request's start to its reply's end", "route", _SECONDS
        )
        self.open_requests = self._gauge("open_requests", "Requests accepted and not yet answered")
        self.queued_tokens = self._gauge("queued_tokens", "The tokens of the open requests")
        self.queued_bytes = self._gauge("queued_bytes", "Their bodies, results and replies")
        families = (
            self._histogram("queue_seconds", "The wait for a first batch", "model", _SECONDS),
            self._histogram("first_token_seconds", "The wait for a first token", "model", _SECONDS),
            self._histogram("batch_seconds", "A batch's run", "model", _SECONDS),
            self._histogram("batch_size", "Texts or replies in a batch", "model", _SIZES),
            self._counter("input_tokens", "Tokens given to the model", "model"),
            self._counter("generated_tokens", "Tokens of replies", "model"),
            self._counter("truncated_texts", "Texts that were cut", "model"),
        )
        self.by_model = {
            name: ModelMetrics._make(family.labels(name) for family in families) for name in caches
        }

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "amx", registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, namespace="amx", registry=self.registry)

    def _histogram(self, name: str, meaning: str, label: str, buckets: list[float]) -> Histogram:
        return Histogram(name, meaning, [label], "amx", registry=self.registry, buckets=buckets)


class _CacheCollector(Collector):
    """The caches count for themselves, and are asked when the metrics are."""

    def __init__(self, caches: Mapping[str, KvCache]) -> None:
        self._caches = {name: cache for name, cache in caches.items() if cache.capacity}

    def collect(self) -> Iterator[Metric]:
        all_stats = {name: cache.stats() for name, cache in self._caches.items()}
        for field, kind, meaning in (
            ("hit_tokens", CounterMetricFamily, "Tokens that a run found in the cache"),
            ("missed_tokens", CounterMetricFamily, "Tokens that a run computed"),
            ("evicted_tokens", CounterMetricFamily, "Tokens that gave way to others"),
            ("held_tokens", GaugeMetricFamily, "Tokens in the cache"),
            ("bytes", GaugeMetricFamily, "The memory that the cache has taken"),
        ):
            family = kind(f"amx_kv_cache_{field}", meaning, labels=["model"])
            for name, stats in all_stats.items():
                family.add_metric([name], getattr(stats, field))
            yield family
