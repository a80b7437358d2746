"""A record holds one position's token and scores. Arrays of records are how results travel."""

from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Records: TypeAlias = NDArray[np.void]
Tokens: TypeAlias = NDArray[np.int32]
# The one column whose cells differ in size. They are objects, which masks.py reads and writes.
MASKS = "sampling_masks"


class Columns(NamedTuple):
    """Which scores a record has beside its token id. What was not asked for does not exist."""

    logprob: bool = False
    rank: bool = False
    entropy: bool = False
    top_k: int = 0
    named: int = 0
    mask: bool = False

    @property
    def without_mask(self) -> "Columns":
        return self._replace(mask=False) if self.mask else self

    @property
    def dtype(self) -> np.dtype[np.void]:
        return _dtype(self)


@lru_cache(maxsize=1024)
def _dtype(columns: Columns) -> np.dtype[np.void]:
    # But for the masks, the names are those of the public Span, and every cell is a 32-bit word.
    fields: list[tuple[Any, tuple[Any, ...]]] = [
        (True, ("token_ids", "<i4")),
        (columns.logprob, ("logprobs", "<f4")),
        (columns.rank, ("ranks", "<i4")),
        (columns.entropy, ("entropies", "<f4")),
        (columns.top_k, ("top_ids", "<i4", (columns.top_k,))),
        (columns.top_k, ("top_logprobs", "<f4", (columns.top_k,))),
        (columns.named, ("named_logprobs", "<f4", (columns.named,))),
        (columns.mask, (MASKS, object)),
    ]
    return np.dtype([field for wanted, field in fields if wanted])


TOKENS_ONLY = Columns()


def bare(tokens: Tokens) -> Records:
    return np.ascontiguousarray(tokens).view(TOKENS_ONLY.dtype)


def null_record(columns: Columns, token: int) -> Records:
    """Position 0's, which nothing predicts."""
    record = _null_words(columns).copy()
    record[0] = token
    return record.view(columns.dtype)


@lru_cache(maxsize=1024)
def _null_words(columns: Columns) -> NDArray[np.int32]:
    record = np.empty(1, columns.dtype)
    for name in columns.dtype.names or ():
        record[name] = {"token_ids": 0, "ranks": 0, "top_ids": -1}.get(name, np.nan)
    return record.view(np.int32)


def narrow(records: Records, source: Columns, target: Columns) -> Records:
    """A copy with only the target's columns, and only the first of the top and named ones."""
    words = records.view(np.int32).reshape(len(records), source.dtype.itemsize // 4)
    narrowed: Records = words.take(_words(source, target), axis=1).view(target.dtype)[:, 0]
    return narrowed


@lru_cache(maxsize=4096)
def _words(source: Columns, target: Columns) -> NDArray[np.intp]:
    numbered = np.arange(source.dtype.itemsize // 4, dtype=np.int32).view(source.dtype)
    picked = [
        numbered[name].view(np.int32).ravel()[: target.dtype[name].itemsize // 4] for name in target.dtype.names or ()
    ]
    return np.concatenate(picked).astype(np.intp)
