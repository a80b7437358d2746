"""The KV pool: what the layers keep for each token, as rows of opaque words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from common.cache.pages import PageCopy


class TokenState(NamedTuple):
    """A tensor that a layer stores for every token."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def words(self) -> int:
        """Its room in a row, in 32-bit words; the next tensor starts on a 16-byte boundary."""
        return -(-math.prod(self.shape) * self.dtype.itemsize // 16) * 4


def row_words(layer_states: Sequence[Sequence[TokenState]]) -> int:
    return max(sum(state.words for state in states) for states in layer_states)


def unpack(rows: Tensor, states: Sequence[TokenState]) -> dict[str, Tensor]:
    """Views [slots, *shape] of one layer's rows [slots, words]."""
    views, offset = {}, 0
    for state in states:
        typed = rows[:, offset : offset + state.words].view(state.dtype)
        views[state.name] = typed[:, : math.prod(state.shape)].unflatten(1, state.shape)
        offset += state.words
    return views


class KvPool:
    """One rank's pages. Slot s is row s % page_slots of page s // page_slots."""

    def __init__(
        self, layer_states: Sequence[Sequence[TokenState]], pages: int, page_slots: int, device: torch.device
    ) -> None:
        self.layer_states = layer_states
        self.pages, self.page_slots = pages, page_slots
        shape = (len(layer_states), pages * page_slots, row_words(layer_states))
        self.rows = torch.empty(shape, dtype=torch.int32, device=device)
        self.layers = [unpack(rows, states) for rows, states in zip(self.rows, layer_states, strict=True)]
        self.row_bytes = 4 * shape[2]
        self.token_bytes = self.row_bytes * shape[0]

    def paged(self, layer: int) -> Tensor:
        """[pages, page_slots, words]"""
        return self.rows[layer].view(self.pages, self.page_slots, -1)

    def copy(self, copies: Sequence[PageCopy]) -> None:
        pages = self.rows.unflatten(1, (self.pages, self.page_slots))
        for source, target in copies:
            pages[:, target] = pages[:, source]

    def read(self, slots: Tensor, into: Tensor | None = None) -> Tensor:
        """A copy, [tokens, layers, words]."""
        return torch.index_select(self.rows.transpose(0, 1), 0, slots, out=into)

    def write(self, slots: Tensor, layers: range, words: Tensor) -> None:
        target = self.rows[layers.start : layers.stop].transpose(0, 1)
        target.index_copy_(0, slots, words.view(len(slots), len(layers), -1))
