"""Both sides of each limit, on a router that is a process with capped memory. benchmarks/limits.py times them."""

import pytest

from benchmarks.limits import LIMITS, REFUSAL_MIB, capped_cluster, measure, outcome


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with capped_cluster(tmp_path_factory.mktemp("capped")) as running:
        yield running


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.name)
def test_a_request_past_a_limit_is_refused_in_little_memory(capped, limit):
    result, _, added_mib, _ = measure(*capped, *limit.request(limit.past or limit.most + 1))
    assert result == "refused" and added_mib <= REFUSAL_MIB


@pytest.mark.parametrize("limit", [limit for limit in LIMITS if not limit.slow], ids=lambda limit: limit.name)
def test_a_request_at_a_limit_is_served(capped, limit):
    assert outcome(capped[0], *limit.request(limit.most)) == "served"
