"""What a router counts about its calls. router/http/metrics.py publishes it."""

from bisect import bisect_left
from dataclasses import dataclass, field

BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS_S) + 1)
        self.total_s = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += times
        self.total_s += seconds * times


@dataclass
class Statistics:
    requests: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("finished", "cancelled", "failed", "refused"), 0)
    )
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    request_s: Durations = field(default_factory=Durations)
    first_token_s: Durations = field(default_factory=Durations)
    between_tokens_s: Durations = field(default_factory=Durations)
