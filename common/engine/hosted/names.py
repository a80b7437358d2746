"""From a checkpoint's names to those of transformers' modules, by transformers' own conversions."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from common.engine.hosted.weights import HeldMatrix, HeldTensor
from common.engine.layers.base import Source
from common.engine.loading.sources import Sources, unwrapped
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

    def match(self, name: str, tensor: Tensor) -> list[tuple[Source, Tensor]]:
        matches = []
        for own, values in self._convert(name, tensor):
            if self._has(own) or not self._ignored.search(own):
                for part in self._unstack(own, values):
                    matches += super().match(*part)
        return matches

    def _has(self, name: str) -> bool:
        return unwrapped(name) in self._aliases or name in self.by_name

    def _convert(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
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
            converter = copy.deepcopy(converter)
            converter.add_tensor(target, name, pattern, tensor)  # type: ignore[arg-type]
            for own, values in converter.convert(target, self._blueprint, self._blueprint.config).items():
                yield own, values[0] if isinstance(values, list) else values
        else:
            raise StartupError(f"transformers joins {name} with other tensors as it loads, which Splitfill cannot do.")

    def _unstack(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if (stack := self._stacks.get(unwrapped(name))) is None or tensor.ndim != 3:
            yield name, tensor
            return
        for expert, matrix in enumerate(tensor):
            for part, values in enumerate(matrix.tensor_split(stack.parts, int(stack.transposed))):
                yield f"{name}.{expert}.{part}", values
