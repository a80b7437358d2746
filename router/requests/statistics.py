"""What a router counts about its calls. router/api/http/metrics.py publishes it."""

from bisect import bisect_left
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Histogram:
    """Prometheus's own takes one value at a time, and two locks for each."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = f"splitfill_{name}_seconds", meaning
        self._counts, self._sum_s = [0] * (len(_BUCKETS_S) + 1), 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(_BUCKETS_S, seconds)] += times
        self._sum_s += seconds * times

    def metric(self) -> HistogramMetricFamily:
        buckets = list(zip([*map(str, _BUCKETS_S), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum_s)


class Statistics:
    def __init__(self) -> None:
        self.requests = dict.fromkeys(("finished", "cancelled", "failed", "refused"), 0)
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.request_s = Histogram("request_duration", "From a request's admission to its end.")
        self.first_token_s = Histogram("time_to_first_token", "From admission to each choice's first token.")
        self.between_tokens_s = Histogram("inter_token_latency", "Between the tokens of a choice.")
