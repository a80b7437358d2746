"""A router's guess at which prefixes a worker has cached: those that it sent there lately."""

from collections import OrderedDict
from itertools import accumulate, takewhile

from common.protocol.jobs import Job

BLOCK_TOKENS = 32


def prefix_hashes(job: Job) -> list[int]:
    """One for each whole block, standing for all tokens up to its end."""
    data, size = job.tokens.tobytes(), BLOCK_TOKENS * job.tokens.itemsize
    blocks = (data[start : start + size] for start in range(0, len(data) - size + 1, size))
    return list(accumulate(blocks, lambda before, block: hash((before, block)), initial=hash(job.namespace)))[1:]


class SentPrefixes:
    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._hashes)

    def matched_tokens(self, hashes: list[int]) -> int:
        return BLOCK_TOKENS * sum(1 for _ in takewhile(self._hashes.__contains__, hashes))

    def remember(self, hashes: list[int], pool_tokens: int) -> None:
        for value in reversed(hashes):  # a prefix outlives what follows it, as in the cache
            self._hashes[value] = None
            self._hashes.move_to_end(value)
        while len(self._hashes) > pool_tokens // BLOCK_TOKENS:
            self._hashes.popitem(last=False)

    def clear(self) -> None:
        self._hashes.clear()
