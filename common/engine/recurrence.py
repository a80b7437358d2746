"""How a step runs recurrent layers. They need all positions in order, so a group's ranks divide them by head."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.backends.device import Device
from common.engine.backends.reference.delta_rule import Segments
from common.engine.batch import Indexes, SequenceRows, flatten
from common.engine.pool import KvPool
from common.group.collectives import Collectives

# (rows of [heads, width], which of the layer's heads those are or None for all, their states, segments)
# -> [rows, heads * output width]
Rule = Callable[[Tensor, slice | None, Tensor, Segments], Tensor]


def segment_table(sequences: Sequence[SequenceRows], lengths: Sequence[int]) -> Indexes:
    """The fields of Segments, as [4, sequences]."""
    stops = np.cumsum(lengths, dtype=np.int64)
    pages = np.array([each.state for each in sequences], np.int64).reshape(-1, 2)
    return np.stack([stops - np.array(lengths, np.int64), stops, *pages.T])


class Recurrence:
    """On one rank, which has all rows and all heads."""

    def __init__(self, pool: KvPool, segments: Segments) -> None:
        self._pool, self._segments = pool, segments

    def __call__(self, layer: int, x: Tensor, rule: Rule, width: int) -> Tensor:
        """From this rank's [rows, heads, any width] to [rows, heads * width]."""
        return rule(x, None, self._pool.states[layer], self._segments)


class ShardedRecurrence(Recurrence):
    """Swaps "my positions, all heads" for "all positions, my heads", and back. Head h is on rank h mod ranks."""

    def __init__(self, pool: KvPool, sequences: Sequence[SequenceRows], device: Device, peers: Collectives) -> None:
        self._peers, ranks = peers, peers.shard.ranks
        table = segment_table(sequences, [each.context_length - each.settled_length for each in sequences])
        super().__init__(pool, Segments(*device.to_device(table)))
        chunks = [range(each.settled_length, each.context_length) for each in sequences]
        owners = flatten(chunks) % ranks
        self._rows = np.bincount(owners, minlength=ranks).tolist()
        # Rows arrive rank by rank. This is the place of each among all rows, and the reverse.
        places = np.argsort(owners, kind="stable")
        self._places, self._arrivals = device.to_device(places), device.to_device(np.argsort(places))

    def __call__(self, layer: int, x: Tensor, rule: Rule, width: int) -> Tensor:
        (rank, ranks), (rows, heads, given) = self._peers.shard, x.shape
        counts = [len(Shard(other, ranks).own(0, heads)) for other in range(ranks)]
        own, all_rows = counts[rank], sum(self._rows)
        by_head = [x[:, other::ranks].flatten() for other in range(ranks)]
        arrived = self._peers.all_to_all(by_head, [count * own * given for count in self._rows])
        ordered = arrived.view(all_rows, own, given).index_select(0, self._arrivals)
        states = self._pool.states[layer][:, :own]
        y = rule(ordered, slice(rank, None, ranks), states, self._segments) if own else x.new_empty(all_rows, 0)
        by_owner = [part.flatten() for part in torch.split(y.index_select(0, self._places), self._rows)]
        sizes, output = [rows * count * width for count in counts], x.new_empty(rows, heads, width)
        for other, part in enumerate(torch.split(self._peers.all_to_all(by_owner, sizes), sizes)):
            output[:, other::ranks] = part.view(rows, counts[other], width)
        return output.flatten(1)


def plan_recurrence(
    pool: KvPool, sequences: Sequence[SequenceRows], device: Device, peers: Collectives | None
) -> Recurrence:
    if peers:
        return ShardedRecurrence(pool, sequences, device, peers)
    table = segment_table(sequences, [len(each.local_positions) for each in sequences])
    return Recurrence(pool, Segments(*device.to_device(table)))
