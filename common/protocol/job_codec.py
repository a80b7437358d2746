"""Jobs on a stream. A large table that jobs share, such as a logit bias, travels once and is held once.

Jobs share a table when they hold the same object. A stream has one writer and one reader, and the reader must get
every message that the writer made, in order.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from common.protocol import wire
from common.protocol.jobs import Job, Lease
from common.protocol.messages import ProtocolError
from splitfill._internal import cluster_pb2 as pb

# Up to this many entries, repeating a table is cheaper than tracking it.
_SMALL_ENTRIES = 32
# The tables of a job, as PART.FIELD, each with the empty value that is sent in its place.
_EMPTY: dict[str, Any] = {
    "sampling.logit_bias": {},
    "sampling.stop_ids": frozenset(),
    "sampling.grammar": "",
    "sampling.allowed_ids": frozenset(),
    "sampling.bad_words": b"",
    "prompt_scoring.named_ids": np.empty((1, 0), np.int32),
    "output_scoring.named_ids": np.empty((1, 0), np.int32),
}


class OutgoingJob(NamedTuple):
    """A job without the tables that its stream already has. Its size is known before the work of encoding it."""

    job: Job
    table_keys: dict[str, int]
    dropped_tables: list[int]

    @property
    def size_bytes(self) -> int:
        return self.job.size_bytes + 40 * len(self.table_keys) + 8 * len(self.dropped_tables)

    def encode(self) -> pb.Job:
        message = wire.write_job(self.job)
        if self.table_keys or self.dropped_tables:
            message.table_keys.update(self.table_keys)
            message.dropped_tables.extend(self.dropped_tables)
        return message


class JobWriter:
    """Call `retain` regularly, or both ends keep every table for as long as the stream lives."""

    def __init__(self) -> None:
        # The tables that the reader holds, by id(). Holding them here keeps those ids from being reused.
        self._sent: dict[int, object] = {}
        self._keys_of: dict[Lease, list[int]] = {}
        self._latest_keys: list[int] = []
        self._dropped: list[int] = []

    def write(self, job: Job) -> pb.Job:
        return self.prepare(job).encode()

    def prepare(self, job: Job) -> OutgoingJob:
        keys = {}
        for name, table in _large_tables(job).items():
            keys[name] = id(table)
            if id(table) in self._sent:
                job = _with_table(job, name, _EMPTY[name])
            self._sent[id(table)] = table
        if keys:
            self._keys_of[job.lease] = self._latest_keys = list(keys.values())
        dropped, self._dropped = self._dropped, []
        return OutgoingJob(job, keys, dropped)

    def retain(self, leases: Container[Lease]) -> None:
        """Drops the tables that none of these leases uses. The latest stay, since more of that request may follow."""
        self._keys_of = {lease: keys for lease, keys in self._keys_of.items() if lease in leases}
        for key in self._sent.keys() - set(self._latest_keys).union(*self._keys_of.values()):
            del self._sent[key]
            self._dropped.append(key)


class JobReader:
    def __init__(self) -> None:
        self._tables: dict[int, Any] = {}

    def read(self, message: pb.Job, owner: int = 0) -> Job:
        for key in message.dropped_tables:
            self._tables.pop(key, None)
        job = wire.read_job(message, owner)
        if not message.table_keys:
            return job
        keys = dict(message.table_keys)
        self._tables |= {keys[name]: table for name, table in _large_tables(job).items() if name in keys}
        for name, key in keys.items():
            if name not in _EMPTY or key not in self._tables:
                raise ProtocolError(f"A job refers to a {name} that its stream does not hold.")
            job = _with_table(job, name, self._tables[key])
        return job


def _large_tables(job: Job) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for name in ("logit_bias", "stop_ids", "grammar", "allowed_ids", "bad_words"):
        if len(table := getattr(job.sampling, name)) > _SMALL_ENTRIES:
            tables[f"sampling.{name}"] = table
    if job.prompt_scoring.shared_named_ids > _SMALL_ENTRIES:
        tables["prompt_scoring.named_ids"] = job.prompt_scoring.named_ids
    if job.output_scoring.shared_named_ids > _SMALL_ENTRIES:
        tables["output_scoring.named_ids"] = job.output_scoring.named_ids
    return tables


def _with_table(job: Job, name: str, table: Any) -> Job:
    part, field = name.split(".")
    return replace(job, **{part: replace(getattr(job, part), **{field: table})})
