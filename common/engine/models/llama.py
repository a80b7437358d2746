"""The Llama family: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from common.engine.kernels.plain import Kernels, Linear, Norm
from common.engine.models.heads import Heads
from common.engine.models.mlp import gated_products, likeliest, load_experts, router_logits
from common.engine.models.rope import Rope
from common.engine.models.vocabulary import Vocabulary
from common.engine.models.weights import Weights
from common.engine.pool import TokenState
from common.engine.step import StepContext
from splitfill.errors import StartupError


class Llama:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise StartupError(f"config.json has hidden_act {config['hidden_act']!r}; this family needs 'silu'.")
        self._kernels = kernels
        self.hidden_size: int = config["hidden_size"]
        self._layers = [
            _Layer(config, weights.under(f"layers.{index}"), kernels, index)
            for index in range(config["num_hidden_layers"])
        ]
        self.layer_states: Sequence[Sequence[TokenState]] = [[layer.kv] for layer in self._layers]
        self._rope = Rope(config, self._layers[0].kv.shape[-1], kernels.device)
        final_norm = _norm(config, kernels, weights.get("norm.weight", self.hidden_size))
        openings = [(layer.attention_norm, layer.qkv) for layer in self._layers[1:]]
        # All that lies between a layer's attention and the next one's rotation, or the model's end.
        self._chains = [
            kernels.chain(layer.out, layer.mlp_norm, *layer.mlp, *following)
            for layer, following in zip(self._layers, [*openings, (final_norm,)], strict=True)
        ]
        shape, tied = (config["vocab_size"], self.hidden_size), config.get("tie_word_embeddings", False)
        self._vocabulary = Vocabulary(weights, kernels, "embed_tokens.weight", shape, tied)
        self.head = self._vocabulary.head

    def forward(self, tokens: Tensor, step: StepContext) -> Tensor:
        kernels, first = self._kernels, self._layers[0]
        residual, rotation = self._vocabulary.embed(tokens), self._rope.rotation(step.positions)
        rows = first.qkv(kernels.add_norm(residual, None, first.attention_norm))
        for index, (layer, chain) in enumerate(zip(self._layers, self._chains, strict=True)):
            rows = kernels.rotate_and_store(rows, rotation, layer.head_norm, step.stored(index)["kv"], step.slots)
            rows = step.attend(index, rows, layer.scale, layer.window)
            rows = chain(rows, residual)
        return rows


class _Layer:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels, index: int) -> None:
        family, hidden, count = config["model_type"], config["hidden_size"], config["num_attention_heads"]
        dim = config.get("head_dim") or (128 if family == "qwen3" else hidden // count)
        heads, attention = Heads(count, config.get("num_key_value_heads") or count, dim), weights.under("self_attn")
        bias = family not in ("mistral", "qwen2") and config.get("attention_bias", False)
        self.qkv = heads.qkv(attention, kernels, hidden, bias or family == "qwen2")
        self.out = heads.out(attention, kernels, hidden, bias)
        self.mlp = _mlp(config, weights.under("mlp"), kernels, index)
        self.attention_norm = _norm(config, kernels, weights.get("input_layernorm.weight", hidden))
        self.mlp_norm = _norm(config, kernels, weights.get("post_attention_layernorm.weight", hidden))
        self.head_norm = _norm(config, kernels, heads.norm_weights(attention)) if family.startswith("qwen3") else None
        self.kv = heads.state(kernels)
        self.scale = dim**-0.5
        self.window = _window(config, index)


def _mlp(config: dict[str, Any], weights: Weights, kernels: Kernels, layer: int) -> Sequence[Linear]:
    hidden = config["hidden_size"]
    if not _has_experts(config, layer):
        bias = config["model_type"] == "llama" and config.get("mlp_bias", False)
        gate_up, down = gated_products(weights, kernels, hidden, config["intermediate_size"], bias)
        return gate_up, kernels.gate, down
    count, per_row = config.get("num_local_experts") or config["num_experts"], config["num_experts_per_tok"]
    shape, normalise = (count, config["moe_intermediate_size"], hidden), config.get("norm_topk_prob", False)
    experts = load_experts(weights.under("experts"), kernels, shape, per_row, kernels.gate)
    router = router_logits(weights.get("gate.weight", count, hidden), kernels)
    return [lambda rows: experts(rows, *likeliest(router(rows), per_row, normalise))]


def _has_experts(config: dict[str, Any], layer: int) -> bool:
    if config["model_type"] != "qwen3_moe" or layer in (config.get("mlp_only_layers") or ()):
        return False
    return not (layer + 1) % config.get("decoder_sparse_step", 1)


def _norm(config: dict[str, Any], kernels: Kernels, weight: Tensor) -> Norm:
    return Norm(kernels.parameter(weight), config.get("rms_norm_eps", 1e-6))


def _window(config: dict[str, Any], layer: int) -> int | None:
    window: int | None = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        return window
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return None
    if config["model_type"] == "qwen3_moe":
        return window
    if kinds := config.get("layer_types"):
        return window if kinds[layer] == "sliding_attention" else None
    return window if layer >= config.get("max_window_layers", 28) else None
