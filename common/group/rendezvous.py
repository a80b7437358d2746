"""Where a group's ranks meet. Each leader process opens its own store, so generations cannot mix."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from common.cache.pages import Shard
from common.group.collectives import Collectives
from common.runtime.process import PeerLostError
from splitfill._addresses import family_of, split_address

_MEETING_TIMEOUT = timedelta(seconds=60)


def open_store(leader_address: str) -> dist.TCPStore:
    host, _ = split_address(leader_address)
    # Given only a port, torch would listen on every interface.
    listener = socket.create_server((host, 0), family=family_of(host))
    port = listener.getsockname()[1]
    _use_interface_towards(host, port)
    return dist.TCPStore(
        host, port, is_master=True, timeout=_MEETING_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def find_store(leader_address: str, port: int) -> dist.TCPStore:
    host, _ = split_address(leader_address)
    with _watching_peers():
        _use_interface_towards(host, port)
        return dist.TCPStore(host, port, timeout=_MEETING_TIMEOUT)


def meet(store: dist.Store, shard: Shard, device: torch.device, card_id: str) -> Collectives:
    """Blocks until every rank has come. NCCL needs a card for each rank; ranks that share one use gloo."""
    with _watching_peers():
        store.set(f"card of {shard.rank}", card_id)
        cards = {store.get(f"card of {rank}") for rank in range(shard.ranks)}
        peers = Collectives(store, shard, nccl=len(cards - {b""}) == shard.ranks)
    if peers.overlaps:  # NCCL connects at its first collective, which should not be a request's
        peers.all_gather(torch.zeros(1, device=device))
        peers.all_to_all(list(torch.zeros(shard.ranks, 1, device=device)), [1] * shard.ranks)
    return peers


def own_address_towards(host: str, port: int) -> str:
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # chooses a route, and sends nothing
        return str(probe.getsockname()[0])


def _use_interface_towards(host: str, port: int) -> None:
    """Left to themselves, gloo and NCCL may pick one that the other hosts cannot reach."""
    own = own_address_towards(host, port)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


@contextmanager
def _watching_peers() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise PeerLostError(f"The group's ranks did not meet: {error}") from error
