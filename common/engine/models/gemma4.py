"""Gemma 4. Its larger sizes have experts; its smaller ones have per-layer embeddings, and layers that share KV."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from common.engine.backends.backend import Operators
from common.engine.layers.attention import SharedKvAttention
from common.engine.layers.base import Loadable, Module, parameter
from common.engine.layers.linear import Linear
from common.engine.layers.matrix import Embedding
from common.engine.layers.mlp import GatedMlp
from common.engine.layers.moe import Experts, ExpertsConfig, router, softmax_top_k
from common.engine.layers.norm import RMSNorm
from common.engine.models.checks import require_plain_decoder
from common.engine.models.gemma import FULL, Gemma, GemmaConfig, GemmaLayer, read_attention, read_sizes
from common.engine.step import Step
from splitfill.errors import StartupError
from splitfill.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    experts: ExpertsConfig | None
    # For each layer, the one whose KV it attends to. Those that store their own come first.
    kv_sources: tuple[int, ...]
    # Whether the MLP is twice as wide in layers that store no KV.
    double_wide_mlp: bool = False
    # Of the embedding that each layer has for a token. Zero if there is none.
    per_layer_size: int = 0
    per_layer_vocab_size: int = 0

    def self_attention(self, ops: Operators, layer: int) -> Module:
        if self.kv_sources[layer] == layer:
            return super().self_attention(ops, layer)
        return SharedKvAttention(ops, self.attention[layer], self.hidden_size, self.kv_sources[layer])

    def mlp(self, ops: Operators, layer: int) -> GatedMlp:
        doubled = self.double_wide_mlp and self.kv_sources[layer] != layer
        return GatedMlp(ops, self.hidden_size, self.inner_size * (2 if doubled else 1), "gelu_tanh")


class Gemma4(Gemma):
    def __init__(self, ops: Operators, config: Gemma4Config) -> None:
        super().__init__(ops, config, Gemma4Layer)
        self._per_layer_size = size = config.per_layer_size
        if size:
            width = len(self.layers) * size
            self.embed_tokens_per_layer = Embedding(ops, config.per_layer_vocab_size, width, scale=size**0.5)
            self.per_layer_model_projection = Linear(ops, config.hidden_size, width)
            self.per_layer_projection_norm = RMSNorm(ops, size, config.norm_eps)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        x = self.embed_tokens(tokens)
        inputs = self._per_layer_inputs(tokens, x, step) if self._per_layer_size else [None] * len(self.layers)
        for layer, own_input in zip(self.layers, inputs, strict=True):
            x = layer(x, step, own_input).mul_(layer.layer_scalar)
        return self.norm(x)

    def _per_layer_inputs(self, tokens: Tensor, x: Tensor, step: Step) -> tuple[Tensor, ...]:
        """[rows, size] for each layer: its own embedding of the token, plus a projection of the common one."""
        shape = len(x), len(self.layers), self._per_layer_size
        projected = self.per_layer_model_projection(x, step.adapters).mul_(self.config.hidden_size**-0.5)
        projected = self.per_layer_projection_norm(projected.view(-1, self._per_layer_size)).view(shape)
        return projected.add_(self.embed_tokens_per_layer(tokens).view(shape)).mul_(2**-0.5).unbind(1)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> Gemma4Config:
        experts = None  # the configs of gemma4_unified know neither experts nor per-layer embeddings
        if getattr(hf, "enable_moe_block", False):
            experts = ExpertsConfig(hf.num_experts, hf.top_k_experts, hf.moe_intermediate_size)
        config = read_backbone(hf, experts, hf.attention_k_eq_v)
        config = replace(config, kv_sources=_read_kv_sources(hf, config), double_wide_mlp=hf.use_double_wide_mlp)
        if not (size := getattr(hf, "hidden_size_per_layer_input", 0)):
            return config
        if (ids := getattr(hf, "vocab_size_per_layer_input", 0)) < hf.vocab_size:
            raise StartupError(
                f"config.json has vocab_size_per_layer_input {ids}, so some of its {hf.vocab_size} tokens have no "
                "per-layer embedding. Choose another checkpoint."
            )
        return replace(config, per_layer_size=size, per_layer_vocab_size=ids)


class Gemma4Layer(GemmaLayer):
    """The model multiplies its output by `layer_scalar`."""

    def __init__(self, ops: Operators, config: Gemma4Config, index: int) -> None:
        super().__init__(ops, config, index)
        self._gelu, self._has_experts = partial(ops.rowwise.activate, function="gelu_tanh"), bool(config.experts)
        self.layer_scalar = parameter(1)
        if config.experts:
            self.router = _Router(ops, config, config.experts)
            self.experts = Experts(ops, config.experts, config.hidden_size, "gelu_tanh")
            self.post_feedforward_layernorm_1 = config.norm(ops)
            self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = config.norm(ops), config.norm(ops)
        if config.per_layer_size:
            self.per_layer_input_gate = Linear(ops, config.hidden_size, config.per_layer_size)
            self.per_layer_projection = Linear(ops, config.per_layer_size, config.hidden_size)
            self.post_per_layer_input_norm = config.norm(ops)

    def forward(self, x: Tensor, step: Step, own_input: Tensor | None = None) -> Tensor:
        x = super().forward(x, step)
        if own_input is None:
            return x
        gated = self._gelu(self.per_layer_input_gate(x, step.adapters)).mul_(own_input)
        return self._add(x, self.post_per_layer_input_norm(self.per_layer_projection(gated, step.adapters)))

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        """Experts work beside the MLP, on the same input."""
        dense = super().feed_forward(x, step)
        if not self._has_experts:
            return dense
        routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router.route(x, step), step)
        return self._add(self.post_feedforward_layernorm_1(dense), self.post_feedforward_layernorm_2(routed))


class _Router(Loadable):
    def __init__(self, ops: Operators, config: GemmaConfig, experts: ExpertsConfig) -> None:
        super().__init__()
        self._rowwise, self._config, self._experts = ops.rowwise, config, experts
        self.scale, self.per_expert_scale = parameter(config.hidden_size), parameter(experts.count)
        self.proj = router(ops, config.hidden_size, experts)

    def route(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        normed = self._rowwise.rms_norm(x, self.scale * self._config.hidden_size**-0.5, self._config.norm_eps)
        topk_ids, topk_weights = softmax_top_k(self.proj(normed, step.adapters), self._experts)
        return topk_ids, topk_weights * self.per_expert_scale[topk_ids]


def read_backbone(hf: Any, experts: ExpertsConfig | None, global_values_are_keys: bool) -> Gemma4Config:
    """What DiffusionGemma has too."""
    require_plain_decoder(hf, by_layer=("head_dim", "num_key_value_heads"))
    attention = tuple(
        replace(layer, norms_values=True, values_are_keys=global_values_are_keys and kind == FULL)
        for layer, kind in zip(read_attention(hf), hf.layer_types, strict=True)
    )
    sources = tuple(range(len(attention)))
    return Gemma4Config(**read_sizes(hf), norm_offset=0.0, attention=attention, experts=experts, kv_sources=sources)


def _read_kv_sources(hf: Any, config: GemmaConfig) -> tuple[int, ...]:
    """A layer that stores nothing reads the last one of its kind that does."""
    kinds = [(kind, layer.head_dim) for kind, layer in zip(hf.layer_types, config.attention, strict=True)]
    storing = range(len(kinds) - max(hf.num_kv_shared_layers, 0))
    last = {kinds[index]: index for index in storing}
    if last.keys() != set(kinds):
        raise StartupError(
            f"config.json has num_kv_shared_layers {hf.num_kv_shared_layers}, which leaves a kind of layer with no KV "
            "to share. Lower it."
        )
    return *storing, *(last[kind] for kind in kinds[len(storing) :])
