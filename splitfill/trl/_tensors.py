"""A model in training as the tensors of a checkpoint, with its adapters merged in."""

import copy
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from splitfill.errors import InvalidRequestError

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def check_whole(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if type(parameter) is not torch.nn.Parameter or {"ds_id", "_fsdp_flattened"} & vars(parameter).keys():
            raise InvalidRequestError(
                f"The trainer's {name} is sharded or quantised, and PushWeights sends whole tensors. "
                "Train without FSDP, ZeRO-3, tensor parallelism and bitsandbytes."
            )
    if _has_adapters(model):
        _check_mergeable(model)


def checkpoint_tensors(model: Any) -> NamedTensors:
    """What `save_pretrained` would write, a layer at a time. The model is left as it is."""
    base = model.get_base_model() if _has_adapters(model) else model
    tensors = _merged(base) if _has_adapters(model) else _untied(base)
    for _, layer in groupby(tensors, lambda named: re.findall(r"^.*?\.\d+\.", named[0])):
        # transformers renames and fuses some tensors as it loads them, such as those of experts.
        yield from revert_weight_conversion(base, dict(layer)).items()


def _has_adapters(model: torch.nn.Module) -> bool:
    return hasattr(model, "peft_config")


def _is_adapted(module: torch.nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _check_mergeable(model: Any) -> None:
    if not hasattr(model, "get_base_model"):
        raise InvalidRequestError("The model has adapters but is no PeftModel. Give the trainer a peft_config instead.")
    if model.active_peft_config.is_prompt_learning or model.active_peft_config.is_adaption_prompt:
        raise InvalidRequestError("Learned prompts cannot be merged into weights. Train LoRA or the whole model.")
    base = model.get_base_model()
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    if getattr(base.config, "tie_word_embeddings", False) and any(map(_is_adapted, ends)):
        raise InvalidRequestError(
            "The embeddings and the head are one tensor, so an adapter on either cannot be merged. "
            "Leave them out of target_modules and modules_to_save."
        )


def _untied(module: torch.nn.Module, prefix: str = "") -> NamedTensors:
    seen = set()
    for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor.detach()


def _merged(model: torch.nn.Module) -> NamedTensors:
    adapted = {f"{name}.": module for name, module in model.named_modules() if _is_adapted(module)}

    def owner(named: tuple[str, torch.Tensor]) -> str:
        """The outermost adapted module that holds the tensor, if any does."""
        prefixes = (named[0][: dot.end()] for dot in re.finditer(r"\.", named[0]))
        return next((prefix for prefix in prefixes if prefix in adapted), "")

    for prefix, tensors in groupby(_untied(model), owner):
        yield from _untied(_merged_copy(adapted[prefix]), prefix) if prefix else tensors


@torch.no_grad()
def _merged_copy(module: torch.nn.Module) -> Any:
    """Merging in place and undoing it would round the trainer's weights. In 16 bits, small changes would be lost."""
    layer: Any = copy.deepcopy(module).float()
    while _is_adapted(layer):
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            layer.merge()
            layer = layer.base_layer
    return layer
