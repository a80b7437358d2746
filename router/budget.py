"""One budget in bytes for all that the router holds for its clients."""

import asyncio
import heapq
import itertools
import threading
from pathlib import Path
from typing import Any

from splitfill._container import memory_bytes
from splitfill.errors import OverloadedError

# Small and large claims have a share each, so neither kind can shut the other out. The last eighth is for
# requests that are under way and cannot wait.
SMALL_BYTES = 1 << 20
_SHARES = (3 / 8, 1 / 2)
# Each large request that waits has a socket buffer full of its body, which is not charged yet.
_MOST_LARGE_WAITING = 512


def default_bytes(root: Path = Path("/")) -> int:
    """A quarter of the machine's memory, or of the limit of this process's control group if that is lower."""
    return memory_bytes(root) // 4


class Budget:
    """Claims that do not fit wait, oldest first.

    One claim at a time is let past the limit, and never waits. So waiters cannot deadlock on what they already
    hold, and a request that is larger than the whole budget still runs.
    """

    def __init__(self, limit_bytes: int, most_waiting: int) -> None:
        self.limit_bytes, self._most_waiting = limit_bytes, (most_waiting, _MOST_LARGE_WAITING)
        self._ages = itertools.count()
        # Each of these has an entry for small claims and one for large ones.
        self._used = [0, 0]
        self._waiting = [0, 0]
        self._queues: list[list[tuple[int, int, Claim, asyncio.Future[None]]]] = [[], []]
        self._exempt: Claim | None = None
        # Threads call `take`. All else happens on the event loop.
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        exempt = self._exempt
        return sum(self._used) + (exempt.size if exempt else 0)

    @property
    def waiting(self) -> int:
        return sum(self._waiting)

    def claim(self) -> "Claim":
        return Claim(self, next(self._ages))

    async def resize(self, claim: "Claim", size: int) -> None:
        if size <= claim.size:
            self.shrink(claim, size)
            return
        large = size > SMALL_BYTES
        queue = self._queues[large]
        with self._lock:
            is_next = claim is self._exempt or not queue or claim.age < queue[0][0]
            if is_next and self._grant(claim, size, within_share=True):
                return
        if not claim.size and self._waiting[large] >= self._most_waiting[large]:
            raise self.refusal()
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(queue, (claim.age, size, claim, granted))
        self._waiting[large] += 1
        try:
            await granted
        finally:
            self._waiting[large] -= 1
            if granted.cancelled():
                self._wake()

    def take(self, claim: "Claim", size: int, within_share: bool = False) -> None:
        """Grows a claim that cannot wait, or refuses it."""
        with self._lock:
            if size > claim.size and not claim.closed and not self._grant(claim, size, within_share):
                raise self.refusal()

    def shrink(self, claim: "Claim", size: int) -> None:
        with self._lock:
            self._set(claim, size)
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            if (exempt := self._exempt) and (not exempt.size or self._fits(exempt, exempt.size, within_share=True)):
                self._exempt = None
                self._used[exempt.size > SMALL_BYTES] += exempt.size
            for queue in sorted(filter(None, self._queues), key=lambda queue: queue[0][0]):
                while queue:
                    _, size, claim, granted = queue[0]
                    if not (granted.cancelled() or claim.closed):
                        if not self._grant(claim, size, within_share=True):
                            break
                        granted.set_result(None)
                    heapq.heappop(queue)

    def _grant(self, claim: "Claim", size: int, within_share: bool) -> bool:
        if claim is not self._exempt and not self._fits(claim, size, within_share):
            if self._exempt:
                return False
            self._set(claim, 0)
            self._exempt = claim
        self._set(claim, size)
        return True

    def _fits(self, claim: "Claim", size: int, within_share: bool) -> bool:
        used, large = self._used.copy(), size > SMALL_BYTES
        if claim is not self._exempt:
            used[claim.size > SMALL_BYTES] -= claim.size
        used[large] += size
        return sum(used) <= self.limit_bytes and not (within_share and used[large] > _SHARES[large] * self.limit_bytes)

    def _set(self, claim: "Claim", size: int) -> None:
        if claim is not self._exempt:
            self._used[claim.size > SMALL_BYTES] -= claim.size
            self._used[size > SMALL_BYTES] += size
        claim.size = size

    def refusal(self) -> OverloadedError:
        return OverloadedError(
            f"The server's {self.limit_bytes >> 20} MiB for requests are taken. "
            "Try again later, or start it with a larger --memory-budget-mib."
        )


class Claim:
    """One request's part of the budget, from before its first byte is read until its last has left."""

    __slots__ = ("age", "budget", "closed", "size", "spent", "thread")

    def __init__(self, budget: Budget, age: int) -> None:
        self.budget, self.age = budget, age
        self.size = 0
        # The part of `size` that the request keeps until it ends. The rest is for what it is doing now.
        self.spent = 0
        self.closed = False
        # Its work on a thread, which keeps the memory until it has stopped.
        self.thread: asyncio.Future[Any] | None = None

    async def reserve(self, size: int) -> None:
        """Waits until the claim is this much beside what it has spent."""
        await self.budget.resize(self, self.spent + size)

    def spend(self, size: int) -> None:
        """Out of what is reserved. Beyond that it takes what is free, or raises OverloadedError."""
        self.spent += size
        if self.spent > self.size:
            self.budget.take(self, self.spent)

    def close(self) -> None:
        self.closed = True
        if self.thread and not self.thread.done():
            self.thread.add_done_callback(lambda _: self.budget.shrink(self, 0))
        else:
            self.budget.shrink(self, 0)
