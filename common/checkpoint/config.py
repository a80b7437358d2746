"""config.json, as transformers reads it: with its defaults, and with older keys under their present names."""

import json
from typing import Any

from splitfill.errors import StartupError
from splitfill.settings import Settings

# Keys that say nothing about the model's arithmetic.
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "torch_dtype", "dtype"}
# Types that transformers knows under another name. Their checkpoints ship that model's code, which is never run.
_ALIASES = {"kimi_k2": "deepseek_v3"}
# The longest context of a model whose config names none, unless --max-model-len does.
_DEFAULT_MODEL_LEN = 2048


def without_incidentals(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in saved.items() if key not in _INCIDENTAL}


def _floats(saved: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(saved["__float__"]) if saved.keys() == {"__float__"} else saved


def read_config(name: str, saved: dict[str, Any]) -> tuple[Any, Any]:
    """transformers' config of the whole checkpoint, and that of its language model."""
    from transformers import CONFIG_MAPPING  # late, so that the router can keep it from importing torch

    if alias := _ALIASES.get(str(saved.get("model_type"))):
        saved = saved | {"model_type": alias}
    model_type = saved.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise StartupError(
            f"The config.json of {name} has model_type {model_type!r}, which transformers does not know and "
            "Splitfill does not implement. docs/models.md lists the families."
        )
    try:
        whole = CONFIG_MAPPING[model_type].from_dict(
            json.loads(json.dumps(without_incidentals(saved)), object_hook=_floats)
        )
    except Exception as error:  # its checks raise errors of many kinds
        raise StartupError(f"transformers refuses the config.json of {name}: {' '.join(str(error).split())}") from None
    text = whole.get_text_config()
    text.tie_word_embeddings = bool(getattr(whole, "tie_word_embeddings", False))  # a wrapper decides this
    return whole, text


def positive(name: str, config: Any, key: str) -> int:
    value = getattr(config, key, None)
    if not isinstance(value, int) or value < 1:
        raise StartupError(
            f"The config.json of {name} (model_type {config.model_type!r}) has no usable {key}. "
            "Splitfill serves decoder-only language models; docs/models.md lists them."
        )
    return value


def max_model_len(config: Any, settings: Settings) -> int:
    if getattr(config, "max_position_embeddings", None) is None:
        return settings.max_model_len or _DEFAULT_MODEL_LEN
    limit = positive(settings.model, config, "max_position_embeddings")
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    trained_len = rope.get("original_max_position_embeddings", limit)
    if rope.get("rope_type") == "yarn":
        limit = max(limit, int(trained_len * (rope.get("factor") or 1)))
    elif rope.get("rope_type") == "longrope":  # past this length it changes the angles of positions already computed
        limit = trained_len
    # Llama 4 is served only as far as its chunked attention is plainly causal, and its attention temperature is 1.
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        limit = min(limit, getattr(config, "attention_chunk_size", None) or limit)
    if getattr(config, "attn_temperature_tuning", False):
        limit = min(limit, config.floor_scale - 1)
    if (asked := settings.max_model_len) and asked > limit:
        raise StartupError(f"--max-model-len is {asked}, but {settings.model} takes at most {limit}. Lower it.")
    return asked or limit
