"""Calls to workers beside their streams, which end when the worker is lost."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from common.net.links import LINK_ERRORS, connect
from common.net.timeouts import AwakeTimeout
from router.fleet.dispatch import WORKER_WAIT_S
from router.fleet.placement import Fleet, Peer
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import WorkerStub
from splitfill.errors import InvalidRequestError, UnavailableError

Result = TypeVar("Result")

POLL_S = 0.005
_WATCH_S = 0.1


async def call(peer: Peer, use: Callable[[Any], Awaitable[Result]]) -> Result:
    """`use` is given a channel. A worker that freezes would never answer, but its stream notices."""
    stream = peer.send
    async with connect(peer.address) as channel:
        answer = asyncio.ensure_future(use(channel))
        try:
            while not (await asyncio.wait([answer], timeout=_WATCH_S))[0]:
                if peer.send != stream or not stream:
                    raise ConnectionError(f"the {peer.role} worker at {peer.address} was lost")
        finally:
            answer.cancel()
        return answer.result()


async def members(fleet: Fleet) -> list[Peer]:
    """Waits until there is one. Only then does a router know what the cluster serves."""
    try:
        async with AwakeTimeout(WORKER_WAIT_S):
            while fleet.listening or not fleet.members:
                await asyncio.sleep(_WATCH_S)
    except TimeoutError:
        raise UnavailableError(f"Nothing was changed. {fleet.obstacle()}") from None
    return fleet.members


async def ask(fleet: Fleet, chore: pb.Chore, everyone: bool = True) -> pb.Verdict:
    """Raises the first fault that a worker finds. Workers that are lost meanwhile do not count."""

    async def verdict_of(peer: Peer) -> pb.Verdict | None:
        try:
            verdict: pb.Verdict = await call(peer, lambda channel: WorkerStub(channel).Do(chore))
        except LINK_ERRORS:
            return None
        verdict.failure = verdict.failure and f"The {peer.role} worker at {peer.address} failed: {verdict.failure}"
        return verdict

    for _ in range(int(WORKER_WAIT_S)):
        peers = await members(fleet)
        answers = await asyncio.gather(*map(verdict_of, peers if everyone else peers[:1]))
        if verdicts := [accepted(each) for each in answers if each is not None]:
            return verdicts[0]
        await asyncio.sleep(1)
    raise UnavailableError("Nothing was changed, since no worker answered.")


def accepted(verdict: pb.Verdict) -> pb.Verdict:
    if verdict.refusal:
        raise InvalidRequestError(verdict.refusal)
    if verdict.failure:
        raise UnavailableError(verdict.failure)
    return verdict
