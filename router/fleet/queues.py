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
        # Jobs that are too large for the same pools belong together.
        sizes, decode_tokens = self._pool_sizes, job.longest if needs.decode else 0
        key = needs, bisect.bisect_left(sizes, job.rows), bisect.bisect_left(sizes, decode_tokens)
        queue = self._queues.get(key) or self._queues.setdefault(key, Queue(needs))
        self._keys[job.lease], queue.waiting[job.lease] = key, (job, since_s)
        heapq.heappush(queue.heap, job.age_order)

    def discard(self, lease: Lease) -> None:
        if key := self._keys.pop(lease, None):
            del self._queues[key].waiting[lease]
            if not self._queues[key].waiting:
                del self._queues[key]

    def set_pool_sizes(self, pool_tokens: Iterable[int]) -> None:
        """Regroups the jobs if one of these sizes is new. Each keeps the time that it has waited for a worker."""
        if (sizes := set(pool_tokens)).issubset(self._pool_sizes):
            return
        queues, self._queues, self._pool_sizes = self.all(), {}, sorted(sizes)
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
