from dataclasses import replace

import numpy as np
import pytest

from common.cache.pages import PageAllocator
from common.cache.prefix_cache import Match
from common.cache.state import RECURRENT, WHOLE, LayerState, RecurrentState, StateLayout, TokenTensor
from common.protocol.jobs import PROMPT, Job, Lease, Sampling, Scoring
from common.protocol.messages import Cancel, Event, Fragment, KvFrame, Outcome
from common.protocol.records import TOKENS_ONLY, Columns, bare
from decode_worker.inbox import Held
from decode_worker.pages import DecodePages
from decode_worker.reservation import ModelTraits
from decode_worker.scheduler import DecodeScheduler, RankPool

LAYOUT = StateLayout([LayerState((TokenTensor("kv", (4,), "float32"),))])
STEADY, BLOCKS = ModelTraits(LAYOUT), ModelTraits(LAYOUT, prefill_tokens=0, block_tokens=4)
PROMPT_COLUMNS = Columns(logprob=True, top_k=2, named=3)


def output(job, choice, start, tokens):
    return Fragment(job.lease, choice, range(start, start + len(tokens)), TOKENS_ONLY, bare(np.array(tokens, np.int32)))


def running(step):
    return [each for plan in step.plans.values() for each in plan.continuations]


class Worker:
    def __init__(self, pages=100, traits=STEADY, ranks=1, **more):
        allocators = [PageAllocator(pages, 4) for _ in range(ranks)]
        self.pages, self.traits, self.sent, self._clock = allocators[0], traits, [], 0
        pools = [RankPool(DecodePages(LAYOUT, {WHOLE: each}), str(rank)) for rank, each in enumerate(allocators)]
        self.scheduler = DecodeScheduler(pools, traits, lambda _, item: self.sent.append(item), lambda _: False, **more)

    def add(self, name, length=6, max_tokens=8, n=1, arrival_s=None, tokens=None, **fields):
        """Unless it is given `tokens`, the job shares no page with another."""
        self._clock += 1
        tokens = np.array(1000 * self._clock + np.arange(length) if tokens is None else tokens, np.int32)
        length, scoring = len(tokens), Scoring(PROMPT_COLUMNS)
        arrival_s = self._clock if arrival_s is None else arrival_s
        job = Job(Lease(name, 0), tokens, length, tuple(range(n)), Sampling(max_tokens), scoring, arrival_s=arrival_s)
        self.scheduler.add(job := replace(job, **fields))
        self.step()
        return job

    def fill(self, job, rank=0):
        length = job.prompt_length
        records = np.ones(length - 1, PROMPT_COLUMNS.dtype)
        records["token_ids"], records["top_logprobs"], records["named_logprobs"] = job.tokens[1:], -2, -3
        self.scheduler.receive(Fragment(job.lease, PROMPT, range(1, length), PROMPT_COLUMNS, records))
        for choice in job.choices:
            self.scheduler.receive(output(job, choice, length, [7] * self.traits.prefill_tokens))
        if lacking := range(self.held(job), length):
            self.scheduler.receive(KvFrame(job.lease, lacking, range(1), np.zeros(4 * len(lacking), np.int32)), rank)
        return job

    def record(self, step, count=1):
        results = [output(each.job, each.choice, each.positions.stop, [7] * count) for each in running(step)]
        self.scheduler.record(step, results)

    def step(self, count=1):
        if step := self.scheduler.plan():
            self.record(step, count)
        return step

    def held(self, job):
        events = [item for item in self.sent if isinstance(item, Event) and item.lease == job.lease]
        return next(event.cached_tokens for event in events if event.outcome is Outcome.RESERVED)

    def events(self, outcome):
        return [item.lease.request for item in self.sent if isinstance(item, Event) and item.outcome is outcome]

    def fragments(self, name):
        return [item for item in self.sent if isinstance(item, Fragment) and item.lease.request == name]


@pytest.mark.parametrize("overlap", [False, True])
def test_scores_without_a_token_arrive_with_the_first_output(overlap):
    worker = Worker(traits=BLOCKS)
    worker.fill(worker.add("a"))
    for count in (0, 0, 4):
        assert not worker.fragments("a")
        step = worker.scheduler.plan()
        assert not overlap or worker.scheduler.plan() is None  # what that step yields is not known
        worker.record(step, count)
    scores, first = worker.fragments("a")
    assert (scores.choice, scores.positions, first.positions) == (PROMPT, range(6), range(6, 10))
    assert (scores.records["top_logprobs"][1:] == -2).all() and (scores.records["named_logprobs"][1:] == -3).all()


@pytest.mark.parametrize("how", ["aborted", "retracted", "router lost"])
def test_an_attempt_that_ends_before_its_first_output_leaves_no_scores(how):
    worker = Worker(traits=BLOCKS)
    job = worker.fill(worker.add("a"))
    step = worker.scheduler.plan()
    {
        "aborted": lambda: worker.scheduler.cancel(Cancel(job.lease)),
        "retracted": lambda: worker.scheduler.batches[0].retract(job.lease),
        "router lost": lambda: worker.scheduler.drop_owner(job.owner),
    }[how]()
    assert worker.pages.used, "the step in flight still names them"
    worker.record(step, 4)
    assert not worker.fragments("a") and not worker.pages.used
    # Nor does a stale attempt's shipment fill the next one.
    worker.scheduler.add(replace(job, lease=Lease("a", 1)))
    worker.step()
    worker.fill(job)
    assert worker.step() is None and worker.events(Outcome.FILLED) == ["a"]


@pytest.mark.parametrize("skipped", range(3))
@pytest.mark.parametrize("how", ["retracted", "aborted", "finished"])
def test_a_choice_that_leaves_mid_step_shifts_no_other(skipped, how):
    worker = Worker()
    jobs = [worker.add(str(number), length=3 + number) for number in range(3)]
    jobs = [worker.fill(job) for job in jobs]
    first, second = worker.scheduler.plan(), worker.scheduler.plan()
    if how == "retracted":
        worker.scheduler.batches[0].retract(jobs[skipped].lease)
    else:
        worker.scheduler.cancel(Cancel(jobs[skipped].lease, 0 if how == "finished" else None))
    for step in (first, second):
        rows = enumerate(running(step))
        worker.scheduler.record(step, [output(each.job, 0, each.positions.stop, [100 + row]) for row, each in rows])
    for number in range(3):
        tokens = [int(fragment.records["token_ids"][0]) for fragment in worker.fragments(str(number))[1:]]
        assert tokens == ([7] if number == skipped else [7, 100 + number, 100 + number])


def test_admission_counts_the_prompt_and_not_max_tokens():
    worker = Worker(pages=12)
    for name in "abcde":
        worker.add(name, length=8, max_tokens=40)
    assert worker.events(Outcome.RESERVED) == list("abcd")


def test_the_youngest_is_retracted_first_even_if_it_is_only_reserved():
    worker = Worker(pages=9)
    jobs = [worker.add(name, length=8, max_tokens=28, arrival_s=age) for name, age in [("b", 2), ("a", 1), ("c", 3)]]
    for job in jobs[:2]:
        worker.fill(job)
    while worker.step():
        pass
    assert worker.events(Outcome.RETRACTED) == ["c", "b"]
    assert worker.events(Outcome.DONE) == ["b", "a"]  # b has sent all that it will, and a has finished


def test_what_can_never_fit_is_refused_at_once():
    worker = Worker(pages=4)
    worker.add("a", length=6, max_tokens=12)
    assert worker.events(Outcome.FAILED) == ["a"] and "--kv-tokens" in worker.sent[0].message


def test_choices_share_the_prompt_and_copy_only_its_last_page():
    worker = Worker()
    worker.fill(worker.add("a", length=41, n=4))
    step = worker.step()
    assert (
        len(step.plans[0].arrivals) == 1
        and sum(len(each.copies) for each in running(step)) == 3
        and worker.pages.used == 11 + 3
    )


def test_more_choices_than_pages_still_get_on():
    worker = Worker(pages=2, traits=BLOCKS)
    worker.fill(worker.add("a", length=1, max_tokens=2, n=5))
    assert len(running(worker.step(4))) == 1 and worker.fragments("a")


def test_a_late_frame_never_lands_in_reused_pages():
    worker = Worker(pages=2)
    aborted = worker.add("aborted", max_tokens=2)
    worker.scheduler.receive(KvFrame(aborted.lease, range(3), range(1), np.zeros(4 * 3, np.int32)))
    worker.scheduler.cancel(Cancel(aborted.lease))
    worker.scheduler.add(replace(aborted, lease=Lease("next", 0)))
    assert worker.step() is None
    worker.fill(aborted)
    assert worker.step() is None and worker.events(Outcome.RESERVED) == ["aborted", "next"]


def test_a_malformed_frame_fails_its_own_request_only():
    worker = Worker()
    bad, good = worker.add("bad"), worker.add("good")
    worker.scheduler.receive(KvFrame(bad.lease, range(6), range(1), np.zeros(5, np.int32)))
    worker.fill(good)
    while worker.step():
        pass
    assert (worker.events(Outcome.FAILED), worker.events(Outcome.DONE)) == (["bad"], ["good"])
    assert not worker.scheduler.load().kv_pages_used


@pytest.mark.parametrize("retracted", [False, True])
def test_the_router_hears_that_a_lease_is_done_however_its_last_choice_ends(retracted):
    worker = Worker()
    job = worker.fill(worker.add("two", n=2))
    worker.scheduler.cancel(Cancel(job.lease, 0))
    assert Event(job.lease, Outcome.DONE) not in [item for item in worker.sent if isinstance(item, Event)]
    worker.scheduler.batches[0].retract(job.lease) if retracted else worker.scheduler.cancel(Cancel(job.lease, 1))
    assert Event(job.lease, Outcome.DONE) in [item for item in worker.sent if isinstance(item, Event)]


def owners(worker):
    reserved = [item for item in worker.sent if isinstance(item, Event) and item.outcome is Outcome.RESERVED]
    return {item.lease.request: int(item.intake) for item in reserved}


def test_a_request_goes_to_the_rank_with_the_least_kv_and_all_ranks_step_together():
    worker = Worker(ranks=3)
    lengths = {"long": 100, "a": 8, "b": 8, "c": 8, "d": 8}
    jobs = {name: worker.add(name, length) for name, length in lengths.items()}
    assert owners(worker) == {"long": 0, "a": 1, "b": 2, "c": 1, "d": 2}
    for name, rank in owners(worker).items():
        worker.fill(jobs[name], rank)
    assert worker.step().batch_sizes == [1, 2, 2] and worker.scheduler.load().running == 5


def test_a_waiting_request_takes_whichever_rank_has_room_first():
    worker = Worker(pages=4, ranks=2)
    _, second, _ = (worker.add(name, length=10, max_tokens=4) for name in "abc")
    worker.scheduler.cancel(Cancel(second.lease))
    worker.step()
    assert owners(worker) == {"a": 0, "b": 1, "c": 1}


def test_a_rank_is_told_to_drop_each_frame_that_nothing_needs():
    worker = Worker(ranks=2)
    elsewhere, own = worker.add("elsewhere"), worker.add("own")
    leases = [own.lease, own.lease, elsewhere.lease, Lease("unknown", 0)]  # the second is a duplicate
    for ticket, lease in enumerate(leases):
        worker.scheduler.receive(KvFrame(lease, range(3), range(1), Held(ticket, 3 * 16)), 1)
    plan = worker.step().plans[1]
    assert [arrival.frame.data.ticket for arrival in plan.arrivals] == [0] and plan.dropped == [1, 2, 3]


def test_a_shared_state_outlives_the_step_that_reads_it():
    layout, states = StateLayout(LAYOUT.layers, recurrent=[RecurrentState(1, 1)]), PageAllocator(4, 1)
    pages = DecodePages(layout, {WHOLE: PageAllocator(9, 4), RECURRENT: states})
    first, _ = pages.reserve(4, Match(0, []))
    second, (shared,) = pages.fork(first, copy_last=False), first.by_window[RECURRENT]
    pages.launched()
    pages.release(first)
    pages.launched()
    pages.extend(second, 5)
    pages.collected()
    assert states.references(shared)
