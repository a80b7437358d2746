"""Copies a chunk's KV out of the pool, so that its pages need not wait for the network."""

from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from common.cache.pages import Shard
from common.cache.state import RECURRENT
from common.engine.engine import Engine
from common.engine.transfer.staging import PIECE_BYTES, StagingBuffer
from common.protocol.jobs import Job
from common.protocol.messages import FRAME_BYTES, KvFrame
from prefill_worker.plan import Chunk


class KvExporter:
    def __init__(self, engine: Engine, shard: Shard, staging: StagingBuffer | None) -> None:
        self._pool, self._device, self._shard, self._staging = engine.pool, engine.device, shard, staging

    def copy_out(self, chunk: Chunk) -> Callable[[], Iterator[KvFrame]]:
        """Calling the result waits for the copy. Ship every frame: a staged one holds its room until then."""
        pool, job, pieces = self._pool, chunk.job, []
        with self._device.outbound():
            for index, stack in enumerate(pool.layout.stacks):
                wanted, pages = pool.layout.shipped(stack, len(job.tokens), job.kv_held), chunk.pages
                if stack.window != RECURRENT:
                    wanted = range(max(chunk.start, wanted.start), chunk.stop)
                elif chunk.stop == job.rows:
                    pages = [chunk.state.target]
                else:
                    continue
                own = self._shard.own(wanted.start, wanted.stop)
                slots = self._device.to_device(self._shard.slots(own, pages, pool.slots_in_page[index]))
                step = max(1, PIECE_BYTES // stack.token_bytes)
                pieces += [
                    self._copy(job, index, own[at : at + step], slots[at : at + step])
                    for at in range(0, len(own), step)
                ]
            copied = self._device.fence()

        def frames() -> Iterator[KvFrame]:
            copied()
            for piece in pieces:
                yield from piece()

        return frames

    def _copy(self, job: Job, index: int, positions: range, slots: Tensor) -> Callable[[], Iterator[KvFrame]]:
        """To the staging buffer if it has room and the destination may be able to read it, or else to the host."""
        stack, staging = self._pool.layout.stacks[index], self._staging
        whole = KvFrame(job.lease, positions, range(len(stack.layers)), None, index)
        nbytes = len(positions) * stack.token_bytes
        if staging and job.kv_destination not in staging.refused_by and (region := staging.take(nbytes)):
            self._pool.read(index, slots, staging.words(region).view(len(positions), len(stack.layers), -1))
            return lambda: iter([whole._replace(data=region)])
        words = self._device.to_host(self._pool.read(index, slots))
        return lambda: frames_of(whole, words())


def frames_of(whole: KvFrame, words: NDArray[Any]) -> Iterator[KvFrame]:
    """Cuts a frame's words by token, and by layer too where one token is more than a frame."""
    words = words.reshape(len(whole.positions), len(whole.layers), -1)
    tokens, layers, width = words.shape
    layer_step = min(layers, max(1, FRAME_BYTES // (4 * width)))
    token_step = max(1, FRAME_BYTES // (4 * width * layer_step))
    for token in range(0, tokens, token_step):
        for layer in range(0, layers, layer_step):
            at = slice(token, token + token_step), slice(layer, layer + layer_step)
            yield whole._replace(positions=whole.positions[at[0]], layers=whole.layers[at[1]], data=words[at])
