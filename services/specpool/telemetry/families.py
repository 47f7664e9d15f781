"""The metrics that gateways and workers share, and how any of theirs is named."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_SHARE_WINDOW_S = 10.0
SECONDS = (*(step * 10**power / 1000 for power in range(6) for step in (1, 1.5, 2.5, 4, 6)), 1000)


class Families:
    def __init__(self, role: str, busy_s: float) -> None:
        self._role = role
        self._lock = threading.Lock()
        self._busy_s = deque([(time.monotonic(), busy_s)])  # at each recent scrape
        self._histograms: list[Histogram] = []

    def common(self, queue_depth: int, busy_s: float, acceptance: float) -> Iterator[Metric]:
        yield self.gauge("queue_depth", "Requests that wait for a first token, or on a worker for a batch", queue_depth)
        yield self.counter("busy_seconds", "Time in passes; on a gateway, CPU time", busy_s)
        yield self.gauge(
            "busy_share", "Busy time over real time, since a scrape at least 10 s ago", self._share(busy_s)
        )
        yield self.gauge("acceptance", "The draft model's recent share of accepted tokens; NaN if unknown", acceptance)
        for histogram in self._histograms:
            yield from histogram.collect()

    def registered(self, complaint: str) -> Metric:
        return self.gauge("registered", "1 while it renews its lease in Redis, and otherwise 0", not complaint)

    def histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        """Returns what to observe with. `common` collects it."""
        self._histograms.append(Histogram(f"specpool_{name}", meaning, ["role"], registry=None, buckets=buckets))
        return self._histograms[-1].labels(self._role)

    def gauge(self, name: str, meaning: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"specpool_{name}", meaning, labels=["role"])
        family.add_metric([self._role], value)
        return family

    def counter(self, name: str, meaning: str, value: float) -> Metric:
        family = CounterMetricFamily(f"specpool_{name}", meaning, labels=["role"])
        family.add_metric([self._role], value)
        return family

    def counters(self, name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
        return self._filled(CounterMetricFamily(f"specpool_{name}", meaning, labels=["role", label]), values)

    def gauges(self, name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
        return self._filled(GaugeMetricFamily(f"specpool_{name}", meaning, labels=["role", label]), values)

    def _filled(self, family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
        for key, value in values.items():
            family.add_metric([self._role, key], value)
        return family

    def _share(self, busy_s: float) -> float:
        with self._lock:
            now_s, samples = time.monotonic(), self._busy_s
            while len(samples) > 1 and samples[1][0] <= now_s - _SHARE_WINDOW_S:
                samples.popleft()
            samples.append((now_s, busy_s))
            return min((busy_s - samples[0][1]) / max(now_s - samples[0][0], 1e-3), 1)
