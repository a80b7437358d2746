from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cache.pages import PageAllocator, Shard, StepsInFlight

ACTIONS = ["allocate", "share", "release", "launch", "collect"]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 5)), max_size=80))
def test_a_page_is_free_exactly_when_no_holder_and_no_step_names_it(actions):
    pages = PageAllocator(12, 4)
    in_flight, holdings, named_by_step = StepsInFlight(pages), [], []
    for action, number in actions:
        if action == "allocate" and number <= pages.free:
            fresh = pages.allocate(number)
            assert not set(fresh) & {page for names in holdings + named_by_step for page in names}
            holdings.append(fresh)
        elif action == "share" and holdings:
            holdings.append(pages.share(holdings[number % len(holdings)]))
        elif action == "release" and holdings:
            in_flight.release_later(holdings.pop(number % len(holdings)))
        elif action == "launch":
            in_flight.launched()
            named_by_step.append([page for held in holdings for page in held])
        elif action == "collect" and named_by_step:
            in_flight.collected()
            named_by_step.pop(0)
        if not named_by_step:
            counts = Counter(page for held in holdings for page in held)
            assert [pages.references(page) for page in range(12)] == [counts[page] for page in range(12)]
            assert pages.free == 12 - len(counts)


def test_misuse_is_caught():
    pages = PageAllocator(2, 4)
    for misuse in (lambda: pages.allocate(3), lambda: pages.release([0]), lambda: pages.share([0])):
        with pytest.raises(RuntimeError):
            misuse()
    assert pages.free == 2


@given(st.integers(1, 8), st.integers(1, 5), st.integers(0, 60), st.integers(0, 60), st.permutations(range(120)))
def test_ranks_split_positions_without_overlap(ranks, page_slots, start, count, table):
    places = {}
    for rank in range(ranks):
        own = Shard(rank, ranks).own(start, start + count)
        for position, slot in zip(own, Shard(rank, ranks).slots(own, table, page_slots), strict=True):
            assert position % ranks == rank and slot // page_slots == table[position // (ranks * page_slots)]
            places[position] = (rank, slot)
    assert sorted(places) == list(range(start, start + count)) and len(set(places.values())) == count
