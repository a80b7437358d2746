"""What a worker gives its group: one rank's way to run plans."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

import torch

from common.group.collectives import Collectives
from common.group.thread import ModelThread
from common.group.updates import LiveModel, RankUpdates
from common.protocol.messages import Event, Fragment, Identity
from splitfill._internal import group_pb2 as pb

Plan = TypeVar("Plan")
# What a step gives the leader's scheduler.
Results = list[Fragment | Event]
WARMED_UP_DEVICES = ("cuda",)


class PlanCodec(Protocol[Plan]):
    """One end of a stream of plans. It may leave out what earlier plans have said."""

    def write(self, plan: Plan) -> bytes: ...
    def read(self, data: bytes) -> Plan: ...


class Rank(ABC, Generic[Plan]):
    def __init__(
        self,
        thread: ModelThread,
        codec: PlanCodec[Plan],
        ranks: int,
        identity: Identity,
        flags: Mapping[str, object],
        device: torch.device,
        card_id: str,
        live: LiveModel,
    ) -> None:
        """`flags` are the settings that all `ranks` must share, beside the fingerprint."""
        self.thread, self.codec, self.ranks, self.device, self.card_id = thread, codec, ranks, device, card_id
        self.identity, self._flags = identity, {**flags, "--device": device.type}
        self.updates = RankUpdates(thread, live)
        # The group replaces this. The rank calls it when its status has news.
        self.on_status: Callable[[], None] = lambda: None

    def start(self, peers: Collectives | None) -> None:
        """The group has met. A rank that is alone has no peers."""

    async def get_ready(self) -> None:
        """After `start`, on all ranks together. A card would otherwise compile its kernels while requests wait."""
        if self.device.type in WARMED_UP_DEVICES:
            await self.thread.call(self.warm_up)

    @abstractmethod
    def warm_up(self) -> None:
        """Runs dummy steps, whose results nobody reads."""

    @abstractmethod
    def launch(self, plan: Plan) -> asyncio.Future[Results]:
        """Plans run, and end, in the order of these calls."""

    def orders(self, plan: Plan) -> list[bytes]:
        """What the leader sends each of the other ranks."""
        return [self.codec.write(plan)] * (self.ranks - 1)

    def status(self) -> pb.RankStatus:
        return pb.RankStatus()

    def close(self) -> None:
        """The group has ended."""

    def presented(self) -> Identity:
        """What the ranks compare before they work together."""
        flags = {flag: str(value) for flag, value in self._flags.items()}
        return self.identity._replace(fingerprint=self.identity.fingerprint | flags)
