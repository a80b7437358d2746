from collections import Counter

import pytest

from tests.simulation.world import simulate


@pytest.mark.parametrize("first_seed", [0, 300])
def test_every_request_ends_once_with_the_right_values(first_seed):
    counts = sum(map(simulate, range(first_seed, first_seed + 300)), Counter())
    # A schedule that never misbehaves would prove nothing.
    exercised = ["retractions", "retractions in flight", "kills", "aborts", "duplicates", "steps without a token"]
    assert all(counts[name] >= 10 for name in [*exercised, "cached rows", "finished"]), counts


def test_a_seed_replays():
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]
