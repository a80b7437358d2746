"""Decides what a prefill group admits, what it takes from the prefix cache, and what each step runs."""

import bisect
from collections.abc import Callable, Iterable

from common.cache.pages import PageAllocator, PageCopy, StatePages, StepsInFlight
from common.cache.prefix_cache import TOKEN_BYTES, Match, PrefixCache, common_tokens
from common.protocol.jobs import Job, Lease
from common.protocol.messages import Cancel, Event, Fragment, Load, Outcome
from prefill_worker.plan import Chunk, Plan
from prefill_worker.prompt import WORTH_WAITING, Prompt, StepLimits, share_step
from prefill_worker.snapshots import Snapshots

# Of prompts that share a prefix, the nearest may have passed it without a snapshot. So several on each side are asked.
_NEIGHBOURS = 8


def _by_tokens(prompt: Prompt) -> tuple[str, bytes, Lease]:
    return prompt.job.namespace, prompt.key, prompt.job.lease


class PrefillScheduler:
    def __init__(
        self,
        pages: PageAllocator,
        limits: StepLimits,
        emit: Callable[[Job, Event], None],
        congested: Callable[[Job], bool],
        caching: bool = True,
        snapshots: Snapshots | None = None,
        first_shipped: Callable[[int, int], int] = lambda _, held: held,
    ) -> None:
        """`snapshots` are for a model with recurrent layers, and `first_shipped` is its StateLayout's."""
        self._pages, self._limits, self._emit, self._congested = pages, limits, emit, congested
        self._cache, self._caching, self._snapshots = PrefixCache(pages), caching, snapshots
        self._in_flight, self._first_shipped = StepsInFlight(pages), first_shipped
        self._waiting: list[Prompt] = []  # oldest first
        self._running: dict[Lease, Prompt] = {}
        # The running prompts in order of their tokens, so that the most similar are neighbours.
        self._by_prefix: list[Prompt] = []

    def add(self, job: Job) -> None:
        if self._pages.pages_for(job.rows) > self._pages.total:
            message = f"A prompt of {job.rows} tokens does not fit the prefill pool. Raise --kv-tokens."
            self._emit(job, Event(job.lease, Outcome.FAILED, message=message))
        else:
            prompt = Prompt(job, job.tokens[: job.rows].tobytes(), job.rows, publishes=self._caching)
            bisect.insort(self._waiting, prompt, key=lambda each: each.job.age_order)
            if self._snapshots:
                self._snapshots.add(prompt)

    def cancel(self, cancel: Cancel) -> None:
        if prompt := self._running.get(cancel.lease):
            self._in_flight.release_later(self._retire(prompt))
        else:
            self._drop_waiting([prompt for prompt in self._waiting if prompt.job.lease == cancel.lease])

    def drop_owner(self, owner: int) -> None:
        self._drop_waiting([prompt for prompt in self._waiting if prompt.job.owner == owner])
        for lease in [lease for lease, prompt in self._running.items() if prompt.job.owner == owner]:
            self.cancel(Cancel(lease))

    def flush_cache(self) -> None:
        self._cache.flush()
        if self._snapshots:
            self._snapshots.flush()
        for prompt in self._running.values():
            prompt.publishes = False

    def jobs(self) -> list[tuple[Job, bool]]:
        return [(prompt.job, False) for prompt in (*self._waiting, *self._running.values())]

    def load(self) -> Load:
        cached = self._cache.idle_pages
        return Load(len(self._running), len(self._waiting), self._pages.used - cached, cached)

    def plan(self) -> Plan | None:
        plan = Plan()
        self._admit(plan)
        unplanned = [prompt for prompt in self._running.values() if prompt.planned < prompt.job.rows]
        ready = [prompt for prompt in unplanned if not self._congested(prompt.job)]
        if not (ready or plan.copies):
            return None
        self._in_flight.launched()
        self._in_flight.release_later(copy.source for copy in plan.copies)
        if snapshots := self._snapshots:
            snapshots.in_flight.launched()
            ready = snapshots.aim(ready, self._limits.rows)
        for prompt, work in share_step(ready, self._limits, self._pages.page_tokens).items():
            start, stop, cached = prompt.planned, prompt.reach(work), prompt.cached
            pages = prompt.pages[: self._pages.pages_for(stop)]
            if start < cached:
                unchanged = StatePages(prompt.state.source, prompt.state.source)
                plan.chunks.append(Chunk(prompt.job, start, min(stop, cached), pages, True, unchanged))
            if stop > cached:
                state = snapshots.advance(prompt, stop) if snapshots else StatePages()
                plan.chunks.append(Chunk(prompt.job, max(start, cached), stop, pages, False, state))
            prompt.planned = stop
        return plan

    def record(self, plan: Plan, results: Iterable[Fragment | Event]) -> None:
        """Every rank has run the plan, and copied out all that it ships."""
        self._in_flight.collected()
        if self._snapshots:
            self._snapshots.in_flight.collected()
        for fault in results:  # first, so that a row that is not finite never enters the cache
            if isinstance(fault, Event) and (prompt := self._running.get(fault.lease)):
                self._in_flight.release_later(self._retire(prompt))
                self._emit(prompt.job, fault)
        for job, _, stop, _, cached, _ in plan.chunks:
            if not (prompt := self._running.get(job.lease)):
                continue
            if prompt.publishes and not cached:
                self._publish(prompt, stop)
            if stop == job.rows:  # no later step names its pages
                self._pages.release(self._retire(prompt))
                self._emit(job, Event(job.lease, Outcome.DONE))

    def _drop_waiting(self, prompts: list[Prompt]) -> None:
        if dropped := set(prompts):
            self._waiting = [prompt for prompt in self._waiting if prompt not in dropped]
        if self._snapshots:
            for prompt in prompts:
                self._snapshots.remove(prompt)

    def _retire(self, prompt: Prompt) -> list[int]:
        """Returns its pages, in the order in which the cache needs them released."""
        del self._running[prompt.job.lease]
        del self._by_prefix[bisect.bisect_left(self._by_prefix, _by_tokens(prompt), key=_by_tokens)]
        prompt.publishes = False
        if self._snapshots:
            self._snapshots.remove(prompt)
        return prompt.pages[::-1]

    def _publish(self, prompt: Prompt, computed: int) -> None:
        """Gives the cache each page that the prompt will write no more to."""
        size, pages = self._pages.page_tokens, prompt.pages
        stop = computed if computed == prompt.job.rows else computed // size * size
        for index in range(prompt.published // size, self._pages.pages_for(stop)):
            key = prompt.key[index * size * TOKEN_BYTES : (index + 1) * size * TOKEN_BYTES]
            kept = self._cache.publish(prompt.job.namespace, pages[index - 1] if index else None, key, pages[index])
            if kept != pages[index]:  # another prompt was first with the same tokens
                self._in_flight.release_later([pages[index]])
                pages[index] = self._cache.hold([kept])[0]
        prompt.published = stop

    def _admit(self, plan: Plan) -> None:
        """Oldest first, and only whole prompts. Younger ones pass a prompt that waits for older ones anyway."""
        waiting: list[Prompt] = []
        for index, prompt in enumerate(self._waiting):
            if prompt.follows and prompt.follows[0].publishes and prompt.follows[0].published < prompt.follows[1]:
                waiting.append(prompt)
                continue
            if self._snapshots and self._congested(prompt.job):  # it would hold one of the few states, and not run
                waiting.append(prompt)
                continue
            match = self._cache.match(prompt.job.namespace, prompt.key)
            usable = self._usable(prompt, match)
            prompt.follows = self._computing_prefix(prompt, usable)
            if prompt.follows or not self._start(prompt, usable, match.tokens, plan):
                waiting.append(prompt)
                if not prompt.follows and not self._blocked_by_older(prompt):
                    waiting += self._waiting[index + 1 :]
                    break
        self._waiting = waiting

    def _usable(self, prompt: Prompt, match: Match) -> Match:
        if not self._snapshots or (tokens := self._snapshots.resumable(prompt, match.tokens)) == match.tokens:
            return match
        return self._cache.match(prompt.job.namespace, prompt.key[: tokens * TOKEN_BYTES])

    def _computing_prefix(self, prompt: Prompt, match: Match) -> tuple[Prompt, int] | None:
        """A running prompt that is about to compute what this one needs."""
        at, snapshots = bisect.bisect_left(self._by_prefix, _by_tokens(prompt), key=_by_tokens), self._snapshots
        reach, worth = _NEIGHBOURS if snapshots else 1, match.tokens + WORTH_WAITING
        for other in self._by_prefix[max(0, at - reach) : at + reach]:
            if other.publishes and other.job.namespace == prompt.job.namespace:
                shared = common_tokens(prompt.key, other.key)
                if snapshots and worth <= shared <= max(other.planned, other.cached):  # too late to stop there
                    shared = snapshots.resumable(prompt, shared)
                if shared >= worth:
                    return other, shared
        return None

    def _blocked_by_older(self, prompt: Prompt) -> bool:
        age = prompt.job.age_order
        older = sum(len(other.pages) for other in self._running.values() if other.job.age_order < age)
        return self._pages.pages_for(prompt.job.rows) > self._pages.total - older

    def _start(self, prompt: Prompt, match: Match, fork: int, plan: Plan) -> bool:
        job, cache, (cached, shared, partial) = prompt.job, self._cache, match
        if partial is not None and cached == job.rows:  # it writes nothing, so it needs no copy
            shared, partial = [*shared, partial], None
        fresh = self._pages.pages_for(job.rows) - len(shared)
        spare = self._pages.free + cache.idle_pages - sum(map(cache.is_idle, shared)) - fresh
        if spare < 0:
            return False
        if partial is not None and spare < cache.is_idle(partial):  # no room for both the page and its copy
            whole_pages = Match(len(shared) * self._pages.page_tokens, shared)
            return self._start(prompt, self._usable(prompt, whole_pages), fork, plan)
        if self._snapshots and not self._snapshots.start(prompt, cached, fork):
            return False
        sources = cache.hold([] if partial is None else [partial])
        prompt.pages = cache.hold(shared) + cache.allocate(fresh)
        plan.copies += [PageCopy(source, prompt.pages[len(shared)]) for source in sources]
        prompt.cached = prompt.published = cached
        # Cached positions are replayed from the first that has anything to ship.
        first_kv = self._first_shipped(job.rows, job.kv_held) if job.ships_kv else job.rows
        prompt.planned = min(cached, first_kv, max(0, job.scored_prompt.start - 1))
        self._running[job.lease] = prompt
        bisect.insort(self._by_prefix, prompt, key=_by_tokens)
        self._emit(job, Event(job.lease, Outcome.ADMITTED, cached_tokens=cached))
        return True
