"""DeepSeek V3.2: latent attention over the keys that an indexer selects, and routed and shared experts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.kernels.plain import Kernels, Linear, Norm
from common.engine.models.config import layer_kinds, require
from common.engine.models.indexer import Indexer
from common.engine.models.mlp import gated_mlp, load_experts, router_logits
from common.engine.models.rope import Rope, rotate
from common.engine.models.vocabulary import Vocabulary
from common.engine.models.weights import Weights
from common.engine.pool import TokenState
from common.engine.step import StepContext
from splitfill.errors import StartupError

# The norms of the two low-rank vectors do not follow rms_norm_eps.
_LOW_RANK_EPS = 1e-6
_IMPLEMENTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_interleave": True,
    "indexer_rope_interleave": False,
}


class DeepSeek:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        for key, value in _IMPLEMENTED.items():
            require(config, key, value)
        self._kernels, count = kernels, config["num_hidden_layers"]
        self.hidden_size: int = config["hidden_size"]
        self._rope = Rope(config, config["qk_rope_head_dim"], kernels.device)
        default = ["dense" if index < config.get("first_k_dense_replace", 3) else "sparse" for index in range(count)]
        self._layers = [
            _Layer(config, weights.under(f"layers.{index}"), kernels, routed=kind == "sparse")
            for index, kind in enumerate(layer_kinds(config, "mlp_layer_types", default, "dense", "sparse"))
        ]
        self.layer_states: Sequence[Sequence[TokenState]] = [layer.attention.states for layer in self._layers]
        self._norm = _norm(config, kernels, weights.get("norm.weight", self.hidden_size))
        shape, tied = (config["vocab_size"], self.hidden_size), config.get("tie_word_embeddings", False)
        self._vocabulary = Vocabulary(weights, kernels, "embed_tokens.weight", shape, tied)
        self.head = self._vocabulary.head

    def forward(self, tokens: Tensor, step: StepContext) -> Tensor:
        kernels = self._kernels
        residual, delta = self._vocabulary.embed(tokens), None
        rotation = self._rope.rotation(step.positions)
        for index, layer in enumerate(self._layers):
            normed = kernels.add_norm(residual, delta, layer.attention_norm)
            delta = layer.attention(normed, rotation, step, index, self._rope.softmax_factor)
            delta = layer.mlp(kernels.add_norm(residual, delta, layer.mlp_norm))
        return kernels.add_norm(residual, delta, self._norm)


class _Layer:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels, routed: bool) -> None:
        hidden = config["hidden_size"]
        self.attention = _LatentAttention(config, weights.under("self_attn"), kernels)
        self.mlp: Linear
        if routed:
            self.mlp = _RoutedMlp(config, weights.under("mlp"), kernels)
        else:
            self.mlp = gated_mlp(weights.under("mlp"), kernels, hidden, config["intermediate_size"], kernels.gate)
        self.attention_norm = _norm(config, kernels, weights.get("input_layernorm.weight", hidden))
        self.mlp_norm = _norm(config, kernels, weights.get("post_attention_layernorm.weight", hidden))


class _LatentAttention:
    """A token stores one latent for all heads. Keys and values are never expanded from it: each head's key
    matrix is applied to its query instead, and its value matrix to the mixed latents."""

    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        hidden, heads, value_dim = config["hidden_size"], config["num_attention_heads"], config["v_head_dim"]
        query_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
        plain_dim, rotary_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        self._kernels, self._heads, self._plain_dim = kernels, heads, plain_dim
        self._widths, self._scale = [query_rank, rank, rotary_dim], (plain_dim + rotary_dim) ** -0.5
        down = [("q_a_proj", query_rank), ("kv_a_proj_with_mqa", rank + rotary_dim)]
        self._down = kernels.linear(torch.cat([weights.get(f"{name}.weight", size, hidden) for name, size in down]))
        self._query_norm = Norm(kernels.parameter(weights.get("q_a_layernorm.weight", query_rank)), _LOW_RANK_EPS)
        self._latent_norm = Norm(kernels.parameter(weights.get("kv_a_layernorm.weight", rank)), _LOW_RANK_EPS)
        self._queries = kernels.linear(weights.get("q_b_proj.weight", heads * (plain_dim + rotary_dim), query_rank))
        up = weights.get("kv_b_proj.weight", heads * (plain_dim + value_dim), rank).view(heads, -1, rank)
        self._to_latent, self._to_values = kernels.parameter(up[:, :plain_dim]), kernels.parameter(up[:, plain_dim:].mT)
        self._out = kernels.linear(weights.get("o_proj.weight", hidden, heads * value_dim))
        self._indexer = Indexer(config, weights.under("indexer"), kernels)
        self.states = [TokenState("latent", (rank + rotary_dim,), kernels.dtype), *self._indexer.states]
        kernels.reserve(row_width=heads * (rank + rotary_dim))

    def __call__(self, rows: Tensor, rotation: Tensor, step: StepContext, layer: int, factor: float) -> Tensor:
        kernels, stored = self._kernels, step.stored(layer)
        low_rank, latent, rotary_key = torch.split(self._down(rows), self._widths, 1)
        low_rank = kernels.add_norm(low_rank.contiguous(), None, self._query_norm)
        latent = kernels.add_norm(latent.contiguous(), None, self._latent_norm)
        stored["latent"].index_copy_(0, step.slots, torch.cat([latent, rotate(rotary_key, rotation[:, 0])], 1))
        search = self._indexer.store_and_ask(rows, low_rank, rotation, stored, step.slots)

        context = step.context(layer)
        selected = step.select(search, self._indexer.keys(context))
        queries = self._queries(low_rank).view(len(rows), self._heads, -1)
        absorbed = _by_head(queries[..., : self._plain_dim], self._to_latent)
        queries = torch.cat([absorbed, rotate(queries[..., self._plain_dim :], rotation)], 2)
        mixed = kernels.attend_selected(queries, context["latent"], selected, latent.shape[1], self._scale * factor)
        return self._out(_by_head(mixed, self._to_values).flatten(1))


class _RoutedMlp:
    """A row takes its experts from the few groups whose two best score highest."""

    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        hidden, inner, count = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
        groups, kept, per_row = config["n_group"], config["topk_group"], config["num_experts_per_tok"]
        if not 0 < kept <= groups or count % groups or count < 2 * groups or per_row > kept * count // groups:
            raise StartupError(
                f"config.json takes {per_row} of {count} experts from {kept} of {groups} groups, which cannot be "
                "done with equal groups of two or more. Correct n_group or topk_group."
            )
        self._groups, self._kept_groups, self._per_row = groups, kept, per_row
        self._normalise, self._scale = config.get("norm_topk_prob", True), config["routed_scaling_factor"]
        self._router = router_logits(weights.get("gate.weight", count, hidden), kernels)
        self._bias = weights.get("gate.e_score_correction_bias", count).to(kernels.device, torch.float32)
        self._experts = load_experts(weights.under("experts"), kernels, (count, inner, hidden), per_row, kernels.gate)
        shared = inner * config["n_shared_experts"]
        self._shared = (
            gated_mlp(weights.under("shared_experts"), kernels, hidden, shared, kernels.gate) if shared else None
        )

    def __call__(self, rows: Tensor) -> Tensor:
        affinities = self._router(rows).sigmoid_()
        # The bias balances the load: it sways the choice, but not the shares.
        biased = (affinities + self._bias).view(len(rows), self._groups, -1)
        kept = biased.topk(2).values.sum(2).topk(self._kept_groups).indices
        closed = ~F.one_hot(kept, self._groups).any(1)
        chosen = biased.masked_fill_(closed[:, :, None], -math.inf).flatten(1).topk(self._per_row).indices
        shares = affinities.gather(1, chosen)
        if self._normalise:
            shares /= shares.sum(1, keepdim=True) + 1e-20
        mixed = self._experts(rows, chosen, shares * self._scale)
        return mixed.add_(self._shared(rows)) if self._shared else mixed


def _by_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """[rows, heads, inputs] by [heads, inputs, outputs]."""
    return torch.bmm(vectors.transpose(0, 1), matrices).transpose(0, 1)


def _norm(config: dict[str, Any], kernels: Kernels, weight: Tensor) -> Norm:
    return Norm(kernels.parameter(weight), config.get("rms_norm_eps", 1e-6))
