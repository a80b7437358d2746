"""Copies a chunk's KV out of the pool, so that its pages need not wait for the network."""

from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from common.cache.pages import Shard
from common.engine.engine import Engine
from common.engine.staging import PIECE_BYTES
from common.protocol.jobs import Job, Lease
from common.protocol.messages import FRAME_BYTES, KvFrame
from prefill_worker.plan import Chunk


class KvExporter:
    def __init__(self, engine: Engine, shard: Shard) -> None:
        self._engine, self._shard = engine, shard

    def copy_out(self, chunk: Chunk) -> Callable[[], Iterator[KvFrame]]:
        """Calling the result waits for the copy. Ship every frame: a staged one holds its room until then."""
        pool, kernels = self._engine.pool, self._engine.kernels
        own = self._shard.own(chunk.start, chunk.stop)
        step = max(1, PIECE_BYTES // pool.token_bytes)
        with kernels.outbound():
            slots = kernels.to_device(self._shard.slots(own, chunk.pages, pool.page_slots))
            pieces = [
                self._copy(chunk.job, own[at : at + step], slots[at : at + step]) for at in range(0, len(own), step)
            ]
            copied = kernels.fence()

        def frames() -> Iterator[KvFrame]:
            copied()
            for piece in pieces:
                yield from piece()

        return frames

    def _copy(self, job: Job, positions: range, slots: Tensor) -> Callable[[], Iterator[KvFrame]]:
        """To the staging buffer if it has room and the destination may be able to read it, or else to the host."""
        pool, staging = self._engine.pool, self._engine.staging
        nbytes = len(positions) * pool.token_bytes
        if staging and job.destination not in staging.refused_by and (region := staging.take(nbytes)):
            pool.read(slots, staging.words(region).view(len(positions), len(pool.layers), -1))
            return lambda: iter([KvFrame(job.lease, positions, range(len(pool.layers)), region)])
        words = self._engine.kernels.to_host(pool.read(slots))
        return lambda: frames_of(job.lease, positions, words())


def frames_of(lease: Lease, positions: range, words: NDArray[Any]) -> Iterator[KvFrame]:
    """Cuts [tokens, layers, words] by token, and by layer too where one token is more than a frame."""
    _, layers, width = words.shape
    layer_step = min(layers, max(1, FRAME_BYTES // (4 * width)))
    token_step = max(1, FRAME_BYTES // (4 * width * layer_step))
    for token in range(0, len(positions), token_step):
        for layer in range(0, layers, layer_step):
            at = slice(token, token + token_step), slice(layer, layer + layer_step)
            yield KvFrame(lease, positions[at[0]], range(layers)[at[1]], words[at])
