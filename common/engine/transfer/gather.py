"""How the ranks of a prefill group see each other's KV: one layer at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from common.engine.backends.device import Device
from common.engine.batch import SequenceRows
from common.engine.pool import KvPool
from common.group.collectives import Collectives


class GatheredPages:
    """The pages that a step reads, put together from all ranks into an ordinary paged pool.

    Every rank sends the same pages, so no size depends on which rank has rows. Pages that the step
    does not write are gathered a layer ahead, while the layer before computes.
    """

    def __init__(self, sequences: Sequence[SequenceRows], pool: KvPool, device: Device, peers: Collectives) -> None:
        self._pool, self._peers = pool, peers
        self.page_tokens = pool.page_slots * peers.shard.ranks
        tables = [sequence.pages[: -(-sequence.context_length // self.page_tokens)] for sequence in sequences]
        written: dict[int, None] = {}  # a page that several sequences share is gathered once
        for sequence, table in zip(sequences, tables, strict=True):
            written |= dict.fromkeys(table[sequence.settled_length // self.page_tokens if peers.overlaps else 0 :])
        settled = dict.fromkeys(page for table in tables for page in table if page not in written)
        renumbered = {page: number for number, page in enumerate([*settled, *written])}
        self.sequences = [
            sequence._replace(pages=[renumbered[page] for page in table])
            for sequence, table in zip(sequences, tables, strict=True)
        ]
        pages = device.to_device(np.array(list(renumbered), np.int64))
        self._settled, self._written = pages[: len(settled)], pages[len(settled) :]
        self._ahead = self._start(0, self._settled)
        self._shape = len(pages), pool.page_slots, peers.shard.ranks
        widest = max(layer.words for layer in pool.layout.layers)
        self._context = torch.empty(len(pages) * self.page_tokens * widest, dtype=torch.int32, device=device.torch)
        self._next_layer = 0
        self._kept: dict[int, Tensor] = {}

    def layer(self, layer: int) -> Tensor:
        """[slots, words], in position order within each page, until the next call. Every rank asks for every layer.

        One that is asked for again, by layers that share its KV, is gathered once more and then kept.
        """
        if layer >= self._next_layer:
            gathers = [self._ahead, self._start(layer, self._written)]
            self._ahead, self._next_layer = self._start(layer + 1, self._settled), layer + 1
            return self._in_order(layer, gathers, self._context)
        if layer not in self._kept:
            gathers = [self._start(layer, self._settled), self._start(layer, self._written)]
            self._kept[layer] = self._in_order(layer, gathers, torch.empty_like(self._context))
        return self._kept[layer]

    def _in_order(self, layer: int, gathers: Sequence[Callable[[], Tensor] | None], room: Tensor) -> Tensor:
        shape = *self._shape, self._pool.layout.layers[layer].words
        pages, first = room[: math.prod(shape)].view(shape), 0
        for finish in filter(None, gathers):
            shares = finish()
            pages[first : (first := first + shares.shape[1])] = shares.permute(1, 2, 0, 3)
        return pages.flatten(0, 2)

    def _start(self, layer: int, pages: Tensor) -> Callable[[], Tensor] | None:
        if not len(pages) or layer == len(self._pool.layers) or self._pool.layout.layers[layer].drafts:
            return None
        return self._peers.start_gather(self._pool.paged(layer).index_select(0, pages))
