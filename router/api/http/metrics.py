"""The whole cluster for Prometheus. Workers report to the router with every heartbeat."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.fleet.placement import Peer
from router.requests.calls import Calls

_WORKER_GAUGES: dict[str, tuple[str, Callable[[Peer], float]]] = {
    "up": ("Whether the worker takes jobs.", lambda peer: peer.usable),
    "ranks": ("Its processes; 0 while it is lost.", lambda peer: 0 if peer.problem else len(peer.identity.pids)),
    "running": ("Sequences that the worker is computing.", lambda peer: peer.load.running),
    "waiting": ("Sequences that wait on the worker.", lambda peer: peer.load.waiting),
    "kv_pages": ("Pages in the KV pool; in decode, of one rank.", lambda peer: peer.identity.kv_pages),
    "kv_pages_used": (
        "Pages that requests hold; in decode, on the fullest rank.",
        lambda peer: peer.load.kv_pages_used,
    ),
    "kv_pages_cached": (
        "Pages that only the prefix cache holds; in decode, on the rank that has most.",
        lambda peer: peer.load.kv_pages_cached,
    ),
}


class Metrics(Collector):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def collect(self) -> Iterator[Metric]:
        dispatcher, statistics = self._calls.dispatcher, self._calls.statistics
        yield GaugeMetricFamily("splitfill_ready", "Whether /ready answers 200.", self._calls.obstacle() is None)
        yield GaugeMetricFamily("splitfill_open_prompts", "Prompts that the router holds.", dispatcher.open_requests)
        budget = self._calls.budget
        for name, meaning, value in (
            ("bytes", "What the router may hold for requests (--memory-budget-mib).", budget.limit_bytes),
            ("used_bytes", "What requests are charged now.", budget.used_bytes),
            ("waiting", "Requests that wait for memory.", budget.waiting),
        ):
            yield GaugeMetricFamily(f"splitfill_memory_budget_{name}", meaning, value)
        requests = CounterMetricFamily("splitfill_requests", "Requests, by how they ended.", labels=["outcome"])
        for outcome, count in statistics.requests.items():
            requests.add_metric([outcome], count)
        yield requests
        for name, meaning, total in (
            ("prompt_tokens", "Prompt tokens.", statistics.prompt_tokens),
            ("cached_tokens", "Prompt tokens that came from the prefix cache.", statistics.cached_tokens),
            ("output_tokens", "Generated tokens.", statistics.output_tokens),
            ("retractions", "Sequences put back to wait, for want of KV pages.", dispatcher.retractions),
            ("worker_losses", "Workers that died, froze or left.", dispatcher.worker_losses),
            ("kv_transfers", "Prompts handed from prefill to decode.", dispatcher.kv_transfers),
            ("kv_transfer_bytes", "KV that was shipped for those prompts.", dispatcher.kv_transfer_bytes),
            ("kv_saved_bytes", "KV of those prompts that decode had in its cache.", dispatcher.kv_saved_bytes),
            ("kv_transfer_seconds", "From the start of their prefill until all KV arrived.", dispatcher.kv_transfer_s),
            ("transfer_failures", "Attempts whose KV or scores did not arrive.", dispatcher.transfer_failures),
        ):
            yield CounterMetricFamily(f"splitfill_{name}", meaning, total)
        for histogram in (statistics.request_s, statistics.first_token_s, statistics.between_tokens_s):
            yield histogram.metric()
        yield from _worker_metrics(dispatcher.fleet.peers)


def _worker_metrics(peers: list[Peer]) -> Iterator[Metric]:
    for name, (meaning, read) in _WORKER_GAUGES.items():
        yield _by_worker(GaugeMetricFamily, name, meaning, {peer: read(peer) for peer in peers})
    decode = [peer for peer in peers if peer.send and peer.role == "decode"]
    for name, meaning in (("drafted_tokens", "Drafts that it ran."), ("accepted_tokens", "Drafts that stood.")):
        yield _by_worker(CounterMetricFamily, name, meaning, {peer: getattr(peer.load, name) for peer in decode})
    prefill = [peer for peer in peers if peer.send and peer.load.ranks]
    meaning = "KV that it sent by gRPC. On a card, CUDA IPC was unavailable or its buffer was full."
    sent = {peer: sum(rank["kv_grpc_bytes"] for rank in peer.load.ranks) for peer in prefill}
    yield _by_worker(CounterMetricFamily, "kv_grpc_bytes", meaning, sent)


def _by_worker(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, values: dict[Peer, float]
) -> Metric:
    family = kind(f"splitfill_worker_{name}", meaning, labels=["role", "address"])
    for peer, value in values.items():
        family.add_metric([peer.role, peer.address], value)
    return family
