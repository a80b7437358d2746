"""What transformers' layers ask of attention, and how a step gives it to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.cache.state import WHOLE, LayerState
from common.engine.backends.backend import Operators
from common.engine.hosted.errors import UnsupportedError
from common.engine.layers.attention import token_tensor
from common.engine.step import Step

# Arguments of the attention function that we honour, or that change no score.
_KNOWN = {"scaling", "softcap", "sliding_window", "dropout", "is_causal", "position_ids", "cache_position"}
_MEANINGS = {"s_aux": "sinks", "sinks": "sinks", "indices": "selected keys", "position_bias": "a bias by position"}


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Stands where a mask would. `sees(batch, head, query, key)` is true where a query sees a key."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    # The padding mask that the model was given.
    padding: object


class Call(NamedTuple):
    """Its tensors are [batch, heads, length, dim]. A step's rows are the batch, and the length is 1."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: MaskRule
    options: Mapping[str, Any]


Attend = Callable[[Call], Tensor]


def mask_function(**given: Any) -> MaskRule:
    return MaskRule(given["mask_function"], given.get("attention_mask"))


def attention_function(
    module: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """`splitfill_attend` comes down among the model's arguments or, if the layers drop those, on its padding mask."""
    if not isinstance(attention_mask, MaskRule):
        raise UnsupportedError("its attention is not causal, or has a mask of its own making")
    if not (attend := options.pop("splitfill_attend", getattr(attention_mask.padding, "splitfill_attend", None))):
        raise UnsupportedError("its layers do not hand their arguments on to attention")
    return attend(Call(query, key, value, attention_mask, options)), None


class StepAttention:
    """For one forward pass. Its nth call is layer n of the pool."""

    def __init__(self, step: Step) -> None:
        self._step, self._layer = step, -1

    def __call__(self, call: Call) -> Tensor:
        self._layer += 1
        stored, slots = self._step.stored(self._layer)
        kv = stored["kv"]
        queries, keys, values = (_as_stored(each, kv) for each in call[:3])
        kv[:, 0].index_copy_(0, slots, keys)
        kv[:, 1].index_copy_(0, slots, values)
        scale, cap = call.options.get("scaling") or call.queries.shape[-1] ** -0.5, call.options.get("softcap") or 0.0
        mixed = self._step.attend(self._layer, queries.contiguous(), scale, cap)
        batch, heads, length, _ = call.queries.shape
        return mixed.view(batch, length, heads, -1)[..., : call.values.shape[-1]].contiguous()


def _as_stored(heads: Tensor, kv: Tensor) -> Tensor:
    """[rows, heads, dim]. Our attention has one dim for keys and values; zeros change neither a score nor a mixture."""
    heads, dim = heads.transpose(1, 2).flatten(0, 1).to(kv.dtype), kv.shape[-1]
    return heads if heads.shape[-1] == dim else F.pad(heads, (0, dim - heads.shape[-1]))


class Survey:
    """Takes the place of attention in a first forward pass, and finds what each layer must store."""

    def __init__(self, ops: Operators, longest: int) -> None:
        self._ops, self._longest = ops, longest
        self._windows: dict[MaskRule, int] = {}
        self.states: list[LayerState] = []

    def __call__(self, call: Call) -> Tensor:
        for name, value in call.options.items():
            if name not in _KNOWN and value is not None and value is not False:
                raise UnsupportedError(f"its attention takes {_MEANINGS.get(name, 'an unknown argument')} ({name})")
        (rows, heads, length, dim), (_, kv_heads, keys, value_dim) = call.queries.shape, call.values.shape
        if (length, keys) != (1, 1) or call.keys.shape[1] != kv_heads:
            raise UnsupportedError("its attention does not have one key and one value for each token")
        tensor = token_tensor(self._ops, "kv", 2, kv_heads, max(dim, value_dim))
        self.states.append(LayerState((tensor,), self._window(call)))
        return call.values.new_zeros(rows, 1, heads, value_dim)

    def _window(self, call: Call) -> int:
        """The mask decides, since many layers never name their window."""
        if call.mask not in self._windows:
            self._windows[call.mask] = _window_of(call.mask, self._longest)
        window, named = self._windows[call.mask], call.options.get("sliding_window")
        if named and named < self._longest and window == WHOLE:
            raise UnsupportedError(f"transformers applies its window of {named} in some kinds of attention only")
        return window


def _window_of(rule: MaskRule, longest: int) -> int:
    """Evaluates rows of the mask out to the longest context, which no short sequence could show."""
    keys, zero = torch.arange(longest), torch.tensor(0)

    def seen(query: int) -> Tensor:
        return rule.sees(zero, zero, torch.tensor(query), keys).expand(longest).cpu()

    window = int(seen(longest - 1).sum())
    for query in {0, 1, window - 1, window, longest // 3, longest // 2, longest - 2, longest - 1}:
        if 0 <= query < longest and not torch.equal(seen(query), (keys <= query) & (keys > query - window)):
            raise UnsupportedError("its attention is neither causal nor a sliding window")
    return WHOLE if window == longest else window
