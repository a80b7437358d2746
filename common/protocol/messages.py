"""What services send each other beside jobs, as plain data. A result names its address, never a batch slot."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from common.protocol.jobs import Lease
from common.protocol.masks import masks_of
from common.protocol.records import Columns, Records

# Bulk data travels in pieces of at most this size; gRPC slows down badly on larger messages.
FRAME_BYTES = (1 << 20) - 4096
# The most that a message's numbers and framing take on the wire, beside its text and arrays.
_HEADER_BYTES = 64
VERSIONS = 1 << 64
# The part of a fingerprint that only a worker can know.
WORKER_FIELDS = ("weights", "dtype", "kv_layout", "same_bits", "model_impl")


class ProtocolError(Exception):
    """A peer sent something malformed, or at odds with the job."""


class Fragment(NamedTuple):
    lease: Lease
    choice: int
    positions: range
    columns: Columns
    records: Records
    # The weights that made it, as a decode worker names them once they have been updated. Otherwise, its job's.
    version: str = ""

    @property
    def size_bytes(self) -> int:
        mask_bytes = sum(map(len, masks_of(self.records))) if self.columns.mask else 0
        return _HEADER_BYTES + len(self.lease.request) + self.records.nbytes + 4 * len(self.version) + mask_bytes

    def pieces(self) -> Iterator["Fragment"]:
        rows = 1 if self.columns.mask else max(1, FRAME_BYTES // self.records.itemsize)
        if len(self.positions) <= rows:
            yield self
            return
        for first in range(0, len(self.positions), rows):
            piece = slice(first, first + rows)
            yield self._replace(positions=self.positions[piece], records=self.records[piece])


class StagingOffer(NamedTuple):
    """How a process of the same machine maps a sender's staging buffer, and what that buffer begins with."""

    handle: bytes
    token: bytes


class Staged(NamedTuple):
    """Bytes that lie in the sender's staging buffer."""

    offset: int
    nbytes: int
    # The buffer, on the sender's side only.
    buffer: Any = None


class KvFrame(NamedTuple):
    lease: Lease
    positions: range
    layers: range
    # Bytes, opaque to all but the pools: for each position, the rows of those layers end to end.
    # An array, a tensor on the receiver's device, Staged, or what stands for them at a decode leader.
    data: Any
    # `layers` are counted within this stack of the model's StateLayout. In the recurrent one, `positions` are heads.
    stack: int = 0


class Outcome(IntEnum):
    RESERVED = 1  # decode holds pages for the job, so prefill may ship to it
    ADMITTED = 2  # prefill has started on the job
    FILLED = 3  # decode has all that prefill ships
    DONE = 4  # the worker has sent all that it will
    RETRACTED = 5  # decode took back the pages of a choice, or of the whole lease
    UNDELIVERED = 6  # prefill lost its link to the destination
    FAILED = 7  # the request is at fault, and another attempt would fare no better
    OUTDATED = 8  # the worker has dropped the job, since its weights or its adapter have been replaced


class Event(NamedTuple):
    lease: Lease
    outcome: Outcome
    choice: int | None = None
    message: str = ""
    # With RESERVED and ADMITTED: what the worker's cache had.
    cached_tokens: int = 0
    # With FILLED: the KV that arrived.
    kv_bytes: int = 0
    # With RESERVED: where the rank that owns the request takes its KV, unless that is rank 0.
    intake: str = ""
    # With FILLED: the KV that did not have to travel.
    kv_saved_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return _HEADER_BYTES + len(self.lease.request) + len(self.message.encode()) + len(self.intake)


class Cancel(NamedTuple):
    lease: Lease
    # None: the whole lease.
    choice: int | None = None

    @property
    def size_bytes(self) -> int:
        return _HEADER_BYTES + len(self.lease.request)


class Action(IntEnum):
    """What a control asks for. Doing one twice must be harmless, and a later one must make up for an earlier."""

    FLUSH_CACHE = 1


class Control(NamedTuple):
    """A router's command to every worker, present or future. Each acknowledges it by its number."""

    issuer: str
    number: int
    action: Action

    @property
    def size_bytes(self) -> int:
        return _HEADER_BYTES + len(self.issuer)


class Identity(NamedTuple):
    """What a worker says of itself when a peer connects."""

    fingerprint: dict[str, str]
    kv_pages: int
    page_tokens: int
    prefill_tokens: int = 1
    kv_bytes_per_token: int = 0
    pids: tuple[int, ...] = ()
    state_pages: int = 0
    # What the divided weights of this rank add to the version of its group's.
    weights_share: int = 0

    @property
    def kv_tokens(self) -> int:
        return self.kv_pages * self.page_tokens


def weight_version(checksums: Sequence[int]) -> str:
    return f"{sum(checksums) % VERSIONS:016x}"


def first_difference(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """Names a field in which two fingerprints differ."""
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            return f"{name} differs ({ours.get(name, 'unset')} and {theirs.get(name, 'unset')})"
    return None


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_pages_used: int = 0
    kv_pages_cached: int = 0
    progress: int = 0
    draining: bool = False
    # For each rank of a prefill group, the fields of a RankWork.
    ranks: tuple[dict[str, float], ...] = ()
    update_error: str = ""
    failed_stamp: int = 0
    # Since the worker started: the drafts that it ran, and those that stood.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


def not_finite(lease: Lease, position: int) -> Event:
    message = (
        f"The model computed NaN or infinity at or before position {position}. "
        "Check the weights; in float16, try --dtype bfloat16."
    )
    return Event(lease, Outcome.FAILED, message=message)
