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
        self._covered = bytearray()
        if 0 in positions and known_tokens is not None:
            self._records = null_record(columns, int(known_tokens[0]))
            self._covered = bytearray(b"\1")
            self.released = 1
        self._tokens: Tokens = self._records["token_ids"]
        # Where the prefix without gaps ends, released or not.
        self.covered = self.released
        self.complete = self.released >= positions.stop

    def write(self, fragment: Fragment) -> None:
        """Takes duplicates and empty fragments, and drops those of older attempts."""
        positions, start = fragment.positions, self.positions.start
        if fragment.lease.attempt < self.attempt or not positions:
            return
        first, last = positions.start - start, positions[-1] - start
        self._check(fragment, first, last)
        if last >= len(self._covered):
            self._grow(last + 1)
        if first == last and not self._covered[first]:  # a decode step's; numpy's slices take several times as long
            self._records[first], self._covered[first] = fragment.records[0], True
        else:
            self._merge(slice(first, last + 1, positions.step), fragment)
        gap = self._covered.find(0, self.covered - start)
        self.covered = start + (len(self._covered) if gap < 0 else gap)

    def release(self) -> range:
        """Makes the covered prefix final, and returns the positions that this added."""
        added = range(self.released, self.covered)
        self.released, self.complete = self.covered, self.covered >= self.positions.stop
        return added

    def read(self, start: int, stop: int) -> Records:
        if start < self.positions.start or stop > self.released:
            raise ProtocolError(f"Positions {start} to {stop} were read, but {self.released} has no result.")
        return self._records[start - self.positions.start : stop - self.positions.start]

    def token_at(self, position: int) -> int:
        """Of a released position."""
        token: int = self._tokens.item(position - self.positions.start)
        return token

    def restart(self, attempt: int) -> None:
        """Forgets all that is unreleased. From here on only this attempt's fragments count."""
        self.attempt, self.covered = attempt, self.released
        np.frombuffer(self._covered, np.bool_)[self.released - self.positions.start :] = False

    def _merge(self, rows: slice, fragment: Fragment) -> None:
        covered, records = np.frombuffer(self._covered, np.bool_)[rows], self._records[rows]
        if not covered.any():
            records[:] = fragment.records
        elif (records["token_ids"] != fragment.records["token_ids"])[covered].any():
            raise ProtocolError(f"Two fragments disagree on the tokens of positions {fragment.positions}.")
        else:
            records[~covered] = fragment.records[~covered]
        covered[:] = True

    def _check(self, fragment: Fragment, first_row: int, last_row: int) -> None:
        positions = fragment.positions
        if fragment.lease.attempt > self.attempt:
            raise ProtocolError(f"A fragment names attempt {fragment.lease.attempt}, which was never opened.")
        if fragment.columns != self.columns:
            raise ProtocolError(f"A fragment has {fragment.columns}, but the request asks for {self.columns}.")
        if first_row < 0 or last_row >= len(self.positions):
            raise ProtocolError(f"A fragment covers {positions}, outside the request's {self.positions}.")
        if self._known_tokens is not None:
            expected = self._known_tokens[positions.start : positions.stop : positions.step]
            if (fragment.records["token_ids"] != expected).any():
                raise ProtocolError(f"A fragment for {positions} is about other tokens than the prompt's.")

    def _grow(self, rows: int) -> None:
        held = len(self._covered)
        size = min(max(rows, 2 * held, 64), len(self.positions))
        records = np.empty(size, self.columns.dtype)
        records[:held] = self._records
        self._records, self._tokens = records, records["token_ids"]
        self._covered = self._covered + bytes(size - held)
