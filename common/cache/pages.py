"""Page accounting, on integers alone."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_PAGE = -1


class PageCopy(NamedTuple):
    """Copy-on-branch: a step makes the copy before it runs any row."""

    source: int
    target: int
    # In decode the layers of each window have pages of their own. None: all layers that are paged by token.
    window: int | None = None


class StatePages(NamedTuple):
    """Where a sequence's recurrent state is before a step, and after it. No source stands for the start."""

    source: int = NO_PAGE
    target: int = NO_PAGE


class PageAllocator:
    """Reference-counted pages of `page_tokens` positions each."""

    def __init__(self, total: int, page_tokens: int) -> None:
        self.total = total
        self.page_tokens = page_tokens
        self._references = [0] * total
        # Lowest first: sequences tend to be contiguous, and memory that is never needed is never touched.
        self._free = list(range(total))
        # Told of each page whose references fall to one: a cache learns that the page is idle.
        self.on_last_reference: Callable[[int], None] = lambda _: None

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.total - len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def references(self, page: int) -> int:
        return self._references[page]

    def allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            raise RuntimeError(f"{count} pages were taken, but {len(self._free)} are free.")
        pages = [heapq.heappop(self._free) for _ in range(count)]
        for page in pages:
            self._references[page] = 1
        return pages

    def share(self, pages: Iterable[int]) -> list[int]:
        shared = list(pages)
        for page in shared:
            if not self._references[page]:
                raise RuntimeError(f"Page {page} was shared, but is free.")
            self._references[page] += 1
        return shared

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._references[page]:
                raise RuntimeError(f"Page {page} was released, but is free.")
            self._references[page] -= 1
            if not self._references[page]:
                heapq.heappush(self._free, page)
            elif self._references[page] == 1:
                self.on_last_reference(page)


class StepsInFlight:
    """Holds released pages back until every step that may name them is over."""

    def __init__(self, pages: PageAllocator) -> None:
        self._pages = pages
        self._held: deque[list[int]] = deque()

    def __len__(self) -> int:
        return len(self._held)

    def launched(self) -> None:
        self._held.append([])

    def collected(self) -> None:
        self._pages.release(self._held.popleft())

    def release_later(self, pages: Iterable[int]) -> None:
        if self._held:
            self._held[-1].extend(pages)
        else:
            self._pages.release(pages)


class Shard(NamedTuple):
    """One rank's view of a context-parallel group: position p is on rank p mod `ranks`."""

    rank: int = 0
    ranks: int = 1

    def own(self, start: int, stop: int) -> range:
        return range(start + (self.rank - start) % self.ranks, stop, self.ranks)

    def slots(self, positions: range, pages: Sequence[int], page_slots: int) -> NDArray[np.int64]:
        """Where this rank keeps these positions, which must be its own."""
        if len(positions) == 1:  # every row of a decode step
            page, slot = divmod(positions.start // self.ranks, page_slots)
            return np.array([pages[page] * page_slots + slot], np.int64)
        local = np.arange(positions.start, positions.stop, positions.step) // self.ranks
        if not len(local):
            return local
        first = int(local[0]) // page_slots
        table = np.asarray(pages[first : int(local[-1]) // page_slots + 1], np.int64)
        return table[local // page_slots - first] * page_slots + local % page_slots
