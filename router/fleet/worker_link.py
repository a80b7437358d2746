"""The router's stream to one worker: commands out, reports in, and reconnection."""

import asyncio
import logging
from typing import Any

import grpc

from common.net.links import LINK_ERRORS, Outbox, connect, describe, heard, until_one_ends
from common.protocol import wire
from common.protocol.jobs import Job
from common.protocol.messages import Cancel, ProtocolError
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Command, FlushCache, Peer
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import WorkerStub

_RETRY_S = 0.1
# After a message, for each of its commands. A flood of small jobs then makes few messages and few, full steps.
_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.01
logger = logging.getLogger(__name__)


async def keep_attached(peer: Peer, dispatcher: Dispatcher) -> None:
    while True:
        try:
            async with connect(peer.address) as channel:
                stream = WorkerStub(channel).Attach(wait_for_ready=True)
                outbox: Outbox[Command] = Outbox()
                await until_one_ends(_send(stream, outbox), _listen(stream, outbox, peer, dispatcher))
        except (*LINK_ERRORS, ProtocolError) as error:
            if peer.send:
                logger.warning("Lost the %s worker at %s: %s", peer.role, peer.address, describe(error))
                dispatcher.worker_lost(peer, describe(error))
                dispatcher.place()
            elif isinstance(error, grpc.aio.AioRpcError):  # a refusal, such as of our secret
                peer.problem = describe(error)
        await asyncio.sleep(_RETRY_S)


async def _send(stream: Any, outbox: Outbox[Command]) -> None:
    while True:
        commands = await outbox.take()
        await stream.write(
            pb.Commands(
                jobs=[wire.write_job(job) for job in commands if isinstance(job, Job)],
                cancels=[wire.write_cancel(cancel) for cancel in commands if isinstance(cancel, Cancel)],
                flush_cache=any(isinstance(command, FlushCache) for command in commands),
            )
        )
        await asyncio.sleep(min(_PAUSE_S * len(commands), _LONGEST_PAUSE_S))


async def _listen(stream: Any, outbox: Outbox[Command], peer: Peer, dispatcher: Dispatcher) -> None:
    def send(command: Command) -> None:
        outbox.put(command, command.size_bytes if isinstance(command, Job) else 64)

    async for report in heard(stream):
        if report.HasField("identity"):
            dispatcher.worker_attached(peer, wire.read_identity(report.identity), send)
            if peer.problem:
                logger.error("Not using the %s worker at %s: %s", peer.role, peer.address, peer.problem)
        peer.load = wire.read_load(report.load)
        for fragment in report.fragments:
            dispatcher.on_fragment(wire.read_fragment(fragment))
        for event in report.events:
            dispatcher.on_event(peer, wire.read_event(event))
        dispatcher.place()
