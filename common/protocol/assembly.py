"""The one assembler: it puts results at their addresses, whatever order they come in."""

import numpy as np

from common.protocol.messages import Fragment, ProtocolError
from common.protocol.records import Columns, Records, Tokens, null_record


class Assembler:
    """Collects the records of `positions`, for a prompt or for one choice's output.

    A record is released once all before it have been, and is final from then on. `known_tokens`,
    indexed by position, is given for a prompt; output tokens only have to agree with each other.
    """

    def __init__(
        self, positions: range, columns: Columns, known_tokens: Tokens | None = None, attempt: int = 0
    ) -> None:
        self.positions = positions
        self.columns = columns
        self.attempt = attempt
        # Positions below this one are released.
        self.released = positions.start
        self._known_tokens = known_tokens
        # Both grow as fragments come, so that a waiting request costs nothing.
        self._records: Records = np.empty(0, columns.dtype)
        self._covered = np.zeros(0, np.bool_)
        if 0 in positions and known_tokens is not None:
            self._records = null_record(columns, int(known_tokens[0]))
            self._covered = np.ones(1, np.bool_)
            self.released = 1

    @property
    def complete(self) -> bool:
        return self.released >= self.positions.stop

    @property
    def covered(self) -> int:
        """Where the prefix without gaps ends, released or not."""
        ahead = self._covered[self.released - self.positions.start :]
        if not len(ahead):
            return self.released
        gap = int(ahead.argmin())
        return self.released + (len(ahead) if ahead[gap] else gap)

    def write(self, fragment: Fragment) -> None:
        """Takes duplicates and empty fragments, and drops those of older attempts."""
        positions = fragment.positions
        if fragment.lease.attempt < self.attempt or not positions:
            return
        self._check(fragment)
        first = self.positions.start
        rows = slice(positions[0] - first, positions[-1] - first + 1, positions.step)
        self._grow(rows.stop)
        covered, records = self._covered[rows], self._records[rows]
        if not covered.any():
            records[:] = fragment.records
        elif (records["token_ids"] != fragment.records["token_ids"])[covered].any():
            raise ProtocolError(f"Two fragments disagree on the tokens of positions {positions}.")
        else:
            records[~covered] = fragment.records[~covered]
        covered[:] = True

    def release(self) -> range:
        """Makes the covered prefix final, and returns the positions that this added."""
        before, self.released = self.released, self.covered
        return range(before, self.released)

    def read(self, start: int, stop: int) -> Records:
        if start < self.positions.start or stop > self.released:
            raise ProtocolError(f"Positions {start} to {stop} were read, but {self.released} has no result.")
        return self._records[start - self.positions.start : stop - self.positions.start]

    def restart(self, attempt: int) -> None:
        """Forgets all that is unreleased. From here on only this attempt's fragments count."""
        self.attempt = attempt
        self._covered[self.released - self.positions.start :] = False

    def _check(self, fragment: Fragment) -> None:
        positions = fragment.positions
        if fragment.lease.attempt > self.attempt:
            raise ProtocolError(f"A fragment names attempt {fragment.lease.attempt}, which was never opened.")
        if fragment.columns != self.columns:
            raise ProtocolError(f"A fragment has {fragment.columns}, but the request asks for {self.columns}.")
        if positions[0] not in self.positions or positions[-1] not in self.positions:
            raise ProtocolError(f"A fragment covers {positions}, outside the request's {self.positions}.")
        if self._known_tokens is not None:
            expected = self._known_tokens[positions.start : positions.stop : positions.step]
            if (fragment.records["token_ids"] != expected).any():
                raise ProtocolError(f"A fragment for {positions} is about other tokens than the prompt's.")

    def _grow(self, rows: int) -> None:
        held = len(self._covered)
        if rows > held:
            size = min(max(rows, 2 * held, 64), len(self.positions))
            records, covered = np.empty(size, self.columns.dtype), np.zeros(size, np.bool_)
            records[:held], covered[:held] = self._records, self._covered
            self._records, self._covered = records, covered
