"""Chooses how to spread a model over cards. The workers' own sizing says what fits."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from splitfill.settings import MOST_RANKS


class Layout(NamedTuple):
    """Its fields are settings."""

    prefill: int = 1
    cp: int = 1
    decode: int = 1
    decode_ranks: int = 1
    shard_weights: bool = False

    @property
    def processes(self) -> int:
        return self.prefill * self.cp + self.decode * self.decode_ranks

    @property
    def groups(self) -> dict[str, tuple[int, int]]:
        """By role: how many, and of how many ranks."""
        decode = {"decode": (self.decode, self.decode_ranks)} if self.decode else {}
        return {"prefill": (self.prefill, self.cp)} | decode

    @property
    def flags(self) -> list[str]:
        given = {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}
        pairs = ((f"--{name.replace('_', '-')}", value) for name, value in given.items())
        return [word for flag, value in pairs for word in ([flag] if value is True else [flag, str(value)])]


class Chooser:
    def __init__(self, holds: Callable[[str, Layout], bool], divisible: bool) -> None:
        """`holds` says whether a group of that role, in that layout, has room for its weights and a long sequence."""
        self._holds, self._divisible = holds, divisible

    def smallest(self, generates: bool) -> Layout | None:
        """On the fewest cards. Whole weights win a tie, since they need no exchange of rows."""
        found = (self._smallest(Layout(decode=int(generates), shard_weights=way)) for way in {False, self._divisible})
        return min(filter(None, found), key=lambda each: (each.processes, each.shard_weights), default=None)

    def _smallest(self, layout: Layout) -> Layout | None:
        most = MOST_RANKS if layout.shard_weights else 1  # ranks with whole weights add no room for one request
        ranks = _fewest(lambda n: self._holds("decode", layout._replace(decode_ranks=n)), most) if layout.decode else 1
        cp = ranks and _fewest(lambda n: self._holds("prefill", layout._replace(cp=n)), MOST_RANKS)
        return layout._replace(cp=cp, decode_ranks=ranks) if cp and ranks else None

    def filled(self, least: Layout, cards: int) -> Layout:
        """As many copies as fit. Cards that are left widen divided groups, or else add workers."""
        copies = cards // least.processes
        layout = least._replace(prefill=copies, decode=copies * least.decode)
        if not least.shard_weights:
            more, left = divmod(cards - layout.processes, layout.cp)
            return layout._replace(prefill=copies + more, decode=layout.decode and copies + left)
        while True:
            name = "decode_ranks" if layout.decode and layout.decode_ranks < layout.cp else "cp"
            wider = layout._replace(**{name: getattr(layout, name) + 1})
            if wider.processes > cards or getattr(wider, name) > MOST_RANKS:
                return layout
            if not self._holds("prefill" if name == "cp" else "decode", wider):
                return layout
            layout = wider


def _fewest(enough: Callable[[int], bool], most: int) -> int | None:
    """By doubling first: steps grow with a group, so a very wide one may have less room than a narrower."""
    count = 1
    while count <= most and not enough(count):
        count *= 2
    return bisect.bisect_left(range(count), True, count // 2 + 1, key=enough) if count <= most else None
