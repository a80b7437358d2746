"""What each layer keeps. Pools, gathering and shipping follow these declarations, and know no family."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# In place of a window: the layer sees the whole context.
WHOLE = 0
# In place of a window: the layer keeps a state of fixed size. A page is one sequence's, and has a slot for each head.
RECURRENT = -1
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


class TokenTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def words(self) -> int:
        """Its room in a slot, in 32-bit words; the next tensor starts on a 16-byte boundary."""
        return -(-math.prod(self.shape) * _ITEM_BYTES[self.dtype] // 16) * 4


class LayerState(NamedTuple):
    tensors: tuple[TokenTensor, ...]
    # A query sees this many positions, its own included.
    window: int = WHOLE

    @property
    def words(self) -> int:
        return sum(tensor.words for tensor in self.tensors)


class RecurrentState(NamedTuple):
    heads: int
    # For each head, in float32.
    words: int


class Stack(NamedTuple):
    """The layers that have one window and one width. They are stored and shipped as one array.

    Recurrent layers are numbered apart, and in their stack heads take the place of tokens.
    """

    window: int
    words: int
    layers: tuple[int, ...]

    @property
    def token_bytes(self) -> int:
        return 4 * self.words * len(self.layers)


class StateLayout:
    def __init__(
        self, layers: Sequence[LayerState], block_tokens: int = 0, recurrent: Sequence[RecurrentState] = ()
    ) -> None:
        """A model that decodes in blocks of `block_tokens` may have to run a block again from its start."""
        self.layers, self._block_tokens = layers, block_tokens
        kinds = [(layer.window, layer.words) for layer in layers]
        self.stacks = [
            Stack(*kind, tuple(index for index, own in enumerate(kinds) if own == kind)) for kind in sorted(set(kinds))
        ]
        # WHOLE comes first, and is there even if no layer has it: its pages measure a sequence's length.
        self.windows = sorted({WHOLE, *(layer.window for layer in layers)})
        self.token_bytes = sum(stack.token_bytes for stack in self.stacks)
        self.recurrent_heads = 0
        if recurrent:
            ((self.recurrent_heads, words),) = set(recurrent)
            self.stacks.append(Stack(RECURRENT, words, tuple(range(len(recurrent)))))

    def state_bytes(self, ranks: int = 1) -> int:
        """Of a page of recurrent state, on one of a group's ranks."""
        return -(-self.recurrent_heads // ranks) * self.window_bytes(RECURRENT)

    def shipped(self, stack: Stack, length: int, held: int) -> range:
        """The positions, or the heads, that decode needs after a prompt of this length, if its cache has `held`."""
        if stack.window == RECURRENT:
            return range(self.recurrent_heads)
        return range(self.first_needed(stack.window, length) if stack.window else held, length)

    def first_shipped(self, length: int, held: int) -> int:
        """The first position that decode needs of any layer."""
        paged = (stack for stack in self.stacks if stack.window != RECURRENT)
        return min((self.shipped(stack, length, held).start for stack in paged), default=length)

    def window_bytes(self, window: int) -> int:
        """What the layers with this window keep for a token."""
        return sum(stack.token_bytes for stack in self.stacks if stack.window == window)

    def first_needed(self, window: int, position: int) -> int:
        """The first position that decode keeps, once it has KV for all before `position`. It keeps at least one."""
        return max(0, position - max(window - 1, 1) - self._block_tokens) if window else 0

    def most_pages(self, window: int, page_tokens: int) -> int:
        """What one choice holds of a window's pool in decode. A step adds at most two blocks, or one token."""
        return -(-(window + 3 * self._block_tokens) // page_tokens) + 1

    def __str__(self) -> str:
        names = ", ".join(dict.fromkeys(tensor.name for layer in self.layers for tensor in layer.tensors))
        stacks = (f"{len(each.layers)} layers of {4 * each.words} bytes" for each in self.stacks)
        return f"{' and '.join(stacks)}: {names}"
