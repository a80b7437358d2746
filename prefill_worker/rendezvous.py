"""Where a group's ranks meet. Each leader process opens its own store, so generations cannot mix."""

import socket
from datetime import timedelta

import torch.distributed as dist

from common.engine.engine import Engine
from common.engine.exchange import Exchange
from common.pages import Shard

_MEETING_TIMEOUT = timedelta(seconds=60)


def open_store(leader_address: str) -> dist.TCPStore:
    host = _host(leader_address)
    # Given only a port, torch would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=_MEETING_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def find_store(leader_address: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(_host(leader_address), port, timeout=_MEETING_TIMEOUT)


def meet(store: dist.Store, shard: Shard, engine: Engine) -> Exchange:
    """Blocks until every rank has come. NCCL needs a card for each rank; ranks that share one use gloo."""
    store.set(f"card of {shard.rank}", engine.kernels.card_id)
    cards = {store.get(f"card of {rank}") for rank in range(shard.ranks)}
    exchange = Exchange(store, shard, nccl=len(cards - {b""}) == shard.ranks)
    if exchange.overlaps:  # NCCL connects at its first collective, which should not be a request's
        exchange.all_gather(engine.pool.rows.new_zeros(1))
    return exchange


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")
