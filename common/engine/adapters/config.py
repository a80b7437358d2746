"""What an adapter_config.json means. A setting that would change the scores is honoured or refused."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from splitfill.errors import StartupError

Value = TypeVar("Value")
SUPPORTED = "docs/adapters.md lists what is supported."

# These describe the adapter, or matter only while it is made or trained. Whatever a layer's own layout, which is
# what fan_in_fan_out tells, the factors have the same one. Tying concerns embeddings, which are refused as tensors.
_WITHOUT_EFFECT = {"base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"}
_WITHOUT_EFFECT |= {"lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "runtime_config", "megatron_core"}
_WITHOUT_EFFECT |= {"qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"}
# The other ways to start, such as PiSSA's, subtract something from the base weights.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "biases in an adapter",
    "target_parameters": "adapters on experts, their routers or other bare parameters",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
}


@dataclass(frozen=True)
class LoraConfig:
    """The fields are PEFT's. A `module` is a name in transformers' model."""

    r: int
    lora_alpha: float
    use_rslora: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    # A string is a regular expression, and a list has the ends of names.
    target_modules: str | list[str]
    exclude_modules: str | list[str]
    layers_to_transform: list[int]
    layers_pattern: list[str]

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        targets = self.target_modules
        if _matches(self.exclude_modules, module):
            return False
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _matches(targets, module)
        return module in targets or (_matches(targets, module) and self._has_layer_of(module))

    def _has_layer_of(self, module: str) -> bool:
        lists = "|".join(self.layers_pattern) or r"[^.]*"
        found = re.match(rf"(?:^|.*?\.)(?:{lists})\.(?P<layer>\d+)\.", module)
        return not self.layers_to_transform or bool(found and int(found["layer"]) in self.layers_to_transform)


def read_config(config: Mapping[str, Any]) -> LoraConfig:
    if not isinstance(config, Mapping):
        raise StartupError("adapter_config.json must hold an object. Save the adapter with PEFT's save_pretrained.")
    rest = {key: value for key, value in config.items() if key not in _WITHOUT_EFFECT and value is not None}

    def take(key: str, default: Any, valid: Callable[[Any], object], expected: str) -> Any:
        if not valid(value := rest.pop(key, default)):
            raise StartupError(f"adapter_config.json has {key} {value!r}, but it must be {expected}. {SUPPORTED}")
        return value

    take("peft_type", None, lambda value: value == "LORA", "'LORA'")
    take("task_type", "CAUSAL_LM", lambda value: value == "CAUSAL_LM", "'CAUSAL_LM' or null")
    take("bias", "none", lambda value: value == "none", "'none'")
    unchanged = "one that leaves the base weights as they are (PEFT can convert PiSSA and its like as it saves them)"
    take("init_lora_weights", True, _PLAIN_STARTS.__contains__, unchanged)
    modules = "a regular expression or a list of names"
    result = LoraConfig(
        r=take("r", 8, _is_rank, "a positive integer"),
        lora_alpha=take("lora_alpha", 8, _is_number, "a number"),
        use_rslora=take("use_rslora", False, lambda value: isinstance(value, bool), "true or false"),
        rank_pattern=take("rank_pattern", {}, _patterns_to(_is_rank), "a rank for each regular expression"),
        alpha_pattern=take("alpha_pattern", {}, _patterns_to(_is_number), "a number for each regular expression"),
        target_modules=take("target_modules", "all-linear", _names_modules, modules),
        exclude_modules=take("exclude_modules", [], _names_modules, modules),
        layers_to_transform=_listed(take("layers_to_transform", [], _one_or_many(_is_integer), "numbers of layers")),
        layers_pattern=_listed(take("layers_pattern", [], _one_or_many(_is_pattern), "regular expressions")),
    )
    for key, value in rest.items():
        if value:  # PEFT writes every option that it has, and those that are off are null, false or empty
            feature = _REFUSED.get(key, "that option")
            raise StartupError(
                f"adapter_config.json has {key} {value!r}, but Splitfill does not implement {feature}. {SUPPORTED}"
            )
    return result


def _by_pattern(values: Mapping[str, Value], module: str, default: Value) -> Value:
    """As in PEFT, the first pattern that matches the end of the name wins."""
    return next((value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", module)), default)


def _matches(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_integer(value: object) -> bool:
    return type(value) is int


def _is_rank(value: Any) -> bool:
    return _is_integer(value) and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38


def _is_pattern(value: object) -> bool:
    """Also inside a longer expression."""
    try:
        return isinstance(value, str) and bool(re.compile(value) and re.compile(f"(.)({value})"))
    except re.error:
        return False


def _names_modules(value: object) -> bool:
    return all(isinstance(each, str) for each in value) if isinstance(value, list) else _is_pattern(value)


def _one_or_many(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: all(map(valid, _listed(value)))


def _patterns_to(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(_is_pattern, value)) and all(map(valid, value.values()))
