"""Keeps the fleet in step with the addresses, DNS names and files that name its workers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from common.net.links import until_one_ends
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Peer
from router.fleet.worker_link import keep_attached
from splitfill._addresses import join_address, look_up, split_address
from splitfill.settings import CLUSTER_PORTS

LOOKUP_S = 1.0
_UNLISTED = "no longer listed"

_Role = Literal["prefill", "decode"]


@dataclass
class _Source:
    """An address, DNS name or file. While its lookup fails, a placeholder peer makes requests wait, and says why."""

    stand_in: Peer
    answered: bool = False
    # From the last lookup that succeeded.
    addresses: list[str] = field(default_factory=list)


class Discovery:
    def __init__(self, dispatcher: Dispatcher, prefill: Sequence[str], decode: Sequence[str]) -> None:
        self._dispatcher = dispatcher
        self._sources = [_Source(Peer("prefill", name)) for name in dict.fromkeys(prefill)]
        self._sources += [_Source(Peer("decode", name)) for name in dict.fromkeys(decode)]
        self._workers: dict[tuple[_Role, str], tuple[Peer, asyncio.Task[None]]] = {}
        self._failed: asyncio.Future[None] = asyncio.Future()
        self._reconcile()

    async def run(self) -> None:
        try:
            await until_one_ends(*map(self._watch, self._sources), self._sweep(), self._until_failed())
        finally:
            for _, link in self._workers.values():
                link.cancel()

    async def _until_failed(self) -> None:
        await self._failed

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(LOOKUP_S)
            self._reconcile()

    async def _watch(self, source: _Source) -> None:
        stand_in = source.stand_in
        while True:
            before = source.answered, source.addresses
            try:
                source.addresses = await asyncio.to_thread(_addresses, stand_in.address, CLUSTER_PORTS[stand_in.role])
                source.answered = True
            except (OSError, ValueError) as error:
                # DNS may be down while the workers are well.
                source.addresses = [each for each in source.addresses if self._is_attached(stand_in.role, each)]
                source.answered = False
                stand_in.problem = f"cannot be looked up: {getattr(error, 'strerror', None) or error}"
            if (source.answered, source.addresses) != before:
                self._reconcile()
            await asyncio.sleep(LOOKUP_S)

    def _is_attached(self, role: _Role, address: str) -> bool:
        return self._workers[role, address][0].send is not None

    def _reconcile(self) -> None:
        keys = [(source.stand_in.role, address) for source in self._sources for address in source.addresses]
        listed = {key: at for at, key in enumerate(keys)}
        for key in listed:
            if key not in self._workers:
                self._add(Peer(*key))
        for key, (peer, _) in list(self._workers.items()):
            if key in listed:
                peer.problem = None if peer.problem == _UNLISTED else peer.problem
            elif peer.leases:  # it finishes them, and gets no more
                peer.problem = peer.problem or _UNLISTED
            else:
                self._workers.pop(key)[1].cancel()
        peers = [peer for peer, _ in self._workers.values()]
        peers += [source.stand_in for source in self._sources if not (source.answered or source.addresses)]
        # In the order of their sources, whichever answered first.
        self._dispatcher.fleet.peers[:] = sorted(
            peers, key=lambda peer: listed.get((peer.role, peer.address), len(keys))
        )

    def _add(self, peer: Peer) -> None:
        def pass_on_error(link: asyncio.Task[None]) -> None:
            if not link.cancelled() and (error := link.exception()) and not self._failed.done():
                self._failed.set_exception(error)

        link = asyncio.create_task(keep_attached(peer, self._dispatcher))
        link.add_done_callback(pass_on_error)
        self._workers[peer.role, peer.address] = peer, link


def _addresses(source: str, default_port: int) -> list[str]:
    names = Path(source).read_text("utf-8-sig").split() if Path(source).is_absolute() else [source]
    hosts = [split_address(name, default_port) for name in names]
    return [join_address(address, port) for host, port in hosts for address in look_up(host)]
