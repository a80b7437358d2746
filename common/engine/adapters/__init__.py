"""LoRA adapters, from the files that PEFT writes to the layers that apply them."""

from collections.abc import Mapping
from typing import Any

from common.engine.adapters.config import read_config
from common.engine.adapters.tensors import pair_tensors
from common.engine.loading.stored import StoredTensor
from common.engine.models.base import Model


def check_adapter(model: Model, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
    """`config` is adapter_config.json. Changes nothing, so it may run while the model serves."""
    for pair in pair_tensors(model, read_config(config), tensors).values():
        pair.read()


def attach_adapter(model: Model, digest: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
    """Gives each layer its part. If that fails, none has any."""
    pairs, built = pair_tensors(model, read_config(config), tensors), []
    for path, module in model.matrices:
        if not (module.outputs and module.inputs):  # a rank's share may be empty
            continue
        if factors := {name: pairs[name].read() for name in module.adaptable(path) if name in pairs}:
            built.append((module, module.low_rank(path, factors)))
    for module, low_rank in built:
        module.adapters[digest] = low_rank


def detach_adapter(model: Model, digest: str) -> None:
    for _, module in model.matrices:
        module.adapters.pop(digest, None)
