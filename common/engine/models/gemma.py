"""Gemma 2 and 3."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from common.cache.state import WHOLE
from common.engine.backends.backend import Operators
from common.engine.layers.attention import Attention, AttentionConfig
from common.engine.layers.base import Loadable, Module
from common.engine.layers.matrix import Embedding
from common.engine.layers.mlp import GatedMlp
from common.engine.layers.norm import RMSNorm
from common.engine.layers.rope import RopeConfig, read_rope
from common.engine.models.base import Model, ModelConfig
from common.engine.models.checks import layer_kinds, require, require_plain_decoder
from common.engine.step import Step
from splitfill.errors import StartupError
from splitfill.settings import Settings

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(ModelConfig):
    norm_eps: float
    # What a checkpoint's norm weights lack.
    norm_offset: float
    inner_size: int
    # For each layer.
    attention: tuple[AttentionConfig, ...]

    def norm(self, ops: Operators) -> RMSNorm:
        return RMSNorm(ops, self.hidden_size, self.norm_eps, self.norm_offset)

    def self_attention(self, ops: Operators, layer: int) -> Module:
        return Attention(ops, self.attention[layer], self.hidden_size, layer)

    def mlp(self, ops: Operators, layer: int) -> GatedMlp:
        return GatedMlp(ops, self.hidden_size, self.inner_size, "gelu_tanh")


class GemmaLayer(Loadable):
    def __init__(self, ops: Operators, config: GemmaConfig, index: int) -> None:
        super().__init__()
        self._add = ops.rowwise.add
        self.input_layernorm, self.post_attention_layernorm = config.norm(ops), config.norm(ops)
        self.self_attn = config.self_attention(ops, index)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = config.norm(ops), config.norm(ops)
        self.mlp = config.mlp(ops, index)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self._add(x, self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), step)))
        return self._add(x, self.post_feedforward_layernorm(self.feed_forward(x, step)))

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        return self.mlp(self.pre_feedforward_layernorm(x), step)


class Gemma(Model):
    def __init__(self, ops: Operators, config: GemmaConfig, layer: Callable[..., GemmaLayer] = GemmaLayer) -> None:
        super().__init__(ops, config)
        self.embed_tokens = Embedding(ops, config.vocab_size, config.hidden_size, scale=config.hidden_size**0.5)
        self.layers = nn.ModuleList(layer(ops, config, index) for index in range(len(config.attention)))
        self.norm = config.norm(ops)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, step)
        return self.norm(x)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> GemmaConfig:
        require_plain_decoder(hf)
        own: dict[str, Any] = {"scale": hf.query_pre_attn_scalar**-0.5, "norm_offset": 1.0}
        if hf.model_type == "gemma2":
            own |= {"soft_cap": hf.attn_logit_softcapping or 0.0, "norm_eps": None}
        attention = tuple(replace(layer, **own) for layer in read_attention(hf))
        return GemmaConfig(**read_sizes(hf), norm_offset=1.0, attention=attention)


def read_sizes(hf: Any) -> dict[str, Any]:
    require("hidden_activation", hf.hidden_activation, "gelu_pytorch_tanh")
    return {
        "vocab_size": hf.vocab_size,
        "hidden_size": hf.hidden_size,
        "tied": hf.tie_word_embeddings,
        "logit_cap": hf.final_logit_softcapping or 0.0,
        "norm_eps": hf.rms_norm_eps,
        "inner_size": hf.intermediate_size,
    }


def read_attention(hf: Any) -> list[AttentionConfig]:
    """For each layer, what all generations of Gemma share."""
    if hf.model_type != "gemma2":
        require("attn_logit_softcapping", getattr(hf, "attn_logit_softcapping", None), None)
    rope, layers = cache(partial(_read_rope, hf)), []
    for index, kind in enumerate(layer_kinds(hf, "layer_types", SLIDING, FULL)):
        own = hf.per_layer_config[index] if hf.is_heterogeneous else hf
        layers.append(
            AttentionConfig(
                heads=own.num_attention_heads,
                kv_heads=own.num_key_value_heads,
                head_dim=own.head_dim,
                scale=1.0,
                rope=rope(kind, own.head_dim),
                window=hf.sliding_window or WHOLE if kind == SLIDING else WHOLE,
                qkv_bias=hf.attention_bias,
                out_bias=hf.attention_bias,
                norm_eps=hf.rms_norm_eps,
            )
        )
    return layers


def _read_rope(hf: Any, kind: str, dim: int) -> RopeConfig:
    settings = hf.rope_parameters if hf.model_type == "gemma2" else (hf.rope_parameters or {}).get(kind)
    if not settings or "rope_theta" not in settings:
        raise StartupError(
            f"config.json has no rope_theta for its {kind} layers. Give rope_parameters for each kind of layer, and "
            "no rope_scaling, which replaces them."
        )
    return read_rope(settings, dim, hf.max_position_embeddings)
