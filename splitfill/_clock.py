"""Time as a process has lived it, for deadlines that judge another process."""

# A longer gap between two readings means that the reader itself was paused or starved.
LONGEST_GAP_S = 1.0


class AwakeClock:
    """Leaves out the time for which this process did not run, as under `docker pause` or in a suspended machine.

    Advance it at least once a second. It starts at 0.
    """

    def __init__(self) -> None:
        self.now_s = 0.0
        self._last_reading_s: float | None = None

    def advance(self, monotonic_s: float) -> float:
        if self._last_reading_s is not None:
            self.now_s += min(monotonic_s - self._last_reading_s, LONGEST_GAP_S)
        self._last_reading_s = monotonic_s
        return self.now_s
