"""Gemma 2 and 3, and the layers of DiffusionGemma, which add experts beside each MLP."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.kernels.plain import Kernels, Norm
from common.engine.models.config import layer_kinds, require
from common.engine.models.heads import Heads
from common.engine.models.mlp import gated_mlp, likeliest, load_experts, router_logits
from common.engine.models.rope import Rope
from common.engine.models.vocabulary import Vocabulary
from common.engine.models.weights import Weights
from common.engine.pool import TokenState
from common.engine.step import StepContext
from splitfill.errors import StartupError

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA3 = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
_GEMMA3 |= {"sliding_window": 4096, "sliding_window_pattern": 6}
# Published configs leave out what equals these.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": _GEMMA3 | {"sliding_window_pattern": 2, "final_logit_softcapping": 30, "attn_logit_softcapping": 50},
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "diffusion_gemma": _GEMMA3 | {"sliding_window": 512, "final_logit_softcapping": 30, "global_head_dim": 512},
}


class Gemma:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        config = _DEFAULTS[config["model_type"]] | config
        require(config, "hidden_activation", "gelu_pytorch_tanh")
        require(config, "use_bidirectional_attention", False, "vision")
        if config["model_type"] != "gemma2":
            require(config, "attn_logit_softcapping", None)
        self._kernels = kernels
        self.hidden_size: int = config["hidden_size"]
        self._layers = [
            _Layer(config, weights.under(f"layers.{index}"), kernels, kind, _heads(config, index, kind))
            for index, kind in enumerate(_kinds(config))
        ]
        self.layer_states: Sequence[Sequence[TokenState]] = [[layer.heads.state(kernels)] for layer in self._layers]
        self._ropes = {
            (kind, dim): Rope(config | {"rope_parameters": _rope_settings(config, kind)}, dim, kernels.device)
            for kind, dim in {(layer.kind, layer.heads.dim) for layer in self._layers}
        }
        self._norm = load_norm(config, kernels, weights.get("norm.weight", self.hidden_size))
        shape, tied = (config["vocab_size"], self.hidden_size), config.get("tie_word_embeddings", True)
        cap = config.get("final_logit_softcapping") or 0.0
        self._vocabulary = Vocabulary(weights, kernels, "embed_tokens.weight", shape, tied, cap)
        self.head = self._vocabulary.head
        # Rounded to the model's type, as in training.
        self._embedding_scale = torch.tensor(self.hidden_size**0.5).to(kernels.dtype).item()

    def forward(self, tokens: Tensor, step: StepContext) -> Tensor:
        return self._run(self._embed(tokens), step, None)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._vocabulary.embed(tokens).mul_(self._embedding_scale)

    def _run(self, residual: Tensor, step: StepContext, layer_scalars: Sequence[float] | None) -> Tensor:
        kernels, delta = self._kernels, None
        rotations = {key: rope.rotation(step.positions) for key, rope in self._ropes.items()}
        for index, layer in enumerate(self._layers):
            qkv = layer.project(kernels.add_norm(residual, delta, layer.before_attention))
            rotation = rotations[layer.kind, layer.heads.dim]
            queries = kernels.rotate_and_store(qkv, rotation, layer.head_norm, step.stored(index)["kv"], step.slots)
            delta = layer.out(step.attend(index, queries, layer.scale, layer.window, layer.cap))
            delta = kernels.add_norm(delta, None, layer.after_attention)
            delta = layer.mlp(kernels.add_norm(residual, delta, layer.before_mlp))
            delta = layer.experts(delta, residual) if layer.experts else delta
            delta = kernels.add_norm(delta, None, layer.after_mlp)
            if layer_scalars:
                residual, delta = residual.add_(delta).mul_(layer_scalars[index]), None
        return kernels.add_norm(residual, delta, self._norm)


class _Layer:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels, kind: str, heads: Heads) -> None:
        hidden, bias = config["hidden_size"], config.get("attention_bias", False)
        self.kind, self.heads, self._diffusion = kind, heads, _is_diffusion(config)
        attention = weights.under("self_attn")
        self._qkv = heads.qkv(
            attention, kernels, hidden, bias, "k_proj" if self._diffusion and kind == _FULL else "v_proj"
        )
        self.out = heads.out(attention, kernels, hidden, bias)
        self.head_norm = None
        if config["model_type"] != "gemma2":
            self.head_norm = load_norm(config, kernels, heads.norm_weights(attention))
        self.scale = 1.0 if self._diffusion else config["query_pre_attn_scalar"] ** -0.5
        self.window = config["sliding_window"] if kind == _SLIDING else None
        self.cap = config.get("attn_logit_softcapping") or 0.0
        self.mlp = gated_mlp(weights.under("mlp"), kernels, hidden, config["intermediate_size"], kernels.gelu_gate)
        self.experts = _ExpertsBeside(config, weights, kernels) if self._diffusion else None
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            load_norm(config, kernels, weights.get(f"{name}_layernorm.weight", hidden))
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def project(self, rows: Tensor) -> Tensor:
        qkv = self._qkv(rows)
        if self._diffusion:
            values = qkv.view(len(qkv), -1, self.heads.dim)[:, -self.heads.keys :]
            values.copy_(F.rms_norm(values.float(), (self.heads.dim,), None, self.before_attention.eps))
        return qkv


class _ExpertsBeside:
    """Adds experts to the output of a layer's MLP. They read the same residual."""

    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        hidden, count = config["hidden_size"], config["num_experts"]
        self._kernels, self._per_row = kernels, config["top_k_experts"]
        shape = (count, config["moe_intermediate_size"], hidden)
        self._experts = load_experts(weights.under("experts"), kernels, shape, self._per_row, kernels.gelu_gate)
        self._router = router_logits(weights.get("router.proj.weight", count, hidden), kernels)
        self._router_norm = load_norm(config, kernels, weights.get("router.scale", hidden).float() * hidden**-0.5)
        self._scales = weights.get("router.per_expert_scale", count).to(kernels.device, torch.float32)
        self._before, self._after, self._after_mlp = (
            load_norm(config, kernels, weights.get(f"{side}_feedforward_layernorm_{branch}.weight", hidden))
            for side, branch in (("pre", 2), ("post", 2), ("post", 1))
        )

    def __call__(self, from_mlp: Tensor, residual: Tensor) -> Tensor:
        norm = self._kernels.add_norm
        chosen, shares = likeliest(self._router(norm(residual, None, self._router_norm)), self._per_row, True)
        mixed = self._experts(norm(residual, None, self._before), chosen, shares * self._scales[chosen])
        return norm(mixed, None, self._after).add_(norm(from_mlp, None, self._after_mlp))


def load_norm(config: dict[str, Any], kernels: Kernels, weight: Tensor) -> Norm:
    """Gemma 2 and 3 store the weight less one. It stays in float32, where adding the one loses nothing."""
    wide = weight.to(kernels.device, torch.float32)
    return Norm(wide if _is_diffusion(config) else wide + 1, config.get("rms_norm_eps", 1e-6))


def _is_diffusion(config: dict[str, Any]) -> bool:
    return bool(config["model_type"] == "diffusion_gemma")


def _kinds(config: dict[str, Any]) -> list[str]:
    period = config["sliding_window_pattern"]
    default = [_SLIDING if (index + 1) % period else _FULL for index in range(config["num_hidden_layers"])]
    kinds = layer_kinds(config, "layer_types", default, _SLIDING, _FULL)
    return [*kinds[:-1], _FULL] if _is_diffusion(config) else kinds


def _heads(config: dict[str, Any], index: int, kind: str) -> Heads:
    own: dict[str, Any] = {}
    if "per_layer_config" in config:
        own = {int(key): value for key, value in (config["per_layer_config"] or {}).items()}.get(index, {})
        if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise StartupError(
                f"config.json sets {min(unknown)} for layer {index} alone, but only head_dim and "
                "num_key_value_heads can differ by layer. Choose another checkpoint."
            )
    elif kind == _FULL:
        own = {
            "head_dim": config.get("global_head_dim"),
            "num_key_value_heads": config.get("num_global_key_value_heads"),
        }
    return Heads(*(own.get(key) or config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")))


def _rope_settings(config: dict[str, Any], kind: str) -> dict[str, Any]:
    given = config.get("rope_parameters") or {}
    if config["model_type"] == "gemma2":  # the same in every layer
        return given
    if kind == _SLIDING:
        return {"rope_theta": config.get("rope_local_base_freq", 1e4), **(given.get(kind) or {})}
    if _is_diffusion(config) and not given:
        return {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    return {
        "rope_theta": config.get("rope_theta", 1e6),
        **(given.get(kind) or {}),
        **(config.get("rope_scaling") or {}),
    }
