"""Plain data to and from the protos between services. Malformed input raises ProtocolError."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.ledger import Abort, Entry
from common.protocol.masks import masks_of, with_masks, without_masks
from common.protocol.messages import (
    Action,
    Cancel,
    Control,
    Event,
    Fragment,
    Identity,
    KvFrame,
    Load,
    Outcome,
    ProtocolError,
    Staged,
)
from common.protocol.records import Columns
from splitfill._internal import cluster_pb2 as pb

# Part of every fingerprint. Raise it with any change that an older service would misread.
PROTOCOL_VERSION = 8
_RANK_WORK = tuple(pb.RankWork.DESCRIPTOR.fields_by_name)
_WIDEST_RECORD = 1 << 16
_SAMPLING_FIELDS = [field.name for field in fields(Sampling) if field.name != "logit_bias"]


def write_lease(lease: Lease) -> pb.Lease:
    return pb.Lease(request=lease.request, attempt=lease.attempt)


def read_lease(message: pb.Lease) -> Lease:
    return Lease(message.request, message.attempt)


def write_positions(positions: range) -> pb.Positions:
    return pb.Positions(start=positions.start, stride=positions.step, count=len(positions))


def read_positions(message: pb.Positions) -> range:
    if not message.stride:
        raise ProtocolError("Positions have a stride of 0.")
    return range(message.start, message.start + message.count * message.stride, message.stride)


def _read_columns(message: pb.Columns) -> Columns:
    if message.top_k + message.named > _WIDEST_RECORD:
        raise ProtocolError(f"A record claims {message.top_k + message.named} alternatives.")
    return Columns(message.logprob, message.rank, message.entropy, message.top_k, message.named, message.mask)


def _read_array(data: bytes, dtype: np.dtype[Any], count: int | None = None) -> NDArray[Any]:
    if len(data) % dtype.itemsize or (count is not None and len(data) != count * dtype.itemsize):
        raise ProtocolError(f"{len(data)} bytes do not make the expected rows of {dtype.itemsize} bytes.")
    return np.frombuffer(data, dtype)


def _write_scoring(scoring: Scoring) -> pb.Scoring:
    return pb.Scoring(
        columns=pb.Columns(**scoring.columns._asdict()),
        start=scoring.start,
        temperature=scoring.temperature,
        as_sampled=scoring.as_sampled,
        named_ids=scoring.named_ids.tobytes(),
        named_start=scoring.named_start,
    )


def _read_scoring(message: pb.Scoring) -> Scoring:
    columns = _read_columns(message.columns)
    named = np.empty((1, 0), np.int32)
    if columns.named:
        named = _read_array(message.named_ids, np.dtype(("<i4", (columns.named,))))
    return Scoring(columns, message.start, message.temperature, message.as_sampled, named, message.named_start)


def _write_sampling(sampling: Sampling) -> pb.Sampling:
    message = pb.Sampling(**{name: getattr(sampling, name) for name in _SAMPLING_FIELDS})
    if sampling.logit_bias:
        message.bias_ids.extend(sampling.logit_bias)
        message.bias_values.extend(sampling.logit_bias.values())
    return message


def _read_sampling(message: pb.Sampling) -> Sampling:
    values = {name: getattr(message, name) for name in _SAMPLING_FIELDS}
    values |= {name: frozenset(values[name]) for name in ("stop_ids", "allowed_ids")}
    if ids := message.bias_ids:
        if len(ids) != len(message.bias_values):
            raise ProtocolError(f"A logit bias has {len(ids)} ids and {len(message.bias_values)} values.")
        values["logit_bias"] = dict(zip(ids, message.bias_values, strict=True))
    return Sampling(**values)


def write_job(job: Job) -> pb.Job:
    return pb.Job(
        lease=write_lease(job.lease),
        tokens=job.tokens.tobytes(),
        prompt_length=job.prompt_length,
        choices=job.choices,
        sampling=_write_sampling(job.sampling),
        prompt_scoring=_write_scoring(job.prompt_scoring),
        output_scoring=_write_scoring(job.output_scoring),
        arrival_s=job.arrival_s,
        destination=job.destination,
        ships_kv=job.ships_kv,
        kv_intake=job.kv_intake,
        kv_held=job.kv_held,
        cache_salt=job.cache_salt,
        weights=job.weights,
        adapter=job.adapter,
    )


def read_job(message: pb.Job, owner: int = 0) -> Job:
    return Job(
        lease=read_lease(message.lease),
        tokens=_read_array(message.tokens, np.dtype("<i4")),
        prompt_length=message.prompt_length,
        choices=tuple(message.choices),
        sampling=_read_sampling(message.sampling),
        prompt_scoring=_read_scoring(message.prompt_scoring),
        output_scoring=_read_scoring(message.output_scoring),
        arrival_s=message.arrival_s,
        destination=message.destination,
        ships_kv=message.ships_kv,
        kv_intake=message.kv_intake,
        kv_held=message.kv_held,
        cache_salt=message.cache_salt,
        weights=message.weights,
        adapter=message.adapter,
        owner=owner,
    )


def write_fragments(items: Iterable[object]) -> list[pb.Fragments]:
    """The fragments among these items, as one table for each kind of record. Those of a table keep their order."""
    alike: dict[tuple[Columns, str], list[Fragment]] = defaultdict(list)
    for item in items:
        if isinstance(item, Fragment):
            alike[item.columns, item.version].append(item)
    return [_write_table(fragments, *kind) for kind, fragments in alike.items()]


def _write_table(fragments: list[Fragment], columns: Columns, version: str) -> pb.Fragments:
    leases, choices, positions, _, records, _ = zip(*fragments, strict=True)
    requests, attempts = zip(*leases, strict=True)
    words = [without_masks(each, columns) for each in records] if columns.mask else records
    return pb.Fragments(
        requests=requests,
        attempts=attempts,
        choices=choices,
        starts=[each.start for each in positions],
        strides=[each.step for each in positions],
        counts=list(map(len, positions)),
        columns=pb.Columns(**columns._asdict()),
        version=version,
        records=b"".join([each.tobytes() for each in words]),
        masks=[mask for each in records for mask in masks_of(each)] if columns.mask else None,
    )


def read_leases(table: pb.Fragments) -> list[Lease]:
    return list(map(Lease, table.requests, table.attempts))


def read_fragments(table: pb.Fragments) -> list[Fragment]:
    columns, version, counts = _read_columns(table.columns), table.version, table.counts[:]
    addresses = table.choices[:], table.starts[:], table.strides[:], counts
    if len({len(table.requests), len(table.attempts), *map(len, addresses)}) > 1:
        raise ProtocolError("The fields of some fragments' addresses differ in length.")
    if 0 in addresses[2]:
        raise ProtocolError("Positions have a stride of 0.")
    records = _read_array(table.records, columns.without_mask.dtype, sum(counts))
    if columns.mask:
        if len(table.masks) != len(records):
            raise ProtocolError(f"Fragments have {len(table.masks)} sampling masks for {len(records)} positions.")
        records = with_masks(records, columns, list(table.masks))
    return [
        Fragment(lease, choice, range(start, start + count * step, step), columns, records[end - count : end], version)
        for lease, end, choice, start, step, count in zip(
            read_leases(table), accumulate(counts), *addresses, strict=True
        )
    ]


def write_frame(frame: KvFrame) -> pb.KvFrame:
    data, staged = frame.data, isinstance(frame.data, Staged)
    return pb.KvFrame(
        lease=write_lease(frame.lease),
        positions=write_positions(frame.positions),
        stack=frame.stack,
        first_layer=frame.layers.start,
        layer_count=len(frame.layers),
        data=b"" if staged else data.tobytes(),
        staged=pb.Region(offset=data.offset, size=data.nbytes) if staged else None,
    )


def read_frame(message: pb.KvFrame) -> KvFrame:
    layers = range(message.first_layer, message.first_layer + message.layer_count)
    region = message.staged
    data = Staged(region.offset, region.size) if message.HasField("staged") else np.frombuffer(message.data, np.uint8)
    return KvFrame(read_lease(message.lease), read_positions(message.positions), layers, data, message.stack)


def write_event(event: Event) -> pb.Event:
    values: dict[str, Any] = event._asdict() | {"lease": write_lease(event.lease)}
    return pb.Event(**values)


def read_event(message: pb.Event) -> Event:
    try:
        outcome = Outcome(message.outcome)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    choice = message.choice if message.HasField("choice") else None
    details = message.message, message.cached_tokens, message.kv_bytes, message.intake, message.kv_saved_bytes
    return Event(read_lease(message.lease), outcome, choice, *details)


def write_cancel(cancel: Cancel) -> pb.Cancel:
    return pb.Cancel(lease=write_lease(cancel.lease), choice=cancel.choice)


def read_cancel(message: pb.Cancel) -> Cancel:
    return Cancel(read_lease(message.lease), message.choice if message.HasField("choice") else None)


def write_control(control: Control) -> pb.Control:
    return pb.Control(**control._asdict())


def read_control(message: pb.Control) -> Control:
    try:
        return Control(message.issuer, message.number, Action(message.action))
    except ValueError as error:
        raise ProtocolError(str(error)) from None


def write_entry(entry: Entry) -> pb.Entry:
    return pb.Entry(**entry._asdict())


def read_entry(message: pb.Entry) -> Entry:
    return Entry(*(getattr(message, name) for name in Entry._fields))


def write_abort(abort: Abort) -> pb.Abort:
    return pb.Abort(**abort._asdict())


def read_abort(message: pb.Abort) -> Abort:
    return Abort(message.nonce, tuple(message.request_ids))


def write_identity(identity: Identity) -> pb.Identity:
    return pb.Identity(**identity._asdict())


def read_identity(message: pb.Identity) -> Identity:
    identity = Identity(*(getattr(message, name) for name in Identity._fields))
    return identity._replace(fingerprint=dict(message.fingerprint), pids=tuple(message.pids))


def read_load(message: pb.Load) -> Load:
    load = Load(*(getattr(message, name) for name in Load._fields))
    return load._replace(ranks=tuple({name: getattr(rank, name) for name in _RANK_WORK} for rank in message.ranks))
