"""Copies a chunk's KV out of the pool, so that its pages need not wait for the network."""

from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from common.engine.engine import Engine
from common.jobs import Job
from common.messages import FRAME_BYTES, KvFrame
from common.pages import Shard
from prefill_worker.plan import Chunk


class KvExporter:
    def __init__(self, engine: Engine, shard: Shard) -> None:
        self._engine, self._shard = engine, shard

    def copy_out(self, chunk: Chunk) -> Callable[[], Iterator[KvFrame]]:
        """Calling the result waits for the copy."""
        pool, kernels = self._engine.pool, self._engine.kernels
        own = self._shard.own(chunk.start, chunk.stop)
        words = kernels.to_host(pool.read(kernels.to_device(self._shard.slots(own, chunk.pages, pool.page_slots))))
        return lambda: frames_of(chunk.job, own, words())


def frames_of(job: Job, positions: range, words: NDArray[Any]) -> Iterator[KvFrame]:
    """Cuts [tokens, layers, words] by token, and by layer too where one token is more than a frame."""
    _, layers, width = words.shape
    layer_step = min(layers, max(1, FRAME_BYTES // (4 * width)))
    token_step = max(1, FRAME_BYTES // (4 * width * layer_step))
    for token in range(0, len(positions), token_step):
        for layer in range(0, layers, layer_step):
            at = slice(token, token + token_step), slice(layer, layer + layer_step)
            yield KvFrame(job.lease, positions[at[0]], range(layers)[at[1]], words[at])
