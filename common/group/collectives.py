"""How the ranks of a group exchange tensors: by NCCL between cards, and otherwise by gloo."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from common.cache.pages import Shard
from common.runtime.process import PeerLostError

# Heartbeats notice a lost rank long before this; it only has to outlast the slowest step.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


class Collectives:
    """One rank's end. Every rank must make the same calls in the same order."""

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

    def all_to_all(self, parts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        """Sends each rank its flat part. Gives what they sent, which has these sizes, end to end."""
        sent = torch.cat(list(parts)) if self._nccl else torch.cat(list(parts)).cpu()
        received = sent.new_empty(sum(sizes))
        with self._watching_peers():
            self._group.alltoall_base(received, sent, sizes, list(map(len, parts))).wait()
        return received.to(parts[0].device)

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
