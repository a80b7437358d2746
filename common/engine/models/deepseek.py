"""DeepSeek V3.2: Llama's frame, with sparse latent attention, and routed and shared experts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.backends.backend import Operators
from common.engine.layers.base import Module, Source, parameter
from common.engine.layers.indexer import IndexerConfig
from common.engine.layers.linear import Linear
from common.engine.layers.mla import Mla, MlaConfig
from common.engine.layers.mlp import Experts, ExpertsConfig, GatedMlp, row_sums
from common.engine.layers.rope import read_rope
from common.engine.models.base import ModelConfig, layer_kinds, require
from common.engine.models.llama import PreNormModel
from splitfill.errors import StartupError
from splitfill.settings import Settings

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


@dataclass(frozen=True)
class MoeConfig:
    experts: ExpertsConfig
    groups: int
    kept_groups: int
    scale: float
    shared_experts: int

    def __post_init__(self) -> None:
        count, per_token, groups, kept = self.experts.count, self.experts.per_token, self.groups, self.kept_groups
        if not 0 < kept <= groups or count % groups or count < 2 * groups or per_token > kept * count // groups:
            raise StartupError(
                f"config.json takes {per_token} of {count} experts from {kept} of {groups} groups, which cannot be "
                "done with equal groups of two or more. Correct n_group or topk_group."
            )


@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(ModelConfig):
    norm_eps: float
    inner_size: int
    attention: MlaConfig
    # For each layer. One without has a dense MLP.
    moe: tuple[MoeConfig | None, ...]


class DeepSeek(PreNormModel):
    def __init__(self, ops: Operators, config: DeepSeekConfig) -> None:
        hidden, blocks = config.hidden_size, []
        for index, moe in enumerate(config.moe):
            mlp = _Moe(ops, moe, hidden) if moe else GatedMlp(ops, hidden, config.inner_size, "silu")
            blocks.append((Mla(ops, config.attention, hidden, index), mlp))
        super().__init__(ops, config, config.norm_eps, blocks)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> DeepSeekConfig:
        for key, value in _IMPLEMENTED.items():
            require(key, getattr(hf, key, None), value)
        fp8_keys, kinds = settings.indexer_dtype == "fp8", layer_kinds(hf, "mlp_layer_types", "dense", "sparse")
        attention = MlaConfig(
            heads=hf.num_attention_heads,
            query_rank=hf.q_lora_rank,
            kv_rank=hf.kv_lora_rank,
            nope_dim=hf.qk_nope_head_dim,
            rope_dim=hf.qk_rope_head_dim,
            value_dim=hf.v_head_dim,
            rope=read_rope(hf.rope_parameters, hf.qk_rope_head_dim, hf.max_position_embeddings),
            indexer=IndexerConfig(hf.index_n_heads, hf.index_head_dim, hf.qk_rope_head_dim, hf.index_topk, fp8_keys),
        )
        return DeepSeekConfig(
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            tied=hf.tie_word_embeddings,
            norm_eps=hf.rms_norm_eps,
            inner_size=hf.intermediate_size,
            attention=attention,
            moe=tuple(_read_moe(hf) if kind == "sparse" else None for kind in kinds),
        )


class _Moe(Module):
    def __init__(self, ops: Operators, config: MoeConfig, hidden_size: int) -> None:
        super().__init__()
        self._config, self._rowwise = config, ops.rowwise
        self.gate = _Router(ops, hidden_size, config.experts.count)
        self.experts = Experts(ops, config.experts, hidden_size, "silu")
        shared_size = config.shared_experts * config.experts.inner_size
        self.shared_experts = GatedMlp(ops, hidden_size, shared_size, "silu") if shared_size else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self._route(self._rowwise.activate(self.gate(x), "sigmoid")))
        return self._rowwise.add(routed, self.shared_experts(x)) if self.shared_experts else routed

    def _route(self, affinities: Tensor) -> tuple[Tensor, Tensor]:
        """A row takes its experts from the few groups whose two best score highest."""
        config = self._config
        # The bias balances the load: it sways the choice, but not the shares.
        biased = torch.unflatten(affinities + self.gate.e_score_correction_bias, 1, (config.groups, -1))
        kept = biased.topk(2).values.sum(2).topk(config.kept_groups).indices
        closed = ~F.one_hot(kept, config.groups).any(1)
        chosen = biased.masked_fill_(closed[:, :, None], -math.inf).flatten(1).topk(config.experts.per_token).indices
        shares = affinities.gather(1, chosen)
        if config.experts.normalise:
            shares /= row_sums(shares) + 1e-20
        return chosen, shares * config.scale


class _Router(Linear):
    def __init__(self, ops: Operators, hidden_size: int, experts: int) -> None:
        super().__init__(ops, hidden_size, experts, wide=True)
        self.e_score_correction_bias = parameter(experts)

    def sources(self, path: str) -> Iterator[Source]:
        yield from super().sources(path)
        yield Source(f"{path}.e_score_correction_bias", (self.outputs,), partial(self._fill, "e_score_correction_bias"))


def _read_moe(hf: Any) -> MoeConfig:
    experts = ExpertsConfig(hf.n_routed_experts, hf.num_experts_per_tok, hf.moe_intermediate_size, hf.norm_topk_prob)
    return MoeConfig(experts, hf.n_group, hf.topk_group, hf.routed_scaling_factor, hf.n_shared_experts)
