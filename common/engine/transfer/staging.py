"""KV between processes of one machine. The sender parks it in a buffer on its card, and the receiver copies it out."""

import asyncio
import bisect
import logging
import secrets
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.device import Device, Ipc, PeerMemory
from common.protocol.messages import Staged, StagingOffer

# KV leaves the pool in pieces of at most this size.
PIECE_BYTES = 64 << 20
# A receiver keeps this much on its card for the next step to write. More than that waits in its sender's buffer.
HELD_BYTES = 1 << 30
# If no step makes room for this long, as in a pause, it waits on the host instead.
PATIENCE_S = 2.0
# The buffer begins with a random token, by which a peer knows that it has mapped the right memory.
_TOKEN_BYTES = 256

logger = logging.getLogger(__name__)


class Regions:
    """Gives out parts of a range, and takes them back in any order: one slow peer holds up no other."""

    def __init__(self, start: int, stop: int) -> None:
        # The bounds of what is taken, between two empty regions that mark the ends.
        self._taken = [(start, start), (stop, stop)]
        self._lock = threading.Lock()

    def take(self, size: int) -> int | None:
        with self._lock:
            for (_, start), (stop, _) in zip(self._taken, self._taken[1:], strict=False):
                if start + size <= stop:
                    bisect.insort(self._taken, (start, start + size))
                    return start
        return None

    def release(self, start: int, size: int) -> None:
        with self._lock:
            self._taken.remove((start, start + size))


class StagingBuffer:
    """The sender's end. Raises OSError if the memory cannot be shared."""

    def __init__(self, device: Device, ipc: Ipc, nbytes: int) -> None:
        self._device, token = device, secrets.token_bytes(_TOKEN_BYTES)
        self._memory = torch.empty(_TOKEN_BYTES + nbytes, dtype=torch.uint8, device=device.torch)
        self._memory[:_TOKEN_BYTES].copy_(device.to_device(np.frombuffer(token, np.uint8)))
        self._regions = Regions(_TOKEN_BYTES, len(self._memory))
        self.offer = StagingOffer(ipc.export(self._memory), token)
        # Destinations that could not map it.
        self.refused_by: set[str] = set()

    def take(self, nbytes: int) -> Staged | None:
        offset = self._regions.take(nbytes)
        return None if offset is None else Staged(offset, nbytes, self)

    def words(self, region: Staged) -> Tensor:
        return self._memory[region.offset : region.offset + region.nbytes].view(torch.int32)

    def download(self, region: Staged) -> NDArray[Any]:
        with self._device.outbound():
            words = self._device.to_host(self.words(region))
        return words().copy()

    def release(self, region: Staged) -> None:
        self._regions.release(region.offset, region.nbytes)


class StagingReader:
    """The receiver's end, for all senders. Its copies have a thread, so neither event loop nor model waits."""

    def __init__(self, device: Device, ipc: Ipc) -> None:
        self._device, self._ipc, self._thread = device, ipc, ThreadPoolExecutor(1, "staging")
        self._held_bytes, self._stalled, self._room = 0, False, threading.Condition()

    async def map(self, offer: StagingOffer) -> PeerMemory | None:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._map, offer))
        except OSError as error:
            logger.info("A peer's KV will come by gRPC: %s.", error)
            return None

    async def fetch(self, memory: PeerMemory, region: Staged) -> Any:
        """A copy, as bytes in a tensor or an array. Once it has returned, the sender may reuse the region."""
        return await asyncio.wrap_future(self._thread.submit(self._fetch, memory, region))

    def unmap(self, memory: PeerMemory) -> None:
        self._thread.submit(memory.close)  # behind any copy whose caller was cancelled

    def _map(self, offer: StagingOffer) -> PeerMemory:
        memory = self._ipc.map(offer.handle)
        if memory.nbytes >= _TOKEN_BYTES:
            with self._device.independent():
                token = self._device.to_host(self._copy(memory, Staged(0, _TOKEN_BYTES)))
            if secrets.compare_digest(token().tobytes(), offer.token):
                return memory
        memory.close()
        raise OSError("its handle names other memory here")

    def _fetch(self, memory: PeerMemory, region: Staged) -> Any:
        has_room = self._wait_for_room(region.nbytes)
        with self._device.independent():
            copy = self._copy(memory, region)
            if not has_room:
                return self._device.to_host(copy)()
            self._hold(copy)
            self._device.fence()()
        return copy

    def _wait_for_room(self, nbytes: int) -> bool:
        """Once a wait has timed out, there is no other until some room is freed."""
        with self._room:
            patience_s = 0 if self._stalled else PATIENCE_S
            self._stalled = not self._room.wait_for(lambda: self._held_bytes + nbytes <= HELD_BYTES, patience_s)
            return not self._stalled

    def _hold(self, copy: Tensor) -> None:
        """It counts against HELD_BYTES until the last reference to it is dropped."""
        with self._room:
            self._held_bytes += copy.nbytes
        weakref.finalize(copy, self._free_room, copy.nbytes)

    def _free_room(self, nbytes: int) -> None:
        with self._room:
            self._held_bytes -= nbytes
            self._stalled = False
            self._room.notify()

    def _copy(self, memory: PeerMemory, region: Staged) -> Tensor:
        copy = torch.empty(region.nbytes, dtype=torch.uint8, device=self._device.torch)
        memory.copy_to(copy, region.offset)
        return copy
