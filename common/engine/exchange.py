"""How the ranks of a prefill group see each other's KV: one layer at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import cycle
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from common.cache.pages import Shard
from common.engine.batch import SequenceRows
from common.engine.kernels.plain import Kernels
from common.engine.pool import KvPool
from common.runtime.process import PeerLostError

# Heartbeats notice a lost rank long before this; it only has to outlast the slowest step.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


class Exchange:
    """A rank's end of its group's collectives."""

    def __init__(self, store: dist.Store, shard: Shard, nccl: bool) -> None:
        self.shard, self._nccl = shard, nccl
        # Whether a gather can run beside the layers, and is therefore worth starting early.
        self.overlaps = nccl
        self._tags = cycle(range(64))  # more than are ever in flight
        self._group: Any
        if nccl:
            self._group = dist.ProcessGroupNCCL(store, shard.rank, shard.ranks, dist.ProcessGroupNCCL.Options())
        else:
            with _new_threads_never_preempt():
                self._group = dist.ProcessGroupGloo(store, shard.rank, shard.ranks, _COLLECTIVE_TIMEOUT)

    def start_gather(self, own: Tensor) -> Callable[[], Tensor]:
        """Calling the result gives [ranks, *own.shape]. With NCCL the card waits for it, and the host does not."""
        sent = own if self._nccl else own.cpu()
        everyones = sent.new_empty((self.shard.ranks, *own.shape))
        with self._watching_peers():
            works = [self._group.allgather([list(everyones)], [sent])] if self._nccl else self._swap(sent, everyones)

        def finish() -> Tensor:
            with self._watching_peers():
                for work in works:
                    work.wait()
            return everyones.to(own.device)

        return finish

    def all_gather(self, own: Tensor) -> Tensor:
        return self.start_gather(own)()

    def _swap(self, own: Tensor, everyones: Tensor) -> list[Any]:
        """gloo's allgather copies twice on a thread of its own, which is several times slower on busy cores."""
        rank, ranks, tag = self.shard.rank, self.shard.ranks, next(self._tags)
        # Sends first: if data arrived during one, gloo's I/O thread would spin on the lock that it holds.
        works = [self._group.send([own], (rank + step) % ranks, tag) for step in range(1, ranks)]
        works += [self._group.recv([everyones[rank - step]], (rank - step) % ranks, tag) for step in range(1, ranks)]
        everyones[rank] = own
        return works

    @contextmanager
    def _watching_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerLostError(f"Rank {self.shard.rank} lost its group: {error}") from error


@contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """gloo's I/O thread would take the core from a sender that holds its lock, and spin until its time is up."""
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):  # Linux only, and a sandbox may forbid it
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


class GatheredPages:
    """The pages that a step reads, put together from all ranks into an ordinary paged pool.

    Every rank sends the same pages, so no size depends on which rank has rows. Pages that the step
    does not write are gathered a layer ahead, while the layer before computes.
    """

    def __init__(self, sequences: Sequence[SequenceRows], pool: KvPool, kernels: Kernels, exchange: Exchange) -> None:
        self._pool, self._exchange = pool, exchange
        self.page_tokens = pool.page_slots * exchange.shard.ranks
        tables = [sequence.pages[: -(-sequence.context_length // self.page_tokens)] for sequence in sequences]
        written: dict[int, None] = {}  # a page that several sequences share is gathered once
        for sequence, table in zip(sequences, tables, strict=True):
            written |= dict.fromkeys(table[sequence.settled_length // self.page_tokens if exchange.overlaps else 0 :])
        settled = dict.fromkeys(page for table in tables for page in table if page not in written)
        renumbered = {page: number for number, page in enumerate([*settled, *written])}
        self.sequences = [
            sequence._replace(pages=[renumbered[page] for page in table])
            for sequence, table in zip(sequences, tables, strict=True)
        ]
        pages = kernels.to_device(np.array(list(renumbered), np.int64))
        self._settled, self._written = pages[: len(settled)], pages[len(settled) :]
        self._ahead = self._start(0, self._settled)
        self._context = pool.rows.new_empty(len(pages), pool.page_slots, exchange.shard.ranks, pool.rows.shape[2])

    def layer(self, layer: int) -> Tensor:
        """[slots, words], in position order within each page, until the next call. Every rank asks for every layer."""
        gathers = [self._ahead, self._start(layer, self._written)]
        self._ahead = self._start(layer + 1, self._settled)
        pages, first = self._context, 0
        for finish in filter(None, gathers):
            shares = finish()
            pages[first : (first := first + shares.shape[1])] = shares.permute(1, 2, 0, 3)
        return pages.flatten(0, 2)

    def _start(self, layer: int, pages: Tensor) -> Callable[[], Tensor] | None:
        if not len(pages) or layer == len(self._pool.layers):
            return None
        return self._exchange.start_gather(self._pool.paged(layer).index_select(0, pages))
