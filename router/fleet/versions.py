"""Which weights made which positions of a choice."""

import bisect


class Versions:
    __slots__ = ("_released", "_starts", "_unreleased", "_versions")

    def __init__(self, first_position: int) -> None:
        self._released = first_position
        self._starts: list[int] = []
        self._versions: list[str] = []
        # By the first position of a fragment. They come in any order.
        self._unreleased: dict[int, str] = {}

    def note(self, start: int, version: str) -> None:
        goes_on = start == self._released and self._versions and self._versions[-1] == version
        if start >= self._released and not goes_on:
            self._unreleased[start] = version

    def release(self, stop: int) -> str:
        """Returns the version of the last position."""
        self._released = stop
        for start in sorted(start for start in self._unreleased if start < stop) if self._unreleased else ():
            version = self._unreleased.pop(start)
            if self._versions[-1:] != [version]:
                self._starts.append(start)
                self._versions.append(version)
        return self._versions[-1]

    def restart(self) -> None:
        self._unreleased.clear()

    def runs(self, start: int, stop: int) -> list[tuple[int, int, str]]:
        """Cuts released positions where their version changes."""
        if start >= stop or not self._starts:
            return []
        if start >= self._starts[-1]:
            return [(start, stop, self._versions[-1])]
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        cuts = [start, *self._starts[first + 1 : last], stop]
        return list(zip(cuts, cuts[1:], self._versions[first:last], strict=False))
