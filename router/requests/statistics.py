"""What a router counts about its calls. router/api/http/metrics.py publishes it."""

from prometheus_client import Histogram

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Statistics:
    def __init__(self) -> None:
        self.requests = dict.fromkeys(("finished", "cancelled", "failed", "refused"), 0)
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.request_s = _histogram("request_duration", "From a request's admission to its end.")
        self.first_token_s = _histogram("time_to_first_token", "From admission to each choice's first token.")
        self.between_tokens_s = _histogram("inter_token_latency", "Between the tokens of a choice.")


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"splitfill_{name}_seconds", meaning, buckets=_BUCKETS_S, registry=None)
