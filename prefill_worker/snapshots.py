"""The pages of recurrent state in a prefill group: one for each running prompt, and the cache's snapshots.

A recurrent layer can go on only from a position whose state was kept, and a state is as large as the KV of thousands
of tokens. So snapshots are taken only at the ends of prompts, and where prompts fork.
"""

import bisect
from collections import OrderedDict
from typing import NamedTuple

from common.cache.pages import NO_PAGE, PageAllocator, StatePages, StepsInFlight
from common.cache.prefix_cache import TOKEN_BYTES, common_tokens
from prefill_worker.prompt import WORTH_WAITING, Prompt

# A step finishes at most this many prompts whose state it must ship.
MOST_SHIPPED = 8


class _Prefix(NamedTuple):
    namespace: str
    key: bytes

    def begins(self, other: "_Prefix") -> bool:
        return self.namespace == other.namespace and other.key.startswith(self.key)


def _prefix(prompt: Prompt, tokens: int | None = None) -> _Prefix:
    return _Prefix(prompt.job.namespace, prompt.key if tokens is None else prompt.key[: tokens * TOKEN_BYTES])


class Snapshots:
    """A snapshot is entered when its step is planned, since any step that reads it runs after that one."""

    def __init__(self, pages: PageAllocator, caching: bool) -> None:
        self._pages, self.in_flight = pages, StepsInFlight(pages)
        # Each running prompt may need a second page, for a fork.
        self._room = pages.total // 2 if caching else pages.total
        self._kept: OrderedDict[_Prefix, int] = OrderedDict()  # least recently used first
        # Those that wait or run, in order, with whether each needs the state at its end.
        self._prompts: list[tuple[_Prefix, bool]] = []

    def add(self, prompt: Prompt) -> None:
        bisect.insort(self._prompts, (_prefix(prompt), prompt.job.ships_kv))

    def remove(self, prompt: Prompt) -> None:
        del self._prompts[bisect.bisect_left(self._prompts, (_prefix(prompt), prompt.job.ships_kv))]
        self.in_flight.release_later({prompt.state.source, prompt.state.target} - {NO_PAGE})
        self._room += prompt.state.target != NO_PAGE

    def flush(self) -> None:
        self.in_flight.release_later(self._kept.values())
        self._kept.clear()

    def resumable(self, prompt: Prompt, tokens: int) -> int:
        """How much the prompt can take from a cache that has the KV of this many of its tokens."""
        if tokens == prompt.job.rows and not prompt.job.ships_kv:
            return tokens
        whole = _prefix(prompt, tokens)
        return max((len(kept.key) for kept in self._kept if kept.begins(whole)), default=0) // TOKEN_BYTES

    def start(self, prompt: Prompt, cached: int, fork: int) -> bool:
        """Gives the prompt its pages, if there are any. `fork` is where it leaves the cache's KV."""
        source, target = self._kept.get(_prefix(prompt, cached), NO_PAGE), NO_PAGE
        if cached < prompt.job.rows:
            if not self._room or (target := self._allocate(sparing=source)) == NO_PAGE:
                return False
            self._room -= 1
        if source != NO_PAGE:
            self._pages.share([source])
            self._kept.move_to_end(_prefix(prompt, cached))
        prompt.state, prompt.snapshot_at = StatePages(source, target), cached
        # Scores that start late mark the end of a context, which other prompts may come to share.
        prompt.forks = {fork, prompt.job.scored_prompt.start}
        return True

    def aim(self, ready: list[Prompt], rows: int) -> list[Prompt]:
        """Stops each prompt's next chunk at its next fork. Returns those that a step of `rows` may take."""
        for prompt in ready:
            first, end = max(prompt.planned + 1, prompt.snapshot_at + WORTH_WAITING), prompt.job.rows
            prompt.stop = end
            if prompt.publishes and first < end:
                prompt.forks.add(self._next_fork(prompt, first))
                prompt.stop = min(fork for fork in (end, *prompt.forks) if fork >= first)
        shipping = [each for each in ready if each.job.ships_kv and each.reach(rows) == each.job.rows]
        later = set(sorted(shipping, key=lambda prompt: prompt.job.age_order)[MOST_SHIPPED:])
        return [prompt for prompt in ready if prompt not in later]

    def advance(self, prompt: Prompt, stop: int) -> StatePages:
        """The pages of the chunk that computes up to `stop`. Its step must be in flight."""
        (source, own), target = prompt.state, prompt.state.target
        if stop == prompt.stop and prompt.publishes:
            prompt.snapshot_at = stop
            if (prefix := _prefix(prompt, stop)) not in self._kept:
                page = self._pages.share([own])[0] if stop == prompt.job.rows else self._allocate()
                if page != NO_PAGE:
                    target = self._kept[prefix] = page
        if source not in (NO_PAGE, own):
            self.in_flight.release_later([source])
        if target != own:
            self._pages.share([target])
        prompt.state = StatePages(target, own)
        return StatePages(source, target)

    def _next_fork(self, prompt: Prompt, first: int) -> int:
        """The first position from `first` on at which another prompt will want this one's state."""
        prefix, whole, prompts = _prefix(prompt, first), _prefix(prompt), self._prompts
        low = bisect.bisect_left(prompts, (prefix, False))
        high = bisect.bisect_left(prompts, True, low, key=lambda other: not prefix.begins(other[0]))
        while low < high - 1 and not prompts[low][1] and prompts[low][0].begins(whole):  # the cache will have all of it
            low += 1
        return min(common_tokens(whole.key, prompts[at][0].key) for at in (low, high - 1))

    def _allocate(self, sparing: int = NO_PAGE) -> int:
        """At the cost of the oldest snapshot, and if possible of one that no present prompt begins with."""
        if not self._pages.free:
            idle = [kept for kept, page in self._kept.items() if self._pages.references(page) == 1 and page != sparing]
            if not idle:
                return NO_PAGE
            self._pages.release([self._kept.pop(next((kept for kept in idle if not self._is_wanted(kept)), idle[0]))])
        return self._pages.allocate(1)[0]

    def _is_wanted(self, prefix: _Prefix) -> bool:
        at = bisect.bisect_left(self._prompts, (prefix, False))
        return at < len(self._prompts) and prefix.begins(self._prompts[at][0])
