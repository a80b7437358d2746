"""Warm-up jobs that use every kernel of the head. A card runs them before it serves, which compiles those."""

from collections.abc import Iterator

import numpy as np

from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.records import Columns


def warm_up_jobs(length: int, max_tokens: int) -> Iterator[Job]:
    own, everything = Scoring(Columns(logprob=True), start=1), Scoring(Columns(True, True, True, top_k=2), start=1)
    for number, (sampling, scoring) in enumerate(
        [
            (Sampling(max_tokens, temperature=0), own),
            (Sampling(max_tokens, top_k=2), everything),
            (Sampling(max_tokens, top_p=0.9), everything),
        ]
    ):
        yield Job(Lease("warm-up", number), np.zeros(length, np.int32), length, (0,), sampling, scoring, scoring)
