"""The Llama family: Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from common.engine.kernels.plain import Kernels, Linear, Norm
from common.engine.models.rope import Rope, pair_up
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
        self._layers = [_Layer(config, weights, kernels, index) for index in range(config["num_hidden_layers"])]
        self.layer_states: Sequence[Sequence[TokenState]] = [[layer.kv] for layer in self._layers]
        self._rope = Rope(config, self._layers[0].kv.shape[-1], kernels.device)
        self._norm = _norm(config, kernels, weights.get("norm.weight", self.hidden_size))
        shape, tied = (config["vocab_size"], self.hidden_size), config.get("tie_word_embeddings", False)
        self._vocabulary = Vocabulary(weights, kernels, "embed_tokens.weight", shape, tied)
        self.head = self._vocabulary.head

    def forward(self, tokens: Tensor, step: StepContext) -> Tensor:
        kernels = self._kernels
        residual, delta = self._vocabulary.embed(tokens), None
        rotation = self._rope.rotation(step.positions)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(kernels.add_norm(residual, delta, layer.attention_norm))
            queries = kernels.rotate_and_store(qkv, rotation, layer.head_norm, step.stored(index)["kv"], step.slots)
            delta = layer.out(step.attend(index, queries, layer.scale, layer.window))
            delta = layer.down(kernels.gate(layer.gate_up(kernels.add_norm(residual, delta, layer.mlp_norm))))
        return kernels.add_norm(residual, delta, self._norm)


class _Layer:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels, index: int) -> None:
        family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        dim = config.get("head_dim") or (128 if family == "qwen3" else hidden // heads)
        attention_bias = family in ("llama", "qwen3") and config.get("attention_bias", False)
        mlp_bias = family == "llama" and config.get("mlp_bias", False)

        def get(name: str, *shape: int) -> Tensor:
            return weights.get(f"layers.{index}.{name}", *shape)

        def fused(outputs: dict[str, int], suffix: str, *inputs: int) -> Tensor:
            parts = {name: get(f"{name}.{suffix}", size, *inputs) for name, size in outputs.items()}
            rotated = ("q_proj", "k_proj")
            return torch.cat([pair_up(part, dim) if name.endswith(rotated) else part for name, part in parts.items()])

        def linear(outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
            return kernels.linear(fused(outputs, "weight", inputs), fused(outputs, "bias") if bias else None)

        qkv = {f"self_attn.{name}_proj": n * dim for name, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)}
        self.qkv = linear(qkv, hidden, attention_bias or family == "qwen2")
        self.out = linear({"self_attn.o_proj": hidden}, heads * dim, attention_bias)
        self.gate_up = linear({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, mlp_bias)
        self.down = linear({"mlp.down_proj": hidden}, inner, mlp_bias)
        self.attention_norm = _norm(config, kernels, get("input_layernorm.weight", hidden))
        self.mlp_norm = _norm(config, kernels, get("post_attention_layernorm.weight", hidden))
        self.head_norm = None
        if family == "qwen3":
            query, key = (pair_up(get(f"self_attn.{name}_norm.weight", dim), dim) for name in "qk")
            self.head_norm = _norm(config, kernels, torch.stack([query] * heads + [key] * kv_heads))
        self.kv = TokenState("kv", (2, kv_heads, dim), kernels.dtype)
        self.scale = dim**-0.5
        self.window = _window(config, index)


def _norm(config: dict[str, Any], kernels: Kernels, weight: Tensor) -> Norm:
    return Norm(kernels.parameter(weight), config.get("rms_norm_eps", 1e-6))


def _window(config: dict[str, Any], layer: int) -> int | None:
    window: int | None = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        return window
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return None
    if kinds := config.get("layer_types"):
        return window if kinds[layer] == "sliding_attention" else None
    return window if layer >= config.get("max_window_layers", 28) else None
