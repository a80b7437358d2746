"""The receiving end of prefill's shipments, in routers and decode ranks alike."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from common.net.links import LINK_ERRORS, heard
from common.protocol import wire
from common.protocol.jobs import Lease
from common.protocol.messages import Fragment, KvFrame, ProtocolError, Staged, StagingOffer
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import IntakeServicer

# A delivery can hold tens of thousands. After this many, the event loop gets a turn.
_FRAGMENTS_PER_TURN = 256


class Staging(Protocol):
    """Reads from senders' staging buffers. A mapping has `nbytes`, and is opaque otherwise."""

    async def map(self, offer: StagingOffer) -> Any | None: ...
    async def fetch(self, memory: Any, region: Staged) -> Any: ...
    def unmap(self, memory: Any) -> None: ...


class Intake(IntakeServicer):
    """A malformed item fails the leases that it names, and no others."""

    def __init__(
        self,
        receive: Callable[[Fragment | KvFrame], None],
        fail: Callable[[Lease, str], None],
        staging: Staging | None = None,
    ) -> None:
        self._receive, self._fail, self._staging = receive, fail, staging

    async def Deliver(self, _: Any, context: Any) -> None:  # type: ignore[override]
        memory = None
        try:
            async for delivery in heard(context):
                if delivery.HasField("offer"):
                    if self._staging and not memory:
                        memory = await self._staging.map(StagingOffer(delivery.offer.handle, delivery.offer.token))
                    await context.write(pb.Receipt(mapped=memory is not None))
                    continue
                for count, fragment in enumerate(self._fragments(delivery.fragments), 1):
                    self._receive(fragment)
                    if count % _FRAGMENTS_PER_TURN == 0:
                        await asyncio.sleep(0)
                await self._take_frames(self._frames(delivery.frames), memory)
                await context.write(pb.Receipt())
        except LINK_ERRORS:
            pass  # the sender reports what was lost
        finally:
            if self._staging and memory:
                self._staging.unmap(memory)

    def _fragments(self, tables: Iterable[pb.Fragments]) -> Iterator[Fragment]:
        for table in tables:
            try:
                yield from wire.read_fragments(table)
            except ProtocolError as error:
                for lease in wire.read_leases(table):
                    self._fail(lease, str(error))

    def _frames(self, messages: Iterable[pb.KvFrame]) -> Iterator[KvFrame]:
        for message in messages:
            try:
                yield wire.read_frame(message)
            except ProtocolError as error:
                self._fail(wire.read_lease(message.lease), str(error))

    async def _take_frames(self, frames: Iterable[KvFrame], memory: Any | None) -> None:
        for frame in frames:
            if not isinstance(frame.data, Staged):
                self._receive(frame)
            elif self._staging and memory and 0 < frame.data.nbytes <= memory.nbytes - frame.data.offset:
                # One by one, since a step must write the first to make room for the last.
                self._receive(frame._replace(data=await self._staging.fetch(memory, frame.data)))
            else:
                self._fail(frame.lease, "A KV frame lies outside its sender's staging buffer.")
