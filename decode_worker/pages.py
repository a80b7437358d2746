"""A decode worker's pages. The layers of each window have a pool of their own, and a choice keeps only that window.

Recurrent layers have a pool too, of which a choice holds one page. Only the WHOLE pool has a prefix cache.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.cache.pages import PageAllocator, PageCopy, StepsInFlight
from common.cache.prefix_cache import Match, PrefixCache
from common.cache.state import RECURRENT, WHOLE, StateLayout
from common.protocol.records import Tokens

# In a page table, a page that has left its window.
GONE = -1


@dataclass(eq=False, slots=True)
class PageTables:
    # Replaced and never changed, since steps in flight hold earlier ones.
    by_window: Mapping[int, tuple[int, ...]]
    # Whether another choice goes on writing to its last page.
    borrows_last: bool = False
    # This many of its first WHOLE pages are the cache's too.
    published: int = 0


class DecodePages:
    def __init__(self, layout: StateLayout, pools: Mapping[int, PageAllocator]) -> None:
        """`pools` are by window."""
        self._layout, self._pools, self._states = layout, pools, pools.get(RECURRENT)
        self._by_token = {window: pools[window] for window in layout.windows}
        # By page of recurrent state: how many tables have it. The allocator's count includes steps in flight too.
        self._state_sharers = Counter[int]()
        self._in_flight = {window: StepsInFlight(pool) for window, pool in pools.items()}
        self.page_tokens, self._pages_for = pools[WHOLE].page_tokens, pools[WHOLE].pages_for
        self.cache = PrefixCache(pools[WHOLE])
        # The copies of cached pages that the next step must make, and the pages that they hold until it is over.
        self.copies: list[PageCopy] = []
        self._copying: list[int] = []

    @property
    def used(self) -> int:
        """As full as the fullest pool, in pages of the WHOLE one."""
        total = self._pools[WHOLE].total
        return max(total - self._available(window) * total // pool.total for window, pool in self._pools.items())

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight[WHOLE])

    def launched(self) -> None:
        """The step must make `copies`."""
        for steps in self._in_flight.values():
            steps.launched()
        self._in_flight[WHOLE].release_later(self._copying)
        self.copies, self._copying = [], []

    def collected(self) -> None:
        for steps in self._in_flight.values():
            steps.collected()

    def can_hold(self, tokens: int) -> bool:
        """Whether a choice could grow to this length, if it were alone."""
        pages = self._pages_for(tokens)
        return all(
            (min(pages, self._layout.most_pages(window, self.page_tokens)) if window else pages) <= pool.total
            for window, pool in self._by_token.items()
        )

    def can_reserve(self, length: int, match: Match, choices: int = 0) -> bool:
        """With headroom for this many choices: a page of KV for each, and a state."""
        if self._states and (not self._states.free or choices > self._states.total):
            return False
        pages = self._pages_for(length) + choices
        return self._spare(length, match.pages) >= choices and all(
            pages - self._gone(window, length) <= self._pools[window].free for window in self._layout.windows[1:]
        )

    def reserve(self, length: int, match: Match) -> tuple[PageTables, int]:
        """Also returns how many positions come from the cache."""
        tables = {RECURRENT: tuple(self._states.allocate(1))} if self._states else {}
        self._state_sharers.update(tables.get(RECURRENT, ()))
        for window in self._layout.windows[1:]:
            gone = self._gone(window, length)
            tables[window] = (*[GONE] * gone, *self._pools[window].allocate(self._pages_for(length) - gone))
        held, shared, partial = match
        if partial is None or self._spare(length, shared) < self.cache.is_idle(partial):  # no room for it and its copy
            held, sources = len(shared) * self.page_tokens, []
        else:
            sources = self.cache.hold([*shared, partial])
        tables[WHOLE] = (*self.cache.hold(shared), *self.cache.allocate(self._pages_for(length) - len(shared)))
        if sources:
            target = tables[WHOLE][len(shared)]
            self.copies.append(PageCopy(sources[-1], target, WHOLE))
            self._copying += self._pools[WHOLE].share([target]) + sources[::-1]
        return PageTables(tables, published=len(shared)), held

    def publish(self, namespace: str, tokens: Tokens, sharers: Sequence[PageTables]) -> None:
        """Gives the cache the pages of these tokens, which `sharers` have in common, and whose KV is final.

        Where it already has such a page, they take that one: whoever holds a cached page must hold its ancestors.
        """
        size, first, stop = self.page_tokens, sharers[0].published, self._pages_for(len(tokens))
        if stop <= first:
            return
        own = sharers[0].by_window[WHOLE][:stop]
        kept = list(own)
        for index in range(first, stop):
            key = tokens[index * size : (index + 1) * size].tobytes()
            kept[index] = self.cache.publish(namespace, kept[index - 1] if index else None, key, own[index])
        swapped = [index for index in range(first, stop) if kept[index] != own[index]]
        for tables in sharers:
            self.cache.hold([kept[index] for index in swapped])
            self._in_flight[WHOLE].release_later(own[index] for index in swapped)
            tables.by_window = {**tables.by_window, WHOLE: (*kept, *tables.by_window[WHOLE][stop:])}
            tables.published = stop

    def fork(self, tables: PageTables, copy_last: bool) -> PageTables:
        for window, pages in tables.by_window.items():
            self._pools[window].share(_held(pages))
        self._state_sharers.update(tables.by_window.get(RECURRENT, ()))
        return PageTables(tables.by_window, copy_last, tables.published)

    def release(self, tables: PageTables, at_once: bool = False) -> None:
        """Unless `at_once`, when the steps in flight are over. The last page goes first, as the cache needs."""
        self._state_sharers.subtract(tables.by_window.get(RECURRENT, ()))
        for window, pages in tables.by_window.items():
            (self._pools[window].release if at_once else self._in_flight[window].release_later)(_held(pages)[::-1])

    def trim(self, tables: PageTables, stored: int) -> None:
        """Gives back the pages that no position from `stored` on can see."""
        for window in self._layout.windows[1:]:
            pages, gone = tables.by_window[window], self._gone(window, stored)
            if gone and pages[gone - 1] != GONE:
                self._in_flight[window].release_later(_held(pages[:gone]))
                tables.by_window = {**tables.by_window, window: (GONE,) * gone + pages[gone:]}

    def can_extend(self, wanted: Sequence[tuple[PageTables, int]]) -> bool:
        """Whether all these can grow to their lengths."""
        if states := self._states:  # the last holder of a shared state needs no copy
            writers = Counter(tables.by_window[RECURRENT][0] for tables, _ in wanted)
            if sum(min(count, self._state_sharers[page] - 1) for page, count in writers.items()) > states.free:
                return False
        new = sum(self._new_pages(tables, length) for tables, length in wanted)
        borrowers = [tables for tables, _ in wanted if tables.borrows_last]
        return all(
            new + sum(self._must_copy(tables, window) for tables in borrowers) <= self._available(window)
            for window in self._by_token
        )

    def extend(self, tables: PageTables, length: int) -> list[PageCopy]:
        """Returns the copies to make before anything is written."""
        new, copies = self._new_pages(tables, length), self._own_state(tables, self._states) if self._states else []
        if new or tables.borrows_last:
            grown = dict(tables.by_window)
            for window in self._by_token:
                pages = grown[window]
                if self._must_copy(tables, window):
                    copies.append(PageCopy(pages[-1], self._allocate(window, 1)[0], window))
                    self._in_flight[window].release_later(pages[-1:])
                    pages = (*pages[:-1], copies[-1].target)
                grown[window] = (*pages, *self._allocate(window, new))
            tables.by_window, tables.borrows_last = grown, False
        return copies

    def _own_state(self, tables: PageTables, states: PageAllocator) -> list[PageCopy]:
        """A step overwrites a state, so choices cannot go on sharing one."""
        if self._state_sharers[shared := tables.by_window[RECURRENT][0]] == 1:
            return []
        (own,) = states.allocate(1)
        self._state_sharers.update({shared: -1, own: 1})
        self._in_flight[RECURRENT].release_later([shared])
        tables.by_window = {**tables.by_window, RECURRENT: (own,)}
        return [PageCopy(shared, own, RECURRENT)]

    def _available(self, window: int) -> int:
        return self._pools[window].free + (self.cache.idle_pages if window == WHOLE else 0)

    def _allocate(self, window: int, count: int) -> list[int]:
        return (self.cache if window == WHOLE else self._pools[window]).allocate(count)

    def _spare(self, length: int, shared: Sequence[int]) -> int:
        """The WHOLE pages that would be left by a reservation that begins with these cached ones."""
        taken = self._pages_for(length) - len(shared) + sum(map(self.cache.is_idle, shared))
        return self._available(WHOLE) - taken

    def _gone(self, window: int, stored: int) -> int:
        return self._layout.first_needed(window, stored) // self.page_tokens

    def _new_pages(self, tables: PageTables, length: int) -> int:
        lacking = length - len(tables.by_window[WHOLE]) * self.page_tokens
        return self._pages_for(lacking) if lacking > 0 else 0

    def _must_copy(self, tables: PageTables, window: int) -> bool:
        return tables.borrows_last and self._pools[window].references(tables.by_window[window][-1]) > 1


def _held(pages: Sequence[int]) -> list[int]:
    return [page for page in pages if page != GONE]
