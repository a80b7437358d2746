"""Where a group's ranks meet. Each leader process opens its own store, so generations cannot mix."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch.distributed as dist

from common.engine.engine import Engine
from common.engine.exchange import Exchange
from common.pages import Shard
from common.process import PeerLostError
from prefill_worker.meter import Meter, MeteredExchange
from splitfill._addresses import family_of, split_address
from splitfill.settings import Settings

_MEETING_TIMEOUT = timedelta(seconds=60)


def terms(engine: Engine, settings: Settings) -> dict[str, str]:
    """What the ranks of a group must agree on."""
    flags = {"--cp": settings.cp, "--device": engine.kernels.device.type, "--prefix-cache": settings.prefix_cache}
    return engine.identity.fingerprint | {flag: str(value) for flag, value in flags.items()}


def open_store(leader_address: str) -> dist.TCPStore:
    host, _ = split_address(leader_address)
    # Given only a port, torch would listen on every interface.
    listener = socket.create_server((host, 0), family=family_of(host))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=_MEETING_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def find_store(leader_address: str, port: int) -> dist.TCPStore:
    with _watching_peers():
        return dist.TCPStore(split_address(leader_address)[0], port, timeout=_MEETING_TIMEOUT)


def meet(store: dist.TCPStore, shard: Shard, engine: Engine, meter: Meter) -> Exchange:
    """Blocks until every rank has come. NCCL needs a card for each rank; ranks that share one use gloo."""
    # Left to themselves, both libraries may pick an interface that the other hosts cannot reach.
    if interface := _interface_towards(store.host, store.port):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    with _watching_peers():
        store.set(f"card of {shard.rank}", engine.kernels.card_id)
        cards = {store.get(f"card of {rank}") for rank in range(shard.ranks)}
        exchange = MeteredExchange(store, shard, len(cards - {b""}) == shard.ranks, meter)
    if exchange.overlaps:  # NCCL connects at its first collective, which should not be a request's
        exchange.all_gather(engine.pool.rows.new_zeros(1))
    return exchange


def _interface_towards(host: str, port: int) -> str | None:
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # chooses a route, and sends nothing
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == own for each in addresses)), None)


@contextmanager
def _watching_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"The group's ranks did not meet: {error}") from error
