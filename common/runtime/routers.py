"""A worker's side of its streams to routers, without the sockets: commands in, reports out."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from common.net.links import Outbox
from common.protocol import wire
from common.protocol.job_codec import JobReader
from common.protocol.jobs import Job
from common.protocol.ledger import WEIGHTS, Abort, Entry, Ledger
from common.protocol.messages import FRAME_BYTES, Action, Cancel, Control, Event, Fragment, Identity, Load, Outcome
from splitfill._internal import cluster_pb2 as pb

# What a worker sends a router. A control is its own acknowledgement, and an entry says that it has been applied.
Outgoing = Event | Fragment | Control | Entry | Abort
# A control that is older than this many is carried out again if its router repeats it, which does no harm.
_REMEMBERED_CONTROLS = 1024


class JobQueue(Protocol):
    """The part of a scheduler that routers command."""

    def add(self, job: Job) -> None: ...
    def cancel(self, cancel: Cancel) -> None: ...
    def drop_owner(self, owner: int) -> None: ...
    def flush_cache(self) -> None: ...

    def jobs(self) -> list[tuple[Job, bool]]:
        """All that it has, each with whether it has begun to give output."""
        ...


class Routers:
    """Each stream has a number, the `owner` of its jobs. Calls `wake` when the scheduler may have more to plan."""

    def __init__(
        self, wake: Callable[[], None], new_outbox: Callable[[Callable[[], None]], Outbox[Outgoing]] = Outbox
    ) -> None:
        self.outboxes: dict[int, Outbox[Outgoing]] = {}
        self._wake, self._new_outbox = wake, new_outbox
        self._readers: dict[int, JobReader] = {}
        self._owners = itertools.count(1)
        self._carried_out: deque[Control] = deque(maxlen=_REMEMBERED_CONTROLS)
        # The entries that the worker has applied, the newer ones that it has been sent, and where their bundles are.
        self.ledger = Ledger()
        self.owed: dict[str, Entry] = {}
        self.holders: Sequence[str] = ()

    def attach(self) -> int:
        owner = next(self._owners)
        self.outboxes[owner], self._readers[owner] = self._new_outbox(self._wake), JobReader()
        return owner

    def hello(self, identity: Identity) -> pb.Report:
        """A stream's first message."""
        entries = map(wire.write_entry, self.ledger.entries.values())
        return pb.Report(identity=wire.write_identity(identity), entries=entries)

    def detach(self, owner: int, scheduler: JobQueue) -> None:
        del self.outboxes[owner], self._readers[owner]
        scheduler.drop_owner(owner)
        self._wake()

    def obey(self, owner: int, commands: pb.Commands, scheduler: JobQueue) -> None:
        for control in map(wire.read_control, commands.controls):
            if control not in self._carried_out:  # a router repeats its controls on every new stream
                _carry_out(control, scheduler)
                self._carried_out.append(control)
            self.outboxes[owner].put(control, control.size_bytes)
        for entry in map(wire.read_entry, commands.entries):
            self.holders = list(commands.holders)
            if entry > self.owed.get(entry.key, self.ledger[entry.key]):
                self.owed[entry.key] = entry
        for abort in commands.aborts:
            self.tell_all(wire.read_abort(abort))
        for message in commands.jobs:
            if self._is_outdated(job := self._readers[owner].read(message, owner)):
                self.emit(job, Event(job.lease, Outcome.OUTDATED))
            else:
                scheduler.add(job)
        for cancel in commands.cancels:
            scheduler.cancel(wire.read_cancel(cancel))
        if commands.ListFields():
            self._wake()

    def applied(self, entry: Entry, scheduler: JobQueue) -> None:
        """The ranks have loaded it, and no step is in flight. Routers reopen the jobs that it has outdated."""
        if self.owed.get(entry.key) == entry:
            del self.owed[entry.key]
        replaced = self.ledger[entry.key].bundle not in ("", entry.bundle)
        new_weights = entry.key == WEIGHTS and entry.value != self.ledger.weights.value
        self.ledger.merge(entry)
        self.tell_all(entry)
        if new_weights:
            scheduler.flush_cache()
        for job, has_output in scheduler.jobs() if new_weights or replaced else ():
            if not self.ledger.has_adapter_of(job) or (new_weights and not (entry.keeps_kv and has_output)):
                scheduler.cancel(Cancel(job.lease))
                self.emit(job, Event(job.lease, Outcome.OUTDATED))
        self._wake()

    def emit(self, job: Job, item: Event | Fragment) -> None:
        if outbox := self.outboxes.get(job.owner):
            if self.ledger.weights.version and isinstance(item, Fragment):
                item = item._replace(version=self.ledger.weights.version)
            if (size := item.size_bytes) <= FRAME_BYTES or isinstance(item, Event):
                outbox.put(item, size)
            else:
                for piece in item.pieces():
                    outbox.put(piece, piece.size_bytes)

    def congested(self, job: Job) -> bool:
        outbox = self.outboxes.get(job.owner)
        return outbox is not None and outbox.congested

    def tell_all(self, item: Event | Entry | Abort) -> None:
        """An event goes this way if the scheduler no longer knows its router. The others ignore its lease."""
        for outbox in self.outboxes.values():
            outbox.put(item, item.size_bytes)

    def _is_outdated(self, job: Job) -> bool:
        return job.weights != self.ledger.weights.value or not self.ledger.has_adapter_of(job)


def write_report(items: list[Outgoing], load: Load) -> pb.Report:
    return pb.Report(
        load=pb.Load(**load._asdict()),
        fragments=wire.write_fragments(items),
        events=[wire.write_event(item) for item in items if isinstance(item, Event)],
        acknowledged=max((item.number for item in items if isinstance(item, Control)), default=0),
        entries=[wire.write_entry(item) for item in items if isinstance(item, Entry)],
        aborts=[wire.write_abort(item) for item in items if isinstance(item, Abort)],
    )


def _carry_out(control: Control, scheduler: JobQueue) -> None:
    match control.action:
        case Action.FLUSH_CACHE:
            scheduler.flush_cache()
