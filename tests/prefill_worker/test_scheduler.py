from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cache.pages import PageAllocator
from common.protocol.jobs import Job, Lease, Scoring
from common.protocol.messages import Outcome, not_finite
from common.protocol.records import Columns
from prefill_worker.prompt import StepLimits
from prefill_worker.scheduler import PrefillScheduler
from prefill_worker.snapshots import Snapshots


class Group:
    def __init__(self, pages=1000, page_tokens=4, rows=16, states=0, **limits):
        self.done, self.cached, self.congested, self.computed, self._clock = [], {}, set(), 0, 0
        self.scheduler = PrefillScheduler(
            PageAllocator(pages, page_tokens),
            StepLimits(rows, **limits),
            self._emit,
            lambda job: job.lease.request in self.congested,
            snapshots=Snapshots(PageAllocator(states, 1), caching=True) if states else None,
        )

    def _emit(self, job, event):
        if event.outcome is Outcome.ADMITTED:
            self.cached[job.lease.request] = event.cached_tokens
        elif event.outcome is Outcome.DONE:
            self.done.append(job.lease.request)

    def add(self, name, tokens, salt="", start=0, **fields):
        """Every one of the tokens is a row."""
        self._clock += 1
        ids, scoring = np.array(tokens, np.int32), Scoring(Columns(True), start)
        job = Job(Lease(name, 0), ids, len(ids), (0,), prompt_scoring=scoring, arrival_s=self._clock, cache_salt=salt)
        self.scheduler.add(replace(job, **fields))

    def step(self, faults=()):
        if plan := self.scheduler.plan():
            self.computed += sum(chunk.stop - chunk.start for chunk in plan.chunks if not chunk.cached)
            self.scheduler.record(plan, list(faults))
        return plan

    def drain(self):
        while self.step():
            pass

    def run(self, tokens, salt=""):
        self.add("alone", tokens, salt)
        self.drain()
        return self.cached["alone"]


@pytest.mark.parametrize(("held", "scores_from", "first"), [(0, 40, 0), (25, 40, 25), (25, 9, 8), (40, 40, 39)])
def test_a_cached_prompt_is_replayed_from_the_first_position_with_anything_to_ship(held, scores_from, first):
    group = Group(rows=100)
    group.run(range(40))
    group.add("again", range(40), start=scores_from, ships_kv=True, kv_held=held)
    assert [(chunk.start, chunk.stop, chunk.cached) for chunk in group.step().chunks] == [(first, 40, True)]


def test_a_huge_prompt_and_a_stream_of_short_ones_both_get_on():
    group = Group()
    group.add("huge", range(1000, 1160))
    for number in range(20):
        for copy in range(3):
            group.add(f"short-{number}-{copy}", [number * 3 + copy] * 4)
        group.step()
        assert len(group.done) >= 2 * (number + 1)
    assert "huge" in group.done


def test_short_prompts_pass_one_that_waits_for_pages_but_cannot_keep_it_out():
    group = Group(pages=20)
    group.add("running", range(1000, 1060))
    group.add("waiting", range(2000, 2080))
    for number in range(40):
        group.add(f"short-{number}", [number] * 12)
        group.step()
    assert group.done.index("short-0") < group.done.index("running")
    assert "waiting" in group.done


def test_without_chunking_prompts_run_whole():
    group = Group(chunked=False)
    for name, length in [("a", 40), ("b", 10), ("c", 10), ("d", 5)]:
        group.add(name, [ord(name)] * length)
    while plan := group.step():
        assert all((chunk.start, chunk.stop) == (0, chunk.job.rows) for chunk in plan.chunks)
    assert sorted(group.done) == list("abcd")


def test_a_step_keeps_both_budgets():
    group = Group(rows=16, gathered_tokens=60)
    for number in range(6):
        group.add(str(number), [number] * (50 - 7 * number))
    while plan := group.step():
        assert sum(chunk.stop - chunk.start for chunk in plan.chunks) <= 16
        assert sum(4 * len(chunk.pages) for chunk in plan.chunks) <= 60
    assert len(group.done) == 6


def test_a_job_with_a_congested_destination_sits_out():
    group = Group()
    group.add("slow", [1] * 40)
    group.step()
    group.congested.add("slow")
    group.add("other", [2] * 40)
    group.drain()
    assert group.done == ["other"]
    group.congested.clear()
    group.drain()
    assert group.done == ["other", "slow"] and group.computed == 80


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), max_size=12), st.integers(1, 5))
def test_sharing_is_exact_to_the_token(prompts, page_tokens):
    group = Group(page_tokens=page_tokens)
    for at, prompt in enumerate(prompts):
        shared = [n for other in prompts[:at] for n in range(len(prompt) + 1) if other[:n] == prompt[:n]]
        assert group.run(prompt) == max(shared, default=0)


@pytest.mark.parametrize("rows", [7, 16, 500])
def test_prompts_that_arrive_together_compute_their_prefix_once(rows):
    group = Group(rows=rows)
    for ending in range(4):
        for context in range(3):
            group.add(f"{context}-{ending}", [context] * 41 + [10 + ending] * 3)
    group.drain()
    assert len(group.done) == 12 and group.computed == 3 * 41 + 12 * 3


def test_the_least_recently_used_goes_first_and_from_its_end():
    group, first, second = Group(pages=8), [1] * 12, [2] * 12
    assert [group.run(prompt) for prompt in (first, second, first, [3] * 12)] == [0, 0, 12, 0]
    assert (group.run(first), group.run(second)) == (12, 8)
    assert group.scheduler.load()[:4] == (0, 0, 0, 8)


def test_salts_keep_tenants_apart_and_a_flush_forgets_all():
    group = Group()
    assert [group.run([1] * 10, salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 10]
    group.add("mid-flight", [2] * 40)
    group.step()
    group.scheduler.flush_cache()
    group.drain()
    assert group.scheduler.load()[:4] == (0, 0, 0, 0)
    assert (group.run([1] * 10, "a"), group.run([2] * 40)) == (0, 0)


def test_a_chunk_that_is_not_finite_never_enters_the_cache():
    group = Group()
    group.add("bad", [1] * 40)
    group.step()
    group.step(faults=[not_finite(Lease("bad", 0), 20)])
    assert group.run([1] * 40) == 16
