"""Decides what a decode worker admits, and which of its ranks owns each request. The ranks step together."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from common.protocol.jobs import Job, Lease
from common.protocol.messages import Cancel, Event, Fragment, KvFrame, Load, Outcome
from decode_worker.batch import Batch
from decode_worker.pages import DecodePages
from decode_worker.plan import GroupPlan
from decode_worker.reservation import ModelTraits
from decode_worker.speculation import Speculation

# Sending a job away from its prefix must spare a step this many tokens for each token that has to be shipped again.
_AFFINITY = 4


class RankPool(NamedTuple):
    pages: DecodePages
    # Where prefill ships its KV. Empty for rank 0, which routers know by its address.
    intake: str = ""


class DecodeScheduler:
    def __init__(
        self,
        pools: Sequence[RankPool],
        traits: ModelTraits,
        emit: Callable[[Job, Event | Fragment], None],
        congested: Callable[[Job], bool],
        caching: bool = True,
        speculation: Speculation | None = None,
    ) -> None:
        self._emit = emit
        self.batches = [Batch(pages, intake, traits, emit, congested, caching, speculation) for pages, intake in pools]
        self._speculation, self._in_blocks = speculation, traits.block_tokens > 0
        self._waiting: list[Job] = []  # oldest first

    def add(self, job: Job) -> None:
        if any(batch.can_hold(job) for batch in self.batches):
            bisect.insort(self._waiting, job, key=lambda each: each.age_order)
        else:
            message = f"{job.longest} tokens do not fit the decode pool. Lower max_tokens, or raise --kv-tokens."
            self._emit(job, Event(job.lease, Outcome.FAILED, message=message))

    def cancel(self, cancel: Cancel) -> None:
        if batch := self._batch_of(cancel.lease):
            batch.cancel(cancel)
        elif cancel.choice is None:
            self._waiting = [job for job in self._waiting if job.lease != cancel.lease]

    def drop_owner(self, owner: int) -> None:
        self._waiting = [job for job in self._waiting if job.owner != owner]
        for batch in self.batches:
            batch.drop_owner(owner)

    def fail(self, lease: Lease, message: str) -> None:
        if batch := self._batch_of(lease):
            batch.fail(lease, message)

    def flush_cache(self) -> None:
        """No lease that it has now gives the cache anything later."""
        for batch in self.batches:
            batch.flush_cache()

    def jobs(self) -> list[tuple[Job, bool]]:
        return [(job, False) for job in self._waiting] + [each for batch in self.batches for each in batch.jobs]

    def load(self) -> Load:
        """Each count of pages is that of the rank that has most."""
        running = sum(len(batch.leases) for batch in self.batches)
        cached = max(batch.pages.cache.idle_pages for batch in self.batches)
        load = Load(running, len(self._waiting), max(batch.pages.used for batch in self.batches), cached)
        if speculation := self._speculation:
            return load._replace(drafted_tokens=speculation.drafted, accepted_tokens=speculation.accepted)
        return load

    def receive(self, item: Fragment | KvFrame, rank: int = 0) -> None:
        """Takes what prefill shipped: scores, which all come to rank 0, or a frame that has reached `rank`."""
        if batch := self.batches[rank] if isinstance(item, KvFrame) else self._batch_of(item.lease):
            batch.receive(item)

    def plan(self) -> GroupPlan | None:
        batches = self.batches
        if any(batch.pages.steps_in_flight for batch in batches) and any(batch.speculates for batch in batches):
            self._admit()
            return None
        plans = {rank: plan for rank, batch in enumerate(batches) if (plan := batch.plan())}
        self._admit()
        rows: list[list[str]] = [[] for _ in batches]  # the adapter of each
        for rank, plan in plans.items():
            for each in plan.continuations:
                rows[rank] += [each.job.adapter] * (1 if self._in_blocks else len(each.positions))
        sizes, adapters = list(map(len, rows)), list(chain.from_iterable(rows))
        guesses = any(batch.wants_guesses for batch in batches)
        return GroupPlan(plans, sizes, adapters if any(adapters) else (), guesses) if plans else None

    def record(self, step: GroupPlan, results: Iterable[Fragment | Event]) -> None:
        owners = {each.job.lease: rank for rank, plan in step.plans.items() for each in plan.continuations}
        by_rank: dict[int, list[Fragment | Event]] = {rank: [] for rank in step.plans}
        for result in results:
            by_rank[owners[result.lease]].append(result)
        for rank, plan in step.plans.items():
            self.batches[rank].record(plan, by_rank[rank])

    def _batch_of(self, lease: Lease) -> Batch | None:
        return next((batch for batch in self.batches if lease in batch.leases), None)

    def _admit(self) -> None:
        while self._waiting and (able := [batch for batch in self.batches if batch.can_admit(self._waiting[0])]):
            job = self._waiting.pop(0)
            _best_rank(able, job).admit(job)


def _best_rank(able: list[Batch], job: Job) -> Batch:
    """The one with the least KV to read, since a step waits for its slowest rank, or the one with the job's prefix.

    Among equals the emptiest cache, so that conversations spread over all pools.
    """

    def cost(batch: Batch) -> tuple[int, int]:
        work = batch.tokens + batch.choices * batch.pages.page_tokens
        return work - _AFFINITY * batch.match(job).tokens, batch.pages.cache.idle_pages

    return min(able, key=cost) if len(able) > 1 else able[0]
