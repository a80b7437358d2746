"""Tensors that arrive as headers and bytes, from a client or from the worker that received a broadcast."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence

from common.net.bundles import BundleWriter, Item
from splitfill._tensors import ITEM_BYTES
from splitfill.errors import InvalidRequestError

MOST_TENSORS = 1 << 19
_LONGEST_NAME, _LARGEST_BYTES = 512, 1 << 36


def described(name: str, dtype: str, shape: Sequence[int]) -> Item:
    dtype = dtype.removeprefix("torch.")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise InvalidRequestError(f"A tensor's name must have 1 to {_LONGEST_NAME} characters.")
    if dtype not in ITEM_BYTES:
        raise InvalidRequestError(f"{name} has the type {dtype[:40]!r}. Give one of {', '.join(ITEM_BYTES)}.")
    if len(shape) > 8 or min(shape, default=0) < 0 or math.prod(shape) * ITEM_BYTES[dtype] > _LARGEST_BYTES:
        raise InvalidRequestError(f"{name} has the shape {list(shape[:9])}, which no model's tensor has.")
    return Item(name, dtype, list(shape), size=math.prod(shape) * ITEM_BYTES[dtype])


async def receive(writer: BundleWriter, item: Item, pieces: AsyncIterator[bytes]) -> None:
    """Takes pieces until the tensor is whole. None may reach into the next tensor."""
    if len(writer.items) >= MOST_TENSORS:
        raise InvalidRequestError(f"An update has at most {MOST_TENSORS} tensors.")
    writer.begin(item)
    left = item.size
    while left:
        piece = await anext(pieces, b"")
        if not 0 < len(piece) <= left:
            came = item.size - left + len(piece)
            raise InvalidRequestError(f"{item.name} takes {item.size} bytes by its type and shape, but {came} came.")
        await asyncio.to_thread(writer.write, piece)
        left -= len(piece)
