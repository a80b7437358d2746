"""How the ranks of a prefill group see each other's KV: one layer at a time."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from common.engine.batch import SequenceRows
from common.engine.pool import KvPool
from common.pages import Shard
from common.process import PeerLostError

# Heartbeats notice a lost rank long before this; it only has to outlast the slowest step.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


class Exchange:
    """A rank's end of its group's collectives."""

    def __init__(self, store: dist.Store, shard: Shard, nccl: bool) -> None:
        self.shard = shard
        self._group: Any
        if nccl:
            self._group = dist.ProcessGroupNCCL(store, shard.rank, shard.ranks, dist.ProcessGroupNCCL.Options())
        else:
            self._group = dist.ProcessGroupGloo(store, shard.rank, shard.ranks, _COLLECTIVE_TIMEOUT)

    def all_gather(self, own: Tensor) -> Tensor:
        """[ranks, *own.shape]"""
        everyones = own.new_empty((self.shard.ranks, *own.shape))
        try:
            self._group.allgather([list(everyones)], [own]).wait()
        except RuntimeError as error:
            raise PeerLostError(f"Rank {self.shard.rank} lost its group: {error}") from error
        return everyones


class GatheredPages:
    """The pages that a step reads, put together from all ranks into an ordinary paged pool.

    Every rank sends the same pages, so no size depends on which rank has rows.
    """

    def __init__(self, sequences: Sequence[SequenceRows], pool: KvPool, exchange: Exchange) -> None:
        self._pool, self._exchange = pool, exchange
        self.page_tokens = pool.page_slots * exchange.shard.ranks
        renumbered: dict[int, int] = {}  # a page that several sequences share is gathered once
        self.sequences = []
        for sequence in sequences:
            needed = sequence.pages[: -(-sequence.context_length // self.page_tokens)]
            table = [renumbered.setdefault(page, len(renumbered)) for page in needed]
            self.sequences.append(sequence._replace(pages=table))
        self._pages = torch.tensor(list(renumbered), dtype=torch.int64).to(pool.rows.device, non_blocking=True)

    def layer(self, layer: int) -> Tensor:
        """[slots, words], in position order within each page. Every rank must call it for every layer."""
        shares = self._exchange.all_gather(self._pool.paged(layer).index_select(0, self._pages))
        return shares.permute(1, 2, 0, 3).flatten(0, 2)
