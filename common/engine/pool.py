"""The KV pool: what the layers keep for each token, as opaque words."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from common.cache.pages import PageCopy
from common.cache.state import RECURRENT, LayerState, StateLayout


def unpack(words: Tensor, state: LayerState) -> dict[str, Tensor]:
    """Views [slots, *shape] of one layer's [slots, words]."""
    views, offset = {}, 0
    for tensor in state.tensors:
        typed = words[:, offset : offset + tensor.words].view(getattr(torch, tensor.dtype))
        views[tensor.name] = typed[:, : math.prod(tensor.shape)].unflatten(1, tensor.shape)
        offset += tensor.words
    return views


class KvPool:
    """One rank's pages. Slot s is place s % page_slots of page s // page_slots."""

    def __init__(
        self, layout: StateLayout, pages: Mapping[int, int], page_slots: int, device: torch.device, ranks: int = 1
    ) -> None:
        """`pages` says, by window, how many pages the layers have."""
        self.layout, self.pages, self.page_slots = layout, pages, page_slots
        heads = -(-layout.recurrent_heads // ranks)
        # For each of the layout's stacks: the slots of a page, and [layers, slots, words].
        self.slots_in_page = [heads if stack.window == RECURRENT else page_slots for stack in layout.stacks]
        self.stacks = [
            torch.empty(len(stack.layers), pages[stack.window] * slots, stack.words, dtype=torch.int32, device=device)
            for stack, slots in zip(layout.stacks, self.slots_in_page, strict=True)
        ]
        self._words: dict[int, Tensor] = {}
        # For each recurrent layer: [pages, heads, words].
        self.states: list[Tensor] = []
        for stack, stored in zip(layout.stacks, self.stacks, strict=True):
            if stack.window == RECURRENT:
                self.states = list(torch.unflatten(stored.view(torch.float32), 1, (-1, heads)))
            else:
                self._words |= zip(stack.layers, stored, strict=True)
        self.layers = [unpack(self._words[layer], state) for layer, state in enumerate(layout.layers)]
        self.nbytes = sum(stored.nbytes for stored in self.stacks)

    def paged(self, layer: int) -> Tensor:
        """[pages, page_slots, words]"""
        return torch.unflatten(self._words[layer], 0, (-1, self.page_slots))

    def copy(self, copies: Iterable[PageCopy]) -> None:
        for source, target, window in copies:
            for stack, stored, slots in zip(self.layout.stacks, self.stacks, self.slots_in_page, strict=True):
                if window == stack.window or (window is None and stack.window != RECURRENT):
                    pages = torch.unflatten(stored, 1, (-1, slots))
                    pages[:, target] = pages[:, source]

    def read(self, stack: int, slots: Tensor, into: Tensor | None = None) -> Tensor:
        """A copy, [tokens, layers, words]."""
        return torch.index_select(self.stacks[stack].transpose(0, 1), 0, slots, out=into)

    def write(self, stack: int, slots: Tensor, layers: range, words: Tensor) -> None:
        target = self.stacks[stack][layers.start : layers.stop].transpose(0, 1)
        target.index_copy_(0, slots, words.view(len(slots), len(layers), -1))
