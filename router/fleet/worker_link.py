"""The router's stream to one worker: commands out, reports in, and reconnection."""

import asyncio
import logging
from typing import Any

import grpc

from common.net.links import LINK_ERRORS, Outbox, connect, describe, heard, until_one_ends
from common.protocol import wire
from common.protocol.job_codec import JobWriter, OutgoingJob
from common.protocol.jobs import Job
from common.protocol.ledger import Abort, Entry
from common.protocol.messages import Cancel, Control, ProtocolError
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Command, Peer
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import WorkerStub

_RETRY_S = 0.1
# The sender pauses this long for each command that it has just sent, so a flood of small jobs travels in batches.
_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.01
# Reports that a busy router has yet to read wait at the worker, which joins them. In gRPC's own buffers, which grow
# to megabytes, each step would stay a message, and cost every client a message too.
_NARROW_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 16 << 10)]
_Item = OutgoingJob | Cancel | Control | Entry | Abort

logger = logging.getLogger(__name__)


class Link:
    """One stream's state, without the socket."""

    def __init__(self, peer: Peer, dispatcher: Dispatcher, outbox: Outbox[_Item]) -> None:
        self.outbox, self._peer, self._dispatcher = outbox, peer, dispatcher
        self._jobs = JobWriter()

    def write_commands(self, batch: list[_Item]) -> pb.Commands:
        self._jobs.retain(self._peer.leases)
        entries = [wire.write_entry(each) for each in batch if isinstance(each, Entry)]
        return pb.Commands(
            entries=entries,
            holders=self._dispatcher.fleet.holders if entries else (),
            aborts=[wire.write_abort(each) for each in batch if isinstance(each, Abort)],
            jobs=[each.encode() for each in batch if isinstance(each, OutgoingJob)],
            cancels=[wire.write_cancel(each) for each in batch if isinstance(each, Cancel)],
            controls=[wire.write_control(each) for each in batch if isinstance(each, Control)],
        )

    def hear(self, report: pb.Report) -> None:
        peer, dispatcher = self._peer, self._dispatcher
        entries = list(map(wire.read_entry, report.entries))
        if report.HasField("identity"):
            dispatcher.worker_attached(peer, wire.read_identity(report.identity), self._queue, entries)
            if peer.problem:
                logger.error("Not using the %s worker at %s: %s", peer.role, peer.address, peer.problem)
        peer.load = wire.read_load(report.load)
        peer.acknowledged = report.acknowledged or peer.acknowledged
        for entry in entries if peer.member else ():
            dispatcher.fleet.learn(entry, peer)
        for table in report.fragments:
            for fragment in wire.read_fragments(table):
                dispatcher.on_fragment(fragment)
        for event in report.events:
            dispatcher.on_event(peer, wire.read_event(event))
        for abort in report.aborts if peer.member else ():
            dispatcher.hear_abort(wire.read_abort(abort), from_worker=True)
        dispatcher.place()

    def _queue(self, command: Command) -> None:
        item = self._jobs.prepare(command) if isinstance(command, Job) else command
        self.outbox.put(item, item.size_bytes)


async def keep_attached(peer: Peer, dispatcher: Dispatcher) -> None:
    while True:
        try:
            async with connect(peer.address, _NARROW_WINDOW) as channel:
                stream = WorkerStub(channel).Attach(wait_for_ready=True)
                link = Link(peer, dispatcher, Outbox())
                await until_one_ends(_send(stream, link), _listen(stream, link))
        except (*LINK_ERRORS, ProtocolError) as error:
            if peer.send:
                logger.warning("Lost the %s worker at %s: %s", peer.role, peer.address, describe(error))
                dispatcher.worker_lost(peer, describe(error))
                dispatcher.place()
            elif isinstance(error, grpc.aio.AioRpcError):  # a refusal, such as of our secret
                peer.problem = describe(error)
        await asyncio.sleep(_RETRY_S)


async def _send(stream: Any, link: Link) -> None:
    while True:
        batch = await link.outbox.take()
        await stream.write(link.write_commands(batch))
        await asyncio.sleep(min(_PAUSE_S * len(batch), _LONGEST_PAUSE_S))


async def _listen(stream: Any, link: Link) -> None:
    async for report in heard(stream):
        link.hear(report)
