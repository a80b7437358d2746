from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.protocol import wire
from common.protocol.job_codec import JobReader, JobWriter
from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.messages import Event, Fragment, Outcome, ProtocolError
from common.protocol.records import Columns
from splitfill._internal import cluster_pb2 as pb


def request(number, entries=1000):
    """A job with every kind of table, each of this size."""
    ids = range(number, number + entries)
    sampling = Sampling(stop_ids=frozenset(ids), logit_bias={token: token / 7 for token in ids})
    prompt, output = (Scoring(Columns(True, named=entries), named_ids=np.int32([ids]) + at) for at in (0, 1))
    return Job(Lease(f"{number}", 0), np.int32([1, 2]), 2, (0,), sampling, prompt, output)


def sibling(job, index):
    return replace(job, lease=Lease(job.lease.request, index), sampling=replace(job.sampling, max_tokens=index))


def tables(job):
    return job.sampling.logit_bias, job.sampling.stop_ids, job.prompt_scoring.named_ids, job.output_scoring.named_ids


def assert_same(got, job):
    assert (got.lease, got.sampling) == (job.lease, job.sampling)
    assert [each.tolist() for each in tables(got)[2:]] == [each.tolist() for each in tables(job)[2:]]


def test_shared_tables_travel_once_and_are_held_once():
    writer, reader, first = JobWriter(), JobReader(), request(0)
    held = tables(reader.read(writer.write(first)))
    for index in range(1, 5):
        writer.retain([])  # the earlier ones may all be over before the next is placed
        message = writer.write(job := sibling(first, index))
        got = reader.read(message, owner=3)
        assert_same(got, job)
        assert message.ByteSize() < 300 and got.owner == 3
        assert all(ours is theirs for ours, theirs in zip(tables(got), held, strict=True))


def test_both_ends_keep_a_table_while_a_lease_uses_it_and_no_longer():
    writer, reader, lasting = JobWriter(), JobReader(), request(0)
    for job in [lasting, *map(request, range(1, 30))]:
        reader.read(writer.write(job))
        writer.retain([lasting.lease])
    assert len(writer._sent) == 2 * 4 and len(reader._tables) == 3 * 4
    assert writer.write(sibling(lasting, 1)).ByteSize() < 300


@given(st.lists(st.tuples(st.integers(0, 4), st.sets(st.integers(0, 20)), st.booleans()), max_size=20))
def test_any_order_of_jobs_and_releases_gives_the_jobs_back(steps):
    writer, reader = JobWriter(), JobReader()
    requests, leases = [request(number, entries) for number, entries in enumerate([1, 32, 33, 40, 40])], []
    for index, (number, live, renewed) in enumerate(steps):
        if renewed:  # new tables may get the addresses of dropped ones
            requests[number] = request(index + 5, 40)
        leases.append((job := sibling(requests[number], index)).lease)
        assert_same(reader.read(pb.Job.FromString(writer.write(job).SerializeToString())), job)
        writer.retain({lease for at, lease in enumerate(leases) if at in live})


def test_a_job_alone_on_the_wire_keeps_its_tables():
    assert_same(wire.read_job(wire.write_job(request(3))), request(3))


def test_a_table_that_never_came_is_an_error():
    writer, job = JobWriter(), request(0)
    writer.write(job)
    with pytest.raises(ProtocolError, match="its stream does not hold"):
        JobReader().read(writer.write(sibling(job, 1)))


def test_a_job_counts_at_least_its_size_on_the_wire_and_a_shared_table_only_once():
    writer, job = JobWriter(), replace(request(2**28), choices=tuple(range(128)), cache_salt="é" * 1024)
    for index, least_bytes in enumerate([25_000, 2000]):
        outgoing = writer.prepare(sibling(job, index))
        assert least_bytes < outgoing.encode().ByteSize() <= outgoing.size_bytes < least_bytes + 5000


def test_results_count_at_least_their_size_on_the_wire():
    lease, columns = Lease("r" * 37, 2**20), Columns(True, True, True, 1024, 4096)
    event = Event(lease, Outcome.FAILED, 127, "é" * 5000, 2**24, 2**40)
    fragment = Fragment(lease, 127, range(2**24, 2**24 + 256, 128), columns, np.zeros(2, columns.dtype))
    for item, report in [
        (event, pb.Report(events=[wire.write_event(event)])),
        (fragment, pb.Report(fragments=wire.write_fragments([fragment]))),
    ]:
        assert 0 <= item.size_bytes - report.ByteSize() < 64
