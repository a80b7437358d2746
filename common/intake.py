"""The receiving end of prefill's shipments, in routers and decode workers alike."""

from collections.abc import Callable
from typing import Any

from common import wire
from common.jobs import Lease
from common.links import LINK_ERRORS, heard
from common.messages import Fragment, KvFrame, ProtocolError
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import IntakeServicer


class Intake(IntakeServicer):
    """A malformed item fails the lease that it names, and no other."""

    def __init__(self, receive: Callable[[Fragment | KvFrame], None], fail: Callable[[Lease, str], None]) -> None:
        self._receive, self._fail = receive, fail

    async def Deliver(self, _: Any, context: Any) -> None:  # type: ignore[override]
        try:
            async for delivery in heard(context):
                for fragment in delivery.fragments:
                    self._accept(wire.read_fragment, fragment)
                for frame in delivery.frames:
                    self._accept(wire.read_frame, frame)
                await context.write(pb.Receipt())
        except LINK_ERRORS:
            pass  # the sender reports what was lost

    def _accept(self, read: Callable[[Any], Fragment | KvFrame], message: pb.Fragment | pb.KvFrame) -> None:
        try:
            item = read(message)
        except ProtocolError as error:
            self._fail(wire.read_lease(message.lease), str(error))
        else:
            self._receive(item)
