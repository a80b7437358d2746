"""A worker's side of its streams to routers, without the sockets: commands in, reports out."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Protocol

from common.net.links import Outbox
from common.protocol import wire
from common.protocol.job_codec import JobReader
from common.protocol.jobs import Job
from common.protocol.messages import Action, Cancel, Control, Event, Fragment, Load
from splitfill._internal import cluster_pb2 as pb

# A control in an outbox acknowledges that control.
Item = Event | Fragment | Control
# A control that is older than this many is carried out again if its router repeats it, which does no harm.
_REMEMBERED_CONTROLS = 1024


class Obeying(Protocol):
    def add(self, job: Job) -> None: ...
    def cancel(self, cancel: Cancel) -> None: ...
    def drop_owner(self, owner: int) -> None: ...
    def flush_cache(self) -> None: ...


class Routers:
    """Each stream has a number, the `owner` of its jobs. Calls `wake` when the scheduler may have more to plan."""

    def __init__(
        self, wake: Callable[[], None], new_outbox: Callable[[Callable[[], None]], Outbox[Item]] = Outbox
    ) -> None:
        self.outboxes: dict[int, Outbox[Item]] = {}
        self._wake, self._new_outbox = wake, new_outbox
        self._readers: dict[int, JobReader] = {}
        self._owners = itertools.count(1)
        self._carried_out: deque[Control] = deque(maxlen=_REMEMBERED_CONTROLS)

    def attach(self) -> int:
        owner = next(self._owners)
        self.outboxes[owner], self._readers[owner] = self._new_outbox(self._wake), JobReader()
        return owner

    def detach(self, owner: int, scheduler: Obeying) -> None:
        del self.outboxes[owner], self._readers[owner]
        scheduler.drop_owner(owner)
        self._wake()

    def obey(self, owner: int, commands: pb.Commands, scheduler: Obeying) -> None:
        for control in map(wire.read_control, commands.controls):
            if control not in self._carried_out:  # a router repeats its controls on every new stream
                _carry_out(control, scheduler)
                self._carried_out.append(control)
            self.outboxes[owner].put(control, control.size_bytes)
        for job in commands.jobs:
            scheduler.add(self._readers[owner].read(job, owner))
        for cancel in commands.cancels:
            scheduler.cancel(wire.read_cancel(cancel))
        if commands.ListFields():
            self._wake()

    def emit(self, job: Job, item: Event | Fragment) -> None:
        if outbox := self.outboxes.get(job.owner):
            for piece in (item,) if isinstance(item, Event) else item.pieces():
                outbox.put(piece, piece.size_bytes)

    def congested(self, job: Job) -> bool:
        outbox = self.outboxes.get(job.owner)
        return outbox is not None and outbox.congested

    def tell_all(self, event: Event) -> None:
        """For a lease that the scheduler may have forgotten. Routers ignore each other's leases."""
        for outbox in self.outboxes.values():
            outbox.put(event, event.size_bytes)


def write_report(items: list[Item], load: Load) -> pb.Report:
    return pb.Report(
        load=pb.Load(**load._asdict()),
        fragments=[wire.write_fragment(item) for item in items if isinstance(item, Fragment)],
        events=[wire.write_event(item) for item in items if isinstance(item, Event)],
        acknowledged=max((item.number for item in items if isinstance(item, Control)), default=0),
    )


def _carry_out(control: Control, scheduler: Obeying) -> None:
    match control.action:
        case Action.FLUSH_CACHE:
            scheduler.flush_cache()
