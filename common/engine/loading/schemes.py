"""config.json's `quantization_config`. What is not implemented is refused by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.engine.backends.formats import WHOLE, Codes
from splitfill.errors import StartupError

# What a checkpoint may have before the names of the language model's modules.
_PREFIXES = ("", "model.", "transformer.", "language_model.", "language_model.model.", "model.language_model.")


class Group(NamedTuple):
    """Modules that are quantised alike."""

    codes: Codes
    # The rows and columns that share a scale.
    block: tuple[int, int]
    targets: re.Pattern[str]


@dataclass(frozen=True)
class Scheme:
    method: str
    groups: tuple[Group, ...]
    skipped: re.Pattern[str]

    def group_of(self, module: str) -> Group | None:
        """By the config alone, for a linear module. Where there are files, they decide."""
        names = [prefix + module for prefix in _PREFIXES]
        if any(map(self.skipped.match, names)):
            return None
        return next((group for group in self.groups if any(map(group.targets.match, names))), None)


def read_scheme(config: Any) -> Scheme | None:
    if not config:
        return None
    if not isinstance(config, dict):
        raise _unsupported("the quantization_config", config)
    method = config.get("quant_method")
    try:
        if method == "fp8":
            return _fp8(config)
        if method == "mxfp4":
            return Scheme(method, (Group("e2m1", (1, 32), re.compile(r".*\.experts\.")),), _not_converted(config))
        if method == "compressed-tensors":
            return _compressed_tensors(config)
    except (AttributeError, TypeError, re.error) as error:
        raise StartupError(f"The quantization_config of config.json is malformed ({error}). Correct it.") from None
    if method == "modelopt":
        raise _unsupported("modelopt's quant_algo", config.get("quant_algo"))
    raise _unsupported("quant_method", method)


def _fp8(config: dict[str, Any]) -> Scheme:
    group = Group("e4m3", _block("weight_block_size", config.get("weight_block_size")), re.compile(r"(?!.*lm_head$)"))
    return Scheme("fp8", (group,), _not_converted(config))


def _not_converted(config: dict[str, Any]) -> re.Pattern[str]:
    """An entry is a pattern for a module or for one above it, or the end of a module's name."""
    entries = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    return _any_of([rf"(?:{entry.removeprefix('*')})(?:\.|$)|.*{re.escape(entry)}$" for entry in entries])


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported("the sparsity_config of format", sparsity)
    if transforms := config.get("transform_config"):
        raise _unsupported("a transform_config of", list(transforms.get("config_groups", transforms)))
    groups = []
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise _unsupported("the preset", name)
        if group.get("weights"):  # another quantises only activations, which we never do
            groups.append(_group(group, group.get("format") or config.get("format")))
    # As in compressed-tensors, a group that names a module comes before one for its class.
    groups.sort(key=lambda group: group.targets.match("") is not None)
    return Scheme("compressed-tensors", tuple(groups), _modules(config.get("ignore") or ()))


def _group(group: dict[str, Any], format: object) -> Group:
    weights, codes = group["weights"], dict[object, Codes]({"float8": "e4m3", "int4": "int4"})
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    formats = {"float8": ("float-quantized", "naive-quantized"), "int4": ("pack-quantized",)}
    if format not in formats.get(kind, ()):
        raise _unsupported(f"{kind} weights in compressed-tensors' format", format)
    if not weights.get("symmetric", True):
        raise _unsupported("zero points, since it has symmetric", False)
    if weights.get("actorder") not in (None, False, "weight", "static"):  # those two leave no trace in the files
        raise _unsupported("activation ordering, actorder", weights["actorder"])
    match weights.get("strategy"):
        case "tensor":
            block = WHOLE, WHOLE
        case "channel":
            block = 1, WHOLE
        case "group":
            block = _block("group_size", [1, weights.get("group_size")])
        case "block":
            block = _block("block_structure", weights.get("block_structure"))
        case other:
            raise _unsupported("the strategy", other)
    return Group(codes[kind], block, _modules(group.get("targets") or ()))


def _modules(entries: Sequence[str]) -> re.Pattern[str]:
    """compressed-tensors has names, patterns and classes."""
    names = [re.escape(entry) + "$" for entry in entries]
    patterns = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    return _any_of([""] if "Linear" in entries else names + patterns)


def _any_of(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def _block(key: str, sides: object) -> tuple[int, int]:
    match sides:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise _unsupported(key, sides)


def _unsupported(what: str, value: object) -> StartupError:
    return StartupError(
        f"The checkpoint is quantised with {what} {value!r}, which is not supported. Use one of the formats that "
        "docs/quantisation.md lists, or the unquantised checkpoint."
    )
