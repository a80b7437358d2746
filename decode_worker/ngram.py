"""Drafts from a choice's own context: what followed the last time that its latest tokens came up."""

import numpy as np

from common.protocol.records import Tokens

SHORTEST_MATCH, LONGEST_MATCH = 2, 16


class PromptLookup:
    """It follows one earlier passage for as long as the choice does, and searches only when that ends."""

    __slots__ = ("_length", "_source", "matched")

    def __init__(self) -> None:
        # The log before `_length` ends in the `matched` tokens that come before `_source`.
        self._length = self._source = self.matched = 0

    def follow(self, log: Tokens, length: int) -> list[tuple[int, bool]]:
        """Moves on to `length`. For each guess that this tests, gives the length of its match and whether it held."""
        if length == self._length:
            return []
        guesses = []
        while self.matched and self._length < length:
            held = bool(log[self._source] == log[self._length])
            guesses.append((self.matched, held))
            self.matched = min(self.matched + 1, LONGEST_MATCH) if held else 0
            self._source, self._length = self._source + 1, self._length + 1
        self._length = length
        if not self.matched:
            self._search(log, length)
        return guesses

    def draft(self, log: Tokens, count: int) -> list[int]:
        """A passage that runs into the present repeats."""
        passage: list[int] = log[self._source : min(self._source + count, self._length)].tolist()
        return (passage * count)[:count]

    def _search(self, log: Tokens, length: int) -> None:
        """The latest of the longest matches."""
        ends = np.flatnonzero(log[: length - 1] == log[length - 1])
        matched = 1
        while matched < LONGEST_MATCH and len(ends):
            longer = ends[ends >= matched]
            longer = longer[log[longer - matched] == log[length - 1 - matched]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched >= SHORTEST_MATCH:
            self._source, self.matched = int(ends[-1]) + 1, matched
