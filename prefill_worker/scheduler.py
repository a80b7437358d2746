"""Decides what a prefill group admits and what each step runs."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from common.jobs import Job, Lease
from common.messages import Cancel, Event, Load, Outcome
from common.pages import PageAllocator, StepsInFlight
from prefill_worker.plan import Chunk, Plan


class StepLimits(NamedTuple):
    rows: int
    # Context positions that the ranks gather for a layer. None with one rank, which gathers nothing.
    gathered_tokens: int | None = None
    chunked: bool = True


@dataclass(eq=False)
class _Prompt:
    job: Job
    pages: list[int]
    planned: int = 0

    @property
    def unplanned(self) -> int:
        return self.job.rows - self.planned


class PrefillScheduler:
    def __init__(
        self,
        pages: PageAllocator,
        limits: StepLimits,
        emit: Callable[[Job, Event], None],
        congested: Callable[[Job], bool],
    ) -> None:
        self._pages, self._limits, self._emit, self._congested = pages, limits, emit, congested
        self._in_flight = StepsInFlight(pages)
        self._waiting: list[Job] = []  # oldest first
        self._running: dict[Lease, _Prompt] = {}

    def add(self, job: Job) -> None:
        if self._pages.pages_for(job.rows) > self._pages.total:
            message = f"A prompt of {job.rows} tokens does not fit the prefill pool. Raise --kv-tokens."
            self._emit(job, Event(job.lease, Outcome.FAILED, message=message))
        else:
            bisect.insort(self._waiting, job, key=lambda each: each.age_order)

    def cancel(self, cancel: Cancel) -> None:
        if prompt := self._running.pop(cancel.lease, None):
            self._in_flight.release_later(prompt.pages)
        else:
            self._waiting = [job for job in self._waiting if job.lease != cancel.lease]

    def drop_owner(self, owner: int) -> None:
        self._waiting = [job for job in self._waiting if job.owner != owner]
        for lease in [lease for lease, prompt in self._running.items() if prompt.job.owner == owner]:
            self.cancel(Cancel(lease))

    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._pages.used)

    def plan(self) -> Plan | None:
        self._admit()
        plan = Plan()
        for prompt, rows in self._share_rows().items():
            stop = prompt.planned + rows
            plan.chunks.append(Chunk(prompt.job, prompt.planned, stop, prompt.pages[: self._pages.pages_for(stop)]))
            prompt.planned = stop
        if not plan.chunks:
            return None
        self._in_flight.launched()
        return plan

    def record(self, plan: Plan, faults: list[Event]) -> None:
        """Every rank has run the plan, and copied out all that it ships."""
        self._in_flight.collected()
        for fault in faults:
            self._end(fault)
        for chunk in plan.chunks:
            if chunk.stop == chunk.job.rows:
                self._end(Event(chunk.job.lease, Outcome.DONE))

    def _end(self, event: Event) -> None:
        if prompt := self._running.pop(event.lease, None):
            self._emit(prompt.job, event)
            if event.outcome is Outcome.DONE:  # no later step names its pages
                self._pages.release(prompt.pages)
            else:
                self._in_flight.release_later(prompt.pages)

    def _admit(self) -> None:
        """Oldest first, and only whole prompts. Younger ones pass a prompt that waits for older ones anyway."""
        waiting: list[Job] = []
        for index, job in enumerate(self._waiting):
            needed = self._pages.pages_for(job.rows)
            if needed <= self._pages.free:
                self._running[job.lease] = _Prompt(job, self._pages.allocate(needed))
                self._emit(job, Event(job.lease, Outcome.ADMITTED))
                continue
            waiting.append(job)
            if len(waiting) == 1 and needed <= self._pages.total - self._pages_of_elders(job):
                waiting += self._waiting[index + 1 :]
                break
        self._waiting = waiting

    def _pages_of_elders(self, job: Job) -> int:
        return sum(len(prompt.pages) for prompt in self._running.values() if prompt.job.age_order < job.age_order)

    def _share_rows(self) -> dict[_Prompt, int]:
        """Half of a step is the oldest prompt's, and the rest goes to the shortest: neither kind starves."""
        ready = [prompt for prompt in self._running.values() if prompt.unplanned and not self._congested(prompt.job)]
        if not ready:
            return {}
        limits, oldest = self._limits, min(ready, key=lambda prompt: prompt.job.age_order)
        shares = {oldest: min(oldest.unplanned, -(-limits.rows // 2)) if limits.chunked else oldest.unplanned}
        room, gathered = limits.rows - shares[oldest], self._gathered(oldest, limits.rows)
        for prompt in sorted(ready, key=lambda prompt: prompt.unplanned - shares.get(prompt, 0)):
            rows = min(prompt.unplanned - shares.get(prompt, 0), room)
            if rows <= 0 or (not limits.chunked and rows < prompt.unplanned):
                continue
            if prompt is not oldest and limits.gathered_tokens is not None:
                if gathered + self._gathered(prompt, rows) > limits.gathered_tokens:
                    continue
                gathered += self._gathered(prompt, rows)
            shares[prompt] = shares.get(prompt, 0) + rows
            room -= rows
        return shares

    def _gathered(self, prompt: _Prompt, rows: int) -> int:
        return self._pages.pages_for(min(prompt.planned + rows, prompt.job.rows)) * self._pages.page_tokens
