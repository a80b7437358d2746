"""The Llama family: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import Tensor, nn

from common.cache.state import WHOLE
from common.engine.backends.backend import Operators
from common.engine.layers.attention import Attention, AttentionConfig
from common.engine.layers.base import Module
from common.engine.layers.matrix import Embedding
from common.engine.layers.mlp import GatedMlp
from common.engine.layers.moe import Experts, ExpertsConfig, router, softmax_top_k
from common.engine.layers.norm import RMSNorm
from common.engine.layers.rope import read_rope
from common.engine.models.base import Model, ModelConfig
from common.engine.models.checks import layer_kinds, require, require_plain_decoder
from common.engine.step import Step
from splitfill.settings import Settings


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    norm_eps: float
    inner_size: int
    mlp_bias: bool
    # For each layer. One without experts has a dense MLP.
    attention: tuple[AttentionConfig, ...]
    experts: tuple[ExpertsConfig | None, ...]


class PreNormLayer(Module):
    def __init__(self, ops: Operators, hidden_size: int, norm_eps: float, attention: Module, mlp: Module) -> None:
        super().__init__()
        self._add = ops.rowwise.add
        self.input_layernorm = RMSNorm(ops, hidden_size, norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(ops, hidden_size, norm_eps)
        self.mlp = mlp

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self._add(x, self.self_attn(self.input_layernorm(x), step))
        return self._add(x, self.mlp(self.post_attention_layernorm(x), step))


class PreNormModel(Model):
    """`blocks` are the attention and the MLP of each layer."""

    def __init__(
        self, ops: Operators, config: ModelConfig, norm_eps: float, blocks: Sequence[tuple[Module, Module]]
    ) -> None:
        super().__init__(ops, config)
        self.embed_tokens = Embedding(ops, config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(PreNormLayer(ops, config.hidden_size, norm_eps, *block) for block in blocks)
        self.norm = RMSNorm(ops, config.hidden_size, norm_eps)
        self._depth = len(blocks)  # checkpoints number a layer for multi-token prediction after these

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in islice(self.layers, self._depth):
            x = layer(x, step)
        return self.norm(x)


class Llama(PreNormModel):
    def __init__(self, ops: Operators, config: LlamaConfig) -> None:
        hidden, blocks = config.hidden_size, []
        for index, (attention, experts) in enumerate(zip(config.attention, config.experts, strict=True)):
            mlp = (
                _Moe(ops, experts, hidden)
                if experts
                else GatedMlp(ops, hidden, config.inner_size, "silu", config.mlp_bias)
            )
            blocks.append((Attention(ops, attention, hidden, index), mlp))
        super().__init__(ops, config, config.norm_eps, blocks)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> LlamaConfig:
        require_plain_decoder(hf)
        require("hidden_act", hf.hidden_act, "silu", "swish")
        family, dim = hf.model_type, getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        bias = family not in ("mistral", "qwen2") and hf.attention_bias
        attention = AttentionConfig(
            heads=hf.num_attention_heads,
            kv_heads=hf.num_key_value_heads,
            head_dim=dim,
            scale=dim**-0.5,
            rope=read_rope(hf.rope_parameters, dim, hf.max_position_embeddings),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            norm_eps=hf.rms_norm_eps if family.startswith("qwen3") else None,
        )
        return LlamaConfig(
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            tied=hf.tie_word_embeddings,
            norm_eps=hf.rms_norm_eps,
            inner_size=hf.intermediate_size,
            mlp_bias=family == "llama" and hf.mlp_bias,
            attention=tuple(replace(attention, window=window) for window in _windows(hf)),
            experts=tuple(_experts(hf, layer) for layer in range(hf.num_hidden_layers)),
        )


class _Moe(Module):
    def __init__(self, ops: Operators, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self._config = config
        self.gate = router(ops, hidden_size, config)
        self.experts = Experts(ops, config, hidden_size, "silu")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.experts(x, *softmax_top_k(self.gate(x, step.adapters), self._config), step)


def _windows(hf: Any) -> list[int]:
    window = WHOLE if hf.model_type == "llama" else hf.sliding_window or WHOLE
    if hf.model_type in ("llama", "qwen3_moe") or not getattr(hf, "layer_types", None):
        return [window for _ in range(hf.num_hidden_layers)]
    kinds = layer_kinds(hf, "layer_types", "sliding_attention", "full_attention")
    return [window if kind == "sliding_attention" else WHOLE for kind in kinds]


def _experts(hf: Any, layer: int) -> ExpertsConfig | None:
    if hf.model_type != "qwen3_moe" or layer in hf.mlp_only_layers or (layer + 1) % hf.decoder_sparse_step:
        return None
    return ExpertsConfig(hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size, hf.norm_topk_prob)
