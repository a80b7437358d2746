"""A trainer's broadcast. It comes in buckets, which are gathered here until they make a whole model."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc

from common.net.bundles import Bundle, BundleWriter, Item
from common.net.links import LINK_ERRORS, describe
from router.fleet.placement import Fleet
from router.updates import chores, uploads
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import BroadcastsStub
from splitfill.errors import InvalidRequestError, SplitfillError, UnavailableError


@dataclass
class _Gathered:
    version: str
    # The first tensor's name, even if its bucket failed. When it comes again, another broadcast has begun.
    first: str
    writer: BundleWriter = field(default_factory=BundleWriter)
    # The model's tensors that have come, how many it has, and halves of quantised ones.
    filled: set[str] = field(default_factory=set)
    total: int = 0
    unpaired: list[Item] = field(default_factory=list)
    # Why a bucket is missing.
    fault: str = ""

    @property
    def progress(self) -> str:
        return f"{len(self.filled)} of the model's {self.total or 'many'} tensors"


class Broadcasts:
    def __init__(self, fleet: Fleet, apply: Callable[[Bundle, str], Awaitable[str]]) -> None:
        self._fleet, self._apply = fleet, apply
        self._gathered: _Gathered | None = None
        # The last broadcast's version and names, if it was applied before its trainer said that it had ended.
        self._applied: tuple[str, set[str]] | None = None
        self._lock = asyncio.Lock()

    async def join(self, group: pb.TrainerGroup) -> None:
        await self.leave(group.name)
        peer = min(await chores.members(self._fleet), key=lambda peer: peer.role != "prefill")
        try:
            chores.accepted(await chores.call(peer, lambda channel: BroadcastsStub(channel).Join(group)))
        except LINK_ERRORS as error:
            raise UnavailableError(f"Could not join the group: {describe(error)}. Make a new one.") from None

    async def leave(self, name: str) -> None:
        for peer in await chores.members(self._fleet):
            with suppress(*LINK_ERRORS):
                await chores.call(peer, lambda channel: BroadcastsStub(channel).Leave(pb.TrainerGroup(name=name)))

    async def receive(self, group: str, bucket: list[Item], version: str) -> str:
        """A bad bucket is received too, or the trainer would wait for ever. Returns what came of it."""
        async with self._lock:
            late = self._is_late(bucket, version)
            if late and not self._gathered:
                return await self._receive_late(group, bucket, version)
            if self._applied and not late:
                self._gathered = self._applied = None
            gathered = self._gathered
            if not gathered or gathered.version != version or gathered.first == bucket[0].name:
                gathered = self._gathered = _Gathered(version, bucket[0].name)
            before = len(gathered.writer.items)
            try:
                await self._take(group, bucket, gathered.writer)
                await self._survey([*gathered.unpaired, *bucket], gathered)
            except SplitfillError as error:
                gathered.fault = str(error)
                del gathered.writer.items[before:]
                raise
            if len(gathered.filled) < gathered.total:
                return f"Holding {gathered.progress}. They are applied with the last, or at /end_weight_update."
            served = await self._commit(gathered)
            self._applied = version, {item.name for item in gathered.writer.items}
            return f"Serving version {served}."

    async def finish(self) -> None:
        """The trainer says that what it has sent is all that changes."""
        async with self._lock:
            self._applied = None
            if gathered := self._gathered:
                if gathered.fault:
                    self._gathered = None
                    raise InvalidRequestError(f"The update is dropped, since a part of it failed: {gathered.fault}")
                await self._commit(gathered)

    async def abandon(self) -> str | None:
        """Drops what has been gathered, and says so unless it only repeats the version that is served."""
        async with self._lock:
            gathered, self._gathered, self._applied = self._gathered, None, None
        if not gathered or not gathered.filled or gathered.version == self._fleet.ledger.weights.version != "":
            return None
        remedy = gathered.fault or "Send all buckets to one router, and call /end_weight_update if only some change."
        return f"The broadcast had brought only {gathered.progress}, and is dropped. {remedy}"

    def _is_late(self, bucket: list[Item], version: str) -> bool:
        """Whether it belongs to the broadcast that has just been applied."""
        if not self._applied:
            return False
        applied_version, names = self._applied
        return applied_version == version and names.isdisjoint(item.name for item in bucket)

    async def _receive_late(self, group: str, bucket: list[Item], version: str) -> str:
        """The model was whole without this bucket, so it has a tied head, unused tensors or the layer for drafts."""
        gathered = _Gathered(version, "")
        await self._take(group, bucket, gathered.writer)
        if not await self._survey(bucket, gathered):
            return "The model already has these tensors."
        self._gathered = gathered
        return "Holding the layer for multi-token prediction. It is applied at /end_weight_update."

    async def _commit(self, gathered: _Gathered) -> str:
        self._gathered = None
        return await self._apply(await asyncio.to_thread(gathered.writer.finish), gathered.version)

    async def _survey(self, items: list[Item], gathered: _Gathered) -> bool:
        """Asks a worker which tensors these fill. Returns whether any is of the layer for multi-token prediction."""
        verdict = await chores.ask(self._fleet, pb.Chore(kind=pb.Chore.SURVEY, tensors=_headers(items)), everyone=False)
        gathered.filled.update(verdict.filled)
        gathered.total, gathered.unpaired = verdict.total, [each for each in items if each.name in verdict.unpaired]
        return verdict.drafts

    async def _take(self, group: str, bucket: list[Item], writer: BundleWriter) -> None:
        """From whichever worker is in the group, since another router may have chosen it."""

        async def take(channel: Any) -> None:
            stream = BroadcastsStub(channel).Receive(pb.Bucket(group=group, tensors=_headers(bucket)))
            pieces = _data(stream)
            for item in bucket:
                await uploads.receive(writer, item, pieces)
            await anext(pieces, None)  # a call that is cut before its end breaks up the group

        before = len(writer.items)
        for peer in await chores.members(self._fleet):
            try:
                return await chores.call(peer, take)
            except LINK_ERRORS as error:
                del writer.items[before:]
                if not (isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.NOT_FOUND):
                    raise UnavailableError(f"The broadcast broke off: {describe(error)}. Make a new group.") from None
        raise InvalidRequestError(
            f"The server is in no group {group[:100]!r}, or the worker that was has restarted. "
            "Call /init_weights_update_group."
        )


async def _data(stream: AsyncIterator[pb.BundlePiece]) -> AsyncIterator[bytes]:
    async for piece in stream:
        if piece.data:
            yield piece.data


def _headers(items: list[Item]) -> list[pb.TensorHeader]:
    return [pb.TensorHeader(name=item.name, dtype=item.dtype, shape=item.shape) for item in items]
