"""What the cache saves a model with recurrent layers."""

import itertools
import random

import pytest

from tests.prefill_worker.test_scheduler import Group


def multiple_choice(contexts, length=50):
    return [[number] * length + [100 + ending] * 5 for number in range(contexts) for ending in range(4)]


@pytest.mark.parametrize("rows", [7, 64, 10_000])
@pytest.mark.parametrize(("contexts", "shuffled"), [(40, False), (4, True)])
def test_endings_that_come_together_share_their_context(rows, contexts, shuffled):
    group, prompts = Group(10_000, rows=rows, states=8), multiple_choice(contexts)
    if shuffled:
        random.Random(0).shuffle(prompts)
    for number, prompt in enumerate(prompts):
        group.add(str(number), prompt)
    group.drain()
    assert len(group.done) == len(prompts) and group.computed == contexts * (50 + 4 * 5)


@pytest.mark.parametrize("steps", range(8))
def test_endings_that_come_late_compute_it_at_most_once_more(steps):
    group, (first, *others) = Group(states=8), multiple_choice(1)
    group.add("first", first)
    for _ in range(steps):
        group.step()
    for number, prompt in enumerate(others):
        group.add(str(number), prompt)
    group.drain()
    assert group.computed == 50 * (1 if 16 * steps < 50 else 2) + 4 * 5


def test_one_by_one_the_second_ending_finds_the_fork():
    group = Group(states=8)
    assert [group.run(prompt) for prompt in multiple_choice(1)] == [0, 0, 50, 50]


def test_forks_within_forks():
    group = Group(states=16)
    for number, (a, b) in enumerate(itertools.product(range(3), repeat=2)):
        group.add(str(number), [9] * 30 + [a] * 21 + [10 + b] * 3)
    group.drain()
    assert group.computed == 30 + 3 * 21 + 9 * 3


def test_a_snapshot_serves_its_own_salt_until_a_flush():
    group = Group(states=8)
    assert [group.run(range(n), salt) for n, salt in [(20, "a"), (30, "b"), (30, "a"), (30, "a")]] == [0, 0, 20, 30]
    group.scheduler.flush_cache()
    assert group.run(range(40), "a") == 0


def test_scores_that_start_late_mark_a_fork():
    group = Group(states=8)
    for number, prompt in enumerate(multiple_choice(1)):
        group.add(str(number), prompt, start=50)
        group.drain()
    assert list(group.cached.values()) == [0, 50, 50, 50]


def test_a_prompt_stops_only_for_the_prefixes_that_need_its_state():
    group = Group(rows=1000, states=8)
    for length in range(400, 0, -1):
        group.add(str(length), range(length), ships_kv=length == 123)
    assert [group.step().chunks[0].stop for _ in range(2)] == [123, 400]
    group.drain()
    assert len(group.done) == 400 and group.computed < 400 + 8 * 8


def test_prompts_for_a_slow_peer_take_no_states():
    group = Group(states=4)
    for name in "abcd":
        group.add(name, [ord(name)] * 20)
    group.congested = set("abc")
    group.drain()
    assert group.done == ["d"]


def test_a_step_ships_few_states():
    group = Group(rows=1000, states=256)
    for number in range(20):
        group.add(str(number), [number] * 5, ships_kv=True)
    assert [len(group.step().chunks) for _ in range(3)] == [8, 8, 4]
