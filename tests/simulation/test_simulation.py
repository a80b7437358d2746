from collections import Counter

import pytest

from common.net.links import Outbox
from tests.simulation.world import World, simulate


@pytest.mark.parametrize("first_seed", [0, 300])
def test_every_request_ends_once_with_the_right_values(first_seed):
    counts = sum(map(simulate, range(first_seed, first_seed + 300)), Counter())
    # A schedule that never misbehaves would prove nothing.
    exercised = ["retractions", "retractions in flight", "kills", "aborts", "duplicates", "steps without a token"]
    exercised += ["jobs held back", "jobs too large for those up", "flushes on attaching", "dropped tables"]
    exercised += ["ranks without rows", "frames that a rank dropped", "flushes under running jobs"]
    exercised += ["tokens that decode had", "prompts that decode had whole", "cached pages that decode copied"]
    exercised += ["decode steps that overflowed", "attempts inside a block"]
    exercised += ["updates under running jobs", "leases that kept their KV", "workers that had to catch up"]
    exercised += ["choices of several versions", "finished with an adapter", "requests that a pause held"]
    exercised += ["aborts by a trainer", "drafts that stood", "drafts that fell"]
    assert all(counts[name] >= 10 for name in [*exercised, "cached rows", "states from snapshots", "finished"]), counts


def test_an_outbox_that_wakes_nobody_shows_as_a_stuck_cluster(monkeypatch):
    def silent_outbox(world, on_relief=None):
        return Outbox(congestion_bytes=world.congestion_bytes, batch_bytes=world.batch_bytes)

    monkeypatch.setattr(World, "new_outbox", silent_outbox)
    with pytest.raises(AssertionError, match="the cluster is stuck"):
        for seed in range(20):
            simulate(seed)


def test_a_lost_delivery_meets_its_deadline_while_the_cluster_is_busy():
    assert simulate(4360)["finished"]


def test_a_seed_replays():
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]
