"""Qwen3.5, dense and with experts, and Qwen3-Next. Most layers are Gated DeltaNets, and the others gated attention."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from common.engine.backends.backend import Operators
from common.engine.backends.reference.delta_rule import DeltaShape
from common.engine.layers.attention import Attention, AttentionConfig
from common.engine.layers.base import Module
from common.engine.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from common.engine.layers.linear import Linear
from common.engine.layers.matrix import Embedding
from common.engine.layers.mlp import GatedMlp
from common.engine.layers.moe import Experts, ExpertsConfig, router, softmax_top_k
from common.engine.layers.norm import RMSNorm
from common.engine.layers.regrouped import RegroupedLinear, by_head
from common.engine.layers.rope import read_rope
from common.engine.models.base import Model, ModelConfig
from common.engine.models.checks import layer_kinds, require, require_plain_decoder
from common.engine.step import Step
from splitfill.errors import StartupError
from splitfill.settings import Settings

_LINEAR, _FULL = "linear_attention", "full_attention"


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(ModelConfig):
    norm_eps: float
    attention: AttentionConfig
    delta_net: DeltaNetConfig
    # For each layer. With experts, the inner size is that of the shared one.
    kinds: tuple[str, ...]
    experts: tuple[ExpertsConfig | None, ...]
    inner_sizes: tuple[int, ...]

    def norm(self, ops: Operators) -> RMSNorm:
        return RMSNorm(ops, self.hidden_size, self.norm_eps, offset=1.0)


class Qwen35(Model):
    def __init__(self, ops: Operators, config: Qwen35Config) -> None:
        super().__init__(ops, config)
        self.embed_tokens = Embedding(ops, config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Layer(ops, config, index) for index in range(len(config.kinds)))
        self.norm = config.norm(ops)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, step)
        return self.norm(x)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> Qwen35Config:
        require_plain_decoder(hf)
        require("hidden_act", hf.hidden_act, "silu", "swish")
        require("attn_output_gate", getattr(hf, "attn_output_gate", None), True)
        require("output_gate_type", getattr(hf, "output_gate_type", None), "silu", "swish")
        kinds = layer_kinds(hf, "layer_types", _LINEAR, _FULL)
        group, rest = divmod(hf.linear_num_value_heads, hf.linear_num_key_heads)
        if rest or _FULL not in kinds:
            raise StartupError(
                "config.json must have a full_attention layer in layer_types, and linear_num_value_heads must be a "
                "multiple of linear_num_key_heads. Correct it."
            )
        attention = AttentionConfig(
            heads=hf.num_attention_heads,
            kv_heads=hf.num_key_value_heads,
            head_dim=hf.head_dim,
            scale=hf.head_dim**-0.5,
            # For text, the three positions of multimodal RoPE are one.
            rope=read_rope(hf.rope_parameters, hf.head_dim, hf.max_position_embeddings, partial=True),
            qkv_bias=hf.attention_bias,
            out_bias=hf.attention_bias,
            norm_eps=hf.rms_norm_eps,
            norm_offset=1.0,
        )
        shape = DeltaShape(group, hf.linear_key_head_dim, hf.linear_value_head_dim, hf.linear_conv_kernel_dim)
        experts = tuple(_experts(hf, layer) for layer in range(len(kinds)))
        return Qwen35Config(
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            tied=hf.tie_word_embeddings,
            norm_eps=hf.rms_norm_eps,
            attention=attention,
            delta_net=DeltaNetConfig(hf.linear_num_key_heads, shape, hf.rms_norm_eps, hf.model_type == "qwen3_next"),
            kinds=tuple(kinds),
            experts=experts,
            inner_sizes=tuple(hf.shared_expert_intermediate_size if each else hf.intermediate_size for each in experts),
        )


class _Layer(Module):
    def __init__(self, ops: Operators, config: Qwen35Config, index: int) -> None:
        super().__init__()
        kind, hidden, inner_size = config.kinds[index], config.hidden_size, config.inner_sizes[index]
        self._add, self._is_recurrent, number = ops.rowwise.add, kind == _LINEAR, config.kinds[:index].count(kind)
        self.input_layernorm, self.post_attention_layernorm = config.norm(ops), config.norm(ops)
        if self._is_recurrent:
            self.linear_attn = GatedDeltaNet(ops, config.delta_net, hidden, number)
        else:
            self.self_attn = _GatedAttention(ops, config.attention, hidden, number)
        experts = config.experts[index]
        self.mlp = _Moe(ops, experts, hidden, inner_size) if experts else GatedMlp(ops, hidden, inner_size, "silu")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        mixer = self.linear_attn if self._is_recurrent else self.self_attn
        x = self._add(x, mixer(self.input_layernorm(x), step))
        return self._add(x, self.mlp(self.post_attention_layernorm(x), step))


class _GatedAttention(Attention):
    """A checkpoint's q_proj has each head's query, and then the gate of its output."""

    def __init__(self, ops: Operators, config: AttentionConfig, hidden_size: int, layer: int) -> None:
        super().__init__(ops, config, hidden_size, layer)
        queries, gates = by_head("q_proj", config.heads, config.head_dim, config.head_dim)
        (keys,), (values,) = (by_head(name, 1, config.kv_heads * config.head_dim) for name in ("k_proj", "v_proj"))
        self.add_module("qkv_proj", RegroupedLinear(ops, hidden_size, queries + keys + values, config.qkv_bias))
        self.gate_proj = RegroupedLinear(ops, hidden_size, gates, config.qkv_bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        gates = self._rowwise.activate(self.gate_proj(x, step.adapters), "sigmoid")
        return self.o_proj(self._rowwise.multiply(self.mix(x, step), gates), step.adapters)


class _Moe(Module):
    def __init__(self, ops: Operators, config: ExpertsConfig, hidden_size: int, shared_size: int) -> None:
        super().__init__()
        self._config, self._rowwise = config, ops.rowwise
        self.gate = router(ops, hidden_size, config)
        self.experts = Experts(ops, config, hidden_size, "silu")
        self.shared_expert = GatedMlp(ops, hidden_size, shared_size, "silu")
        self.shared_expert_gate = Linear(ops, hidden_size, 1)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        gate = self._rowwise.activate(self.shared_expert_gate(x, step.adapters), "sigmoid")
        routed = self.experts(x, *softmax_top_k(self.gate(x, step.adapters), self._config), step)
        return self._rowwise.add(self.shared_expert(x, step).mul_(gate), routed)


def _experts(hf: Any, layer: int) -> ExpertsConfig | None:
    if hf.model_type == "qwen3_5_text":
        return None
    if hf.model_type != "qwen3_next":  # whose three settings Qwen3.5 has fixed
        require("mlp_only_layers", getattr(hf, "mlp_only_layers", None), [])
        require("decoder_sparse_step", getattr(hf, "decoder_sparse_step", None), 1)
        require("norm_topk_prob", getattr(hf, "norm_topk_prob", None), True)
    elif layer in hf.mlp_only_layers or not hf.num_experts or (layer + 1) % hf.decoder_sparse_step:
        return None
    normalise = getattr(hf, "norm_topk_prob", True)
    return ExpertsConfig(hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size, normalise)
