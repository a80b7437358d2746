"""Ships a rank's fragments and KV to their destinations while the next chunk computes."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from common.engine.transfer.staging import StagingBuffer
from common.net.links import LINK_ERRORS, Outbox, connect, describe, heard, until_one_ends
from common.net.timeouts import AwakeTimeout
from common.protocol import wire
from common.protocol.messages import Event, Fragment, KvFrame, Outcome, Staged
from prefill_worker.kv_export import frames_of
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import IntakeStub
from splitfill._launch.child import SILENCE_LIMIT_S

# A lost peer may still read the staged frames that it never acknowledged. After this long, every router has
# heard that they were not delivered, or has given up on this group, so nothing made from them is accepted.
QUARANTINE_S = 3 * SILENCE_LIMIT_S


class Shipper:
    """Calls `on_change` when it has new faults or counts, and when a congested destination has caught up."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.faults: list[Event] = []
        # KV that went as bytes, and not through the staging buffer.
        self.kv_grpc_bytes = 0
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
            self._links[key] = _Link(destination, self._on_change, self._count)
            task = asyncio.create_task(self._keep(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._links[key].put(item)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _count(self, nbytes: int) -> None:
        self.kv_grpc_bytes += nbytes

    async def _keep(self, key: tuple[str, bool]) -> None:
        link = self._links[key]
        try:
            async with connect(key[0]) as channel:
                stream = IntakeStub(channel).Deliver()
                await until_one_ends(link.send(stream), link.hear_receipts(stream))
        except LINK_ERRORS as error:
            message = f"Prefill cannot ship to {key[0]}: {describe(error)}."
            leases = {item.lease for item in link.unconfirmed()}
            self.faults += [Event(lease, Outcome.UNDELIVERED, message=message) for lease in leases]
        finally:
            link.end()
            del self._links[key]
            self._on_change()
        if staged := _staged(link.unconfirmed()):
            with suppress(TimeoutError):
                async with AwakeTimeout(QUARANTINE_S):
                    await asyncio.Future()
            _release(staged)


class _Link:
    def __init__(self, destination: str, on_change: Callable[[], None], count: Callable[[int], None]) -> None:
        self.outbox: Outbox[Fragment | KvFrame] = Outbox(on_change)
        self._destination, self._on_change, self._count = destination, on_change, count
        self._unreceipted: deque[list[Fragment | KvFrame]] = deque()
        # The staging buffer, once it has been offered, and the peer's answer.
        self._offered: StagingBuffer | None = None
        self._mapped: asyncio.Future[bool] = asyncio.Future()

    def put(self, item: Fragment | KvFrame) -> None:
        if isinstance(item, KvFrame):
            self._count(nbytes := 0 if isinstance(item.data, Staged) else item.data.nbytes)
            self.outbox.put(item, nbytes + 64)
        else:
            for piece in item.pieces():
                self.outbox.put(piece, piece.size_bytes)

    def unconfirmed(self) -> list[Fragment | KvFrame]:
        return [item for items in (*self._unreceipted, self.outbox.unsent()) for item in items]

    async def send(self, stream: Any) -> None:
        while True:
            items = await self.outbox.take()
            self._unreceipted.append(items)
            if (staged := _staged(items)) and not await self._peer_maps(stream, staged[0].data.buffer):
                await self._requeue_as_bytes(items)
            await stream.write(
                pb.Delivery(
                    fragments=wire.write_fragments(items),
                    frames=[wire.write_frame(item) for item in items if isinstance(item, KvFrame)],
                )
            )

    async def hear_receipts(self, stream: Any) -> None:
        async for receipt in heard(stream):
            if receipt.HasField("mapped"):
                self._mapped.set_result(receipt.mapped)
            else:
                _release(_staged(self._unreceipted.popleft()))

    def end(self) -> None:
        if self._offered:  # whoever listens there next may be able to map it
            self._offered.refused_by.discard(self._destination)

    async def _peer_maps(self, stream: Any, buffer: StagingBuffer) -> bool:
        if not self._offered:
            self._offered = buffer
            await stream.write(pb.Delivery(offer=pb.StagingOffer(**buffer.offer._asdict())))
            if not await self._mapped:
                buffer.refused_by.add(self._destination)
        return self._mapped.result()

    async def _requeue_as_bytes(self, items: list[Fragment | KvFrame]) -> None:
        for frame in _staged(items):
            words = await asyncio.to_thread(frame.data.buffer.download, frame.data)
            items[:] = [item for item in items if item is not frame]
            _release([frame])
            for piece in frames_of(frame, words):
                self.put(piece)
        self._on_change()


def _staged(items: Iterable[Fragment | KvFrame]) -> list[KvFrame]:
    return [item for item in items if isinstance(item, KvFrame) and isinstance(item.data, Staged)]


def _release(frames: Iterable[KvFrame]) -> None:
    for frame in frames:
        frame.data.buffer.release(frame.data)
