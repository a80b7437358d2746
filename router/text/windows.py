"""Tokenizes a long text in overlapping windows, into the very tokens that it has as a whole.

A window is wrong only near its ends. So two are joined in the middle of their overlap, and only if they agree on every
token there. A pre-tokenizer looks as far as a run of like characters lasts, so they are never joined inside a run.
Where there is no such place, the window grows.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

WINDOW_CHARS = 1 << 14
# How far from a window's end its tokens are in doubt. An overlap is four of these.
MARGIN_CHARS = 256


class TooLongError(Exception):
    """The start of a text already has more tokens than the whole may."""


class Window(NamedTuple):
    start: int
    stop: int
    # The tokenizer's Encoding of text[start:stop].
    encoding: Any

    def offset(self, token: int) -> int:
        return self.start + int(self.encoding.token_to_chars(token)[0])

    def token_at(self, offset: int) -> int:
        """The first that starts there or later."""
        return bisect_left(range(len(self.encoding)), offset, key=self.offset)


def windows(text: str, encode: Callable[[str], Any], most_tokens: float) -> Iterator[tuple[Window, slice]]:
    """Each window, and which of its tokens are the text's."""

    def window(start: int, chars: int) -> Window:
        return Window(start, min(start + chars, len(text)), encode(text[start : start + chars]))

    current, first, count = window(0, WINDOW_CHARS), 0, 0
    while current.stop < len(text):
        overlap = current.token_at(current.stop - 4 * MARGIN_CHARS)
        if count + overlap - first > most_tokens:
            raise TooLongError
        if first < overlap < len(current.encoding):
            following = window(current.offset(overlap), WINDOW_CHARS)
            if joint := _joint(text, current, following):
                yield current, slice(first, joint[0])
                count += joint[0] - first
                current, first = following, joint[1]
                continue
        # Twice as long, or as long as it takes at this rate to pass the limit.
        chars, room = current.stop - current.start, most_tokens - count + first
        enough = 1.05 * chars * room / max(overlap, 1) + WINDOW_CHARS
        current = window(current.start, int(min(2 * chars, enough)))
    yield current, slice(first, len(current.encoding))


def _joint(text: str, left: Window, right: Window) -> tuple[int, int] | None:
    """The index in each window of a token at which one can take over from the other."""
    low, high = right.start + MARGIN_CHARS, left.stop - MARGIN_CHARS
    ours, theirs = (range(window.token_at(low), window.token_at(high)) for window in (left, right))
    offsets = list(map(left.offset, ours))
    if offsets != list(map(right.offset, theirs)):
        return None
    if left.encoding.ids[ours.start : ours.stop] != right.encoding.ids[theirs.start : theirs.stop]:
        return None
    for index in range(1, len(offsets) - 1):
        before, offset = offsets[index - 1 : index + 1]
        if before < offset and len(set(map(_kind, text[before : offset + 1]))) > 1:
            return ours[index], theirs[index]
    return None


def _kind(character: str) -> str:
    category = unicodedata.category(character)[0]
    return " " if character.isspace() else "L" if category in "LM" else "N" if category == "N" else "."
