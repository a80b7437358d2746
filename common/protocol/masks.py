"""Sampling masks: the ids that a token was drawn from. A record holds one as bytes, in the shorter of two forms.

Most are a few ids, as rising int32. A wide one is minus its count, then a bit for each id of the vocabulary, so none
is much over an eighth of a byte an id.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from common.protocol.records import MASKS, Columns, Records, Tokens


def from_bitmap(bitmap: NDArray[np.uint8]) -> bytes:
    """Id 0 is the lowest bit of the first byte."""
    if 4 * (count := int(np.bitwise_count(bitmap).sum())) > len(bitmap):
        return (-count).to_bytes(4, "little", signed=True) + bitmap.tobytes()
    return _set_bits(bitmap).tobytes()


def ids_of(mask: bytes) -> Tokens:
    """In rising order."""
    return _set_bits(np.frombuffer(mask, np.uint8, offset=4)) if _first_word(mask) < 0 else np.frombuffer(mask, "<i4")


def size_of(mask: bytes) -> int:
    """The number of its ids."""
    return -first if (first := _first_word(mask)) < 0 else len(mask) // 4


def masks_of(records: Records) -> Sequence[bytes]:
    """Empty if the records have none."""
    return records[MASKS].tolist() if records.dtype.hasobject else ()


def with_masks(records: Records, columns: Columns, masks: Sequence[bytes]) -> Records:
    """`records` has all of these columns but the masks."""
    whole = _copy(records, columns.dtype, records.dtype)
    whole[MASKS] = np.array(masks, object)
    return whole


def without_masks(records: Records, columns: Columns) -> Records:
    words = columns.without_mask.dtype
    return _copy(records, words, words)


def _copy(records: Records, target: np.dtype[np.void], fields: np.dtype[np.void]) -> Records:
    copied = np.empty(len(records), target)
    for name in fields.names or ():
        copied[name] = records[name]
    return copied


def _first_word(mask: bytes) -> int:
    return int.from_bytes(mask[:4], "little", signed=True)


def _set_bits(bitmap: NDArray[np.uint8]) -> Tokens:
    return np.flatnonzero(np.unpackbits(bitmap, bitorder="little").view(np.bool_)).astype(np.int32)
