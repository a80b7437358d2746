"""Ships a rank's fragments and KV to their destinations while the next chunk computes."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from common import wire
from common.jobs import Lease
from common.links import LINK_ERRORS, Outbox, connect, describe, heard, until_one_ends
from common.messages import Event, Fragment, KvFrame, Outcome
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import IntakeStub


class Shipper:
    """Calls `on_change` when it has new faults, and when a congested destination has caught up."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.faults: list[Event] = []
        self._on_change = on_change
        # By destination, and by whether the link carries KV.
        self._links: dict[tuple[str, bool], _Link] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def congested(self) -> set[str]:
        return {destination for (destination, _), link in self._links.items() if link.outbox.congested}

    def ship(self, destination: str, item: Fragment | KvFrame) -> None:
        key = (destination, isinstance(item, KvFrame))
        if key not in self._links:
            self._links[key] = _Link(self._on_change)
            task = asyncio.create_task(self._keep(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        outbox = self._links[key].outbox
        if isinstance(item, KvFrame):
            outbox.put(item, item.data.nbytes + 64)
        else:
            for piece in item.pieces():
                outbox.put(piece, piece.records.nbytes + 64)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _keep(self, key: tuple[str, bool]) -> None:
        link = self._links[key]
        try:
            async with connect(key[0]) as channel:
                stream = IntakeStub(channel).Deliver()
                await until_one_ends(link.send(stream), link.hear_receipts(stream))
        except LINK_ERRORS as error:
            message = f"Prefill cannot ship to {key[0]}: {describe(error)}."
            self.faults += [Event(lease, Outcome.UNDELIVERED, message=message) for lease in link.unconfirmed()]
        finally:
            del self._links[key]
            self._on_change()


class _Link:
    def __init__(self, on_relief: Callable[[], None]) -> None:
        self.outbox: Outbox[Fragment | KvFrame] = Outbox()
        self._on_relief = on_relief
        self._unreceipted: deque[list[Fragment | KvFrame]] = deque()

    def unconfirmed(self) -> set[Lease]:
        return {item.lease for items in (*self._unreceipted, self.outbox.unsent()) for item in items}

    async def send(self, stream: Any) -> None:
        while True:
            was_congested = self.outbox.congested
            items = await self.outbox.take()
            if was_congested and not self.outbox.congested:
                self._on_relief()
            self._unreceipted.append(items)
            await stream.write(
                pb.Delivery(
                    fragments=[wire.write_fragment(item) for item in items if isinstance(item, Fragment)],
                    frames=[wire.write_frame(item) for item in items if isinstance(item, KvFrame)],
                )
            )

    async def hear_receipts(self, stream: Any) -> None:
        async for _ in heard(stream):
            self._unreceipted.popleft()
