"""Keys that transformers accepts in the config of any family."""

from collections.abc import Collection
from typing import Any

from common.engine.models.base import require
from splitfill.errors import StartupError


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
