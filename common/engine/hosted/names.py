"""From a checkpoint's names to those of transformers' modules, by transformers' own conversions."""

import copy
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from common.engine.hosted.weights import HeldMatrix, HeldTensor
from common.engine.layers.base import Source
from common.engine.loading.sources import Sources, unwrapped
from common.engine.loading.stored import Index, StoredTensor
from splitfill.errors import StartupError

# Causal masks, which older code saved with the weights.
_MASKS = r"\.(attn|attention)\.(masked_)?bias$"
# The conversions that put a tensor for each expert into a stack. We write each straight to its place.
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class ConvertedSources(Sources):
    def __init__(self, holder: nn.Module, held: Sequence[HeldMatrix | HeldTensor], blueprint: Any) -> None:
        """`blueprint` is transformers' model, still on `meta`."""
        super().__init__(holder, "")
        self._aliases = {unwrapped(place.name): each.name for each in held for place in each.places}
        self._stacks = {each.name: each for each in held if isinstance(each, HeldMatrix) and each.parts}
        self._blueprint, conversions = blueprint, get_model_conversion_mapping(blueprint)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._shapes = blueprint.state_dict()
        computed = [re.escape(unwrapped(name)) + "$" for name, _ in blueprint.named_buffers()]
        self._ignored = re.compile("|".join([_MASKS, *computed, *(blueprint._keys_to_ignore_on_load_unexpected or ())]))

    def match(self, name: str, tensor: StoredTensor) -> list[tuple[Source, StoredTensor]]:
        matches = []
        for own, values in self._convert(name, tensor):
            if self._has(own) or not self._ignored.search(own):
                for part in self._unstack(own, values):
                    matches += super().match(*part)
        return matches

    def _has(self, name: str) -> bool:
        return unwrapped(name) in self._aliases or name in self.by_name

    def _convert(self, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        prefix = self._blueprint.base_model_prefix
        target, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._shapes)
        if not self._has(target) or pattern is None:
            yield name if self._has(name) and not self._has(target) else target, tensor
            return
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps in _STACKING and unwrapped(target) in self._stacks:
            expert = re.findall(r"\.(\d+)(?=\.)", name)[-1]
            yield f"{target}.{expert}.{converter.source_patterns.index(pattern)}", tensor
        elif len(converter.source_patterns) == 1 and "*" not in pattern:
            yield from self._rearranged(converter, target, pattern, tensor)
        else:
            raise StartupError(f"transformers joins {name} with other tensors as it loads, which Splitfill cannot do.")

    def _rearranged(
        self, converter: WeightConverter, target: str, pattern: str, tensor: StoredTensor
    ) -> Iterator[tuple[str, StoredTensor]]:
        """transformers' code takes a whole tensor, so this one is read at once, and multiplied out."""

        @cache
        def converted(read: bool) -> dict[str, Any]:
            dtype = tensor.format if isinstance(tensor.format, torch.dtype) else torch.float32
            given = tensor.read() if read else torch.empty(tensor.shape, dtype=dtype, device="meta")
            own = copy.deepcopy(converter)
            own.add_tensor(target, tensor.name, pattern, given)  # type: ignore[arg-type]
            results = own.convert(target, self._blueprint, self._blueprint.config)
            return {name: values[0] if isinstance(values, list) else values for name, values in results.items()}

        def fetch(name: str, index: Index) -> Any:
            return converted(read=True)[name][index]

        for name, header in converted(read=False).items():
            yield name, StoredTensor.whole(tensor.name, tuple(header.shape), header.dtype, partial(fetch, name))

    def _unstack(self, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        if (stack := self._stacks.get(unwrapped(name))) is None or tensor.ndim != 3:
            yield name, tensor
            return
        for expert, matrix in enumerate(tensor):
            for part, values in enumerate(matrix.chunk(stack.parts, int(stack.transposed))):
                yield f"{name}.{expert}.{part}", values
