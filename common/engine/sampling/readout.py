"""What the head is asked for: which rows of a step become which results."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.protocol.jobs import PROMPT, Job, Scoring
from common.protocol.records import Tokens


class Readout(NamedTuple):
    job: Job
    # PROMPT scores known tokens. Any other choice draws one token, and scores it.
    choice: int
    # Rows of the step's hidden states; row i predicts the token at positions[i].
    rows: range
    positions: range
    # The sequence so far. For a draw, the last token may still be on the device, and is taken from there.
    tokens: Tokens
    scoring: Scoring
    # For a constrained draw: a bit for each id that it may take, lowest first. If there is none, `fault` says why.
    allowed: NDArray[np.uint8] | None = None
    fault: str = ""

    @property
    def draws(self) -> bool:
        return self.choice != PROMPT

    def part(self, rows: slice) -> "Readout":
        return self._replace(rows=self.rows[rows], positions=self.positions[rows])
