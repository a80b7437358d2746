"""Refuses the values in transformers' config that a family does not implement."""

from collections.abc import Collection
from typing import Any

from splitfill.errors import StartupError


def require(key: str, value: object, *implemented: object) -> None:
    """A value of None passes."""
    if value is not None and value not in implemented:
        raise StartupError(
            f"config.json has {key} {value!r}, but this family is implemented for "
            f"{' or '.join(map(repr, implemented))} only. Choose another checkpoint."
        )


def layer_kinds(hf: Any, key: str, *implemented: str) -> list[str]:
    kinds: list[str] = getattr(hf, key)
    for kind in kinds:
        require(key, kind, *implemented)
    return kinds


def require_plain_decoder(hf: Any, by_layer: Collection[str] = ()) -> None:
    """Its attention is causal, and its layers differ in no key but those of `by_layer`."""
    for layer, own in (hf.to_dict().get("per_layer_config") or {}).items():
        if unknown := own.keys() - by_layer:
            raise StartupError(
                f"config.json sets {min(unknown)} for layer {int(layer)} alone, but in this family it cannot differ "
                "by layer. Choose another checkpoint."
            )
    require("use_bidirectional_attention", getattr(hf, "use_bidirectional_attention", None), False, "vision")
    require("is_causal", getattr(hf, "is_causal", None), True)
