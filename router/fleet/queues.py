"""Attempts that wait for a worker. Those in one queue fit the same workers, so only its oldest need be tried."""

import bisect
import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from common.protocol.jobs import Job, Lease


class Needs(NamedTuple):
    """Apart from its size, all that decides where an attempt can run."""

    decode: bool
    # The fingerprint that it must stay with, if any.
    pinned: frozenset[tuple[str, str]] | None
    suspect: bool


@dataclass(eq=False)
class Queue:
    needs: Needs
    # Each job with the time at which it began to wait, earliest first.
    waiting: dict[Lease, tuple[Job, float]] = field(default_factory=dict)
    # By the age of the request. Entries that are no longer waiting go when they reach the top.
    heap: list[tuple[float, Lease]] = field(default_factory=list)
    # The last time at which a worker could run these jobs, busy or not.
    served_s: float = -math.inf
    # No job in it needs a larger pool.
    most_tokens: int = 0

    def oldest(self) -> tuple[float, Lease]:
        while self.heap[0][1] not in self.waiting:
            heapq.heappop(self.heap)
        return self.heap[0]


class Queues:
    def __init__(self) -> None:
        self._queues: dict[tuple[Needs, int, int], Queue] = {}
        self._keys: dict[Lease, tuple[Needs, int, int]] = {}
        self._pool_sizes: list[int] = []

    def all(self) -> list[Queue]:
        """None is empty."""
        return list(self._queues.values())

    def add(self, job: Job, needs: Needs, since_s: float) -> None:
        decode_tokens = job.longest if needs.decode else 0
        key = needs, self._largest_too_small(job.rows), self._largest_too_small(decode_tokens)
        queue = self._queues.get(key) or self._queues.setdefault(key, Queue(needs))
        self._keys[job.lease], queue.waiting[job.lease] = key, (job, since_s)
        queue.most_tokens = max(queue.most_tokens, job.rows, decode_tokens)
        heapq.heappush(queue.heap, job.age_order)

    def discard(self, lease: Lease) -> None:
        if key := self._keys.pop(lease, None):
            del self._queues[key].waiting[lease]
            if not self._queues[key].waiting:
                del self._queues[key]

    def set_pool_sizes(self, pool_tokens: Iterable[int]) -> None:
        """Regroups the jobs if a new size is too small for some. Each keeps the time that it has waited."""
        known, self._pool_sizes = set(self._pool_sizes), sorted(set(pool_tokens))
        smallest_new = min(set(self._pool_sizes) - known, default=math.inf)
        if all(queue.most_tokens <= smallest_new for queue in self._queues.values()):
            return
        queues, self._queues = self.all(), {}
        jobs = [(job, each.needs, max(at_s, each.served_s)) for each in queues for job, at_s in each.waiting.values()]
        for job, needs, since_s in sorted(jobs, key=lambda entry: entry[2]):
            self.add(job, needs, since_s)

    def unserved_since(self, cutoff_s: float) -> list[Job]:
        """The jobs that have waited since before this time, with no worker that could run them."""
        return [
            job
            for queue in self._queues.values()
            if queue.served_s < cutoff_s
            for job, _ in takewhile(lambda entry: entry[1] < cutoff_s, queue.waiting.values())
        ]

    def _largest_too_small(self, tokens: int) -> int:
        """The size of the largest pool that cannot hold this many tokens, or 0."""
        count = bisect.bisect_left(self._pool_sizes, tokens)
        return self._pool_sizes[count - 1] if count else 0
