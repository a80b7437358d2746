import prometheus_client
import pytest

from router.requests.statistics import _BUCKETS_S, Histogram


def test_a_histogram_has_the_samples_of_prometheus_own():
    ours = Histogram("gap", "A gap.")
    theirs = prometheus_client.Histogram("splitfill_gap_seconds", "A gap.", buckets=_BUCKETS_S, registry=None)
    for seconds, times in [(0, 1), (0.001, 3), (0.0011, 2), (0.3, 7), (300, 1), (301, 2)]:
        ours.observe(seconds, times)
        for _ in range(times):
            theirs.observe(seconds)
    found, expected = (
        {(each.name, each.labels.get("le")): each.value for each in metric.samples if "_created" not in each.name}
        for metric in (ours.metric(), *theirs.collect())
    )
    assert found == pytest.approx(expected)
