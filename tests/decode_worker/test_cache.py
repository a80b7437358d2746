"""What decode's cache keeps, and that it never stands in a request's way. Pages hold 4 tokens, and steps say 7."""

import numpy as np
import pytest

from common.protocol.messages import Cancel, KvFrame, Outcome, not_finite
from tests.decode_worker.test_scheduler import BLOCKS, Worker, owners, running

PROMPT = list(range(100, 110))


def finish(worker, job, rank=0, count=1):
    worker.fill(job, rank)
    while worker.step(count):
        pass


def held_of(worker, tokens, **fields):
    job = worker.add(f"probe-{len(worker.sent)}", tokens=tokens, max_tokens=2, **fields)
    worker.scheduler.cancel(Cancel(job.lease))
    worker.step()
    return worker.held(job)


def test_all_but_the_last_token_is_kept_and_only_for_its_namespace():
    worker = Worker()
    finish(worker, worker.add("first", tokens=PROMPT, max_tokens=5))
    load, turn = worker.scheduler.load(), [*PROMPT, *[7] * 5, 1, 2]
    assert (load.kv_pages_used, load.kv_pages_cached) == (0, 4)
    assert [held_of(worker, [*turn[:length], 9]) for length in range(17)] == [*range(15), 14, 14]
    assert [held_of(worker, turn, **{name: "other"}) for name in ("cache_salt", "weights", "adapter")] == [0, 0, 0]


@pytest.mark.parametrize("how", ["cancelled", "stopped", "retracted", "not finite"])
def test_a_choice_that_ends_early_leaves_what_its_recorded_steps_stored(how):
    worker = Worker()
    job = worker.fill(worker.add("first", tokens=PROMPT, max_tokens=20))
    for _ in range(3):
        worker.step()
    steps = [worker.scheduler.plan(), worker.scheduler.plan()]
    {
        "cancelled": lambda: worker.scheduler.cancel(Cancel(job.lease)),
        "stopped": lambda: worker.scheduler.cancel(Cancel(job.lease, 0)),
        "retracted": lambda: worker.scheduler.batches[0].retract(job.lease),
        "not finite": lambda: worker.scheduler.record(steps.pop(0), [not_finite(job.lease, 14)._replace(choice=0)]),
    }[how]()
    assert worker.scheduler.load().kv_pages_used == 4, "a step in flight still names them"
    for step in steps:
        worker.record(step)
    assert held_of(worker, PROMPT + [7] * 10) == 13


def test_a_prompt_whose_first_step_fails_is_not_kept():
    """Prefill ships KV before it knows that all of it is finite."""
    worker = Worker(traits=BLOCKS)
    job = worker.fill(worker.add("first", tokens=PROMPT))
    worker.scheduler.record(worker.scheduler.plan(), [not_finite(job.lease, 13)._replace(choice=0)])
    assert not worker.pages.used


def test_a_canvas_is_never_kept_and_never_lies_on_a_cached_page():
    worker = Worker(traits=BLOCKS)
    finish(worker, worker.add("first", tokens=PROMPT, max_tokens=12), count=4)
    assert held_of(worker, PROMPT + [7] * 13) == 18, "the last block never ran causally"
    assert held_of(worker, PROMPT + [7] * 7, prompt_length=10) == 14, "it resumes inside a block"
    assert held_of(worker, PROMPT) == 9, "with nothing to ship, it would never start"


def test_a_running_request_shares_its_prompt_and_twins_come_to_hold_one():
    worker = Worker()
    for job in [worker.add(name, tokens=PROMPT, n=2) for name in "ab"]:
        worker.fill(job)
    worker.step()
    assert worker.pages.used == 2 + 4 and held_of(worker, PROMPT) == 8


def test_a_prompt_that_is_cached_whole_starts_without_a_frame_and_writes_to_a_copy():
    worker = Worker()
    finish(worker, worker.add("first", tokens=PROMPT, max_tokens=2))
    again = worker.fill(worker.add("again", tokens=PROMPT))
    step = worker.step()
    (copy,), (continuation,) = step.plans[0].copies, running(step)
    assert worker.held(again) == 10 and not step.plans[0].arrivals
    assert (copy.source, continuation.pages[0]) == (2, (0, 1, copy.target))


def test_a_frame_for_cached_positions_is_refused():
    worker = Worker()
    finish(worker, worker.add("first", tokens=PROMPT))
    job = worker.add("next", tokens=[*PROMPT, 1])
    worker.scheduler.receive(KvFrame(job.lease, range(11), range(1), np.zeros(4 * 11, np.int32)))
    assert worker.events(Outcome.FAILED) == ["next"] and not worker.step().plans[0].arrivals


@pytest.mark.parametrize("shared", [0, 2, 6, 10])
def test_a_full_cache_keeps_nothing_out_and_retracts_nothing(shared):
    worker = Worker(pages=4)
    finish(worker, worker.add("first", tokens=PROMPT, max_tokens=7))
    assert worker.scheduler.load().kv_pages_cached == 4
    finish(worker, worker.add("next", tokens=[*PROMPT[:shared], *range(12 - shared)], max_tokens=5))
    assert worker.events(Outcome.DONE) == ["first", "next"] and not worker.events(Outcome.RETRACTED)


def test_the_source_of_a_copy_retracts_nothing():
    worker = Worker(pages=4)
    finish(worker, worker.add("first", tokens=PROMPT, max_tokens=2))
    finish(worker, worker.add("again", tokens=PROMPT, max_tokens=2, n=2))
    assert worker.events(Outcome.DONE) == ["first", "again"] and not worker.events(Outcome.RETRACTED)


def test_a_choice_inherits_the_last_page_that_it_has_no_room_to_copy():
    worker = Worker(pages=2, traits=BLOCKS)
    finish(worker, worker.add("a", length=1, max_tokens=2, n=2), count=4)
    assert worker.events(Outcome.DONE) == ["a"] and not worker.events(Outcome.RETRACTED)


def test_nothing_that_ran_or_was_reserved_at_a_flush_is_kept():
    worker = Worker()
    finish(worker, worker.add("finished", tokens=PROMPT))
    worker.fill(worker.add("running", tokens=[*PROMPT, 1]))
    worker.step()
    reserved = worker.add("reserved", tokens=[*PROMPT, 2])
    worker.scheduler.flush_cache()
    finish(worker, reserved)
    assert len(worker.events(Outcome.DONE)) == 3 and not worker.pages.used
    finish(worker, worker.add("later", tokens=PROMPT))
    assert held_of(worker, PROMPT) == 10


def test_a_request_goes_to_the_rank_with_its_prefix_unless_that_is_far_busier():
    worker = Worker(ranks=2)
    finish(worker, worker.add("other"))
    finish(worker, worker.add("first", tokens=PROMPT), rank=1)
    for name in "abcd":
        worker.add(name, tokens=[*PROMPT, 1])
    assert owners(worker) == {"other": 0, "first": 1, "a": 1, "b": 1, "c": 1, "d": 0}
