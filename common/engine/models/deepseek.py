"""DeepSeek V3 and Kimi K2: Llama's frame, with latent attention, and routed and shared experts.

In DeepSeek V3.2 and GLM-5 that attention is sparse.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
from common.engine.layers.mlp import GatedMlp
from common.engine.layers.moe import Experts, ExpertsConfig, row_sums
from common.engine.layers.mtp import MtpLayer
from common.engine.layers.rope import read_rope
from common.engine.models.base import ModelConfig
from common.engine.models.checks import layer_kinds, require, require_plain_decoder
from common.engine.models.llama import PreNormModel
from common.engine.step import Step
from splitfill.errors import StartupError
from splitfill.settings import Settings

_IMPLEMENTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_router_dtype": "float32",
}
# By model_type: what transformers builds whatever the config says.
_IMPLEMENTED_BY_TYPE: dict[str, dict[str, object]] = {
    "deepseek_v3": {"index_topk": None},
    "deepseek_v32": {
        "rope_interleave": True,
        "indexer_rope_interleave": False,
        "index_topk_freq": 1,
        "index_topk_pattern": None,
        "indexer_types": None,
    },
    "glm_moe_dsa": {"rope_interleave": True, "indexer_rope_interleave": True},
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
    # For each layer. One without experts has a dense MLP.
    attention: tuple[MlaConfig, ...]
    moe: tuple[MoeConfig | None, ...]
    # Whether config.json names a layer for multi-token prediction. Of several, the first is used.
    has_mtp: bool


class DeepSeek(PreNormModel):
    config: DeepSeekConfig

    def __init__(self, ops: Operators, config: DeepSeekConfig) -> None:
        hidden, blocks = config.hidden_size, []
        for index, (attention, moe) in enumerate(zip(config.attention, config.moe, strict=True)):
            mlp = _Moe(ops, moe, hidden) if moe else GatedMlp(ops, hidden, config.inner_size, "silu")
            blocks.append((Mla(ops, attention, hidden, index), mlp))
        super().__init__(ops, config, config.norm_eps, blocks)

    def add_mtp(self, ops: Operators) -> None:
        config, hidden, index = self.config, self.config.hidden_size, len(self.layers)
        if config.has_mtp and (moe := config.moe[-1]):
            attention = Mla(ops, config.attention[0], hidden, index)  # like the first, it shares no selection
            embed = self.embed_tokens.forward
            self.layers.append(MtpLayer(ops, hidden, config.norm_eps, embed, attention, _Moe(ops, moe, hidden)))
            self.mtp_path = f"layers.{index}"

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> DeepSeekConfig:
        require_plain_decoder(hf)
        family = type(hf).model_type  # the config inside Kimi K2.5 may still call itself kimi_k2
        require("model_type", family, *_IMPLEMENTED_BY_TYPE)  # a wrapper can hold any language model
        for key, value in (_IMPLEMENTED | _IMPLEMENTED_BY_TYPE[family]).items():
            require(key, getattr(hf, key, None), value)
        attention = MlaConfig(
            heads=hf.num_attention_heads,
            query_rank=hf.q_lora_rank,
            kv_rank=hf.kv_lora_rank,
            nope_dim=hf.qk_nope_head_dim,
            rope_dim=hf.qk_rope_head_dim,
            value_dim=hf.v_head_dim,
            rope=read_rope(hf.rope_parameters, hf.qk_rope_head_dim, hf.max_position_embeddings),
            interleaved_rope=family != "deepseek_v3" or bool(hf.rope_interleave),
        )
        if family == "deepseek_v3":
            layers = [attention] * hf.num_hidden_layers
            routed = [index >= (hf.first_k_dense_replace or 0) for index in range(hf.num_hidden_layers)]
        else:
            layers = [replace(attention, sparse=True, indexer=indexer) for indexer in _read_indexers(hf, settings)]
            routed = [kind == "sparse" for kind in layer_kinds(hf, "mlp_layer_types", "dense", "sparse")]
        return DeepSeekConfig(
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            tied=hf.tie_word_embeddings,
            norm_eps=hf.rms_norm_eps,
            inner_size=hf.intermediate_size,
            attention=tuple(layers),
            moe=tuple(_read_moe(hf) if has_experts else None for has_experts in routed),
            has_mtp=bool(getattr(hf, "num_nextn_predict_layers", 0)),
        )


class _Moe(Module):
    def __init__(self, ops: Operators, config: MoeConfig, hidden_size: int) -> None:
        super().__init__()
        self._config, self._rowwise = config, ops.rowwise
        self.gate = _Router(ops, hidden_size, config.experts.count)
        self.experts = Experts(ops, config.experts, hidden_size, "silu")
        shared_size = config.shared_experts * config.experts.inner_size
        self.shared_experts = GatedMlp(ops, hidden_size, shared_size, "silu") if shared_size else None

    def forward(self, x: Tensor, step: Step) -> Tensor:
        affinities = self._rowwise.activate(self.gate(x, step.adapters), "sigmoid")
        routed = self.experts(x, *self._route(affinities), step)
        return self._rowwise.add(routed, self.shared_experts(x, step)) if self.shared_experts else routed

    def _route(self, affinities: Tensor) -> tuple[Tensor, Tensor]:
        """A row takes its experts from the few groups whose two best score highest."""
        config = self._config
        # The bias balances the load: it sways the choice, but not the weights.
        biased = torch.unflatten(affinities + self.gate.e_score_correction_bias, 1, (config.groups, -1))
        kept = biased.topk(2).values.sum(2).topk(config.kept_groups).indices
        closed = ~F.one_hot(kept, config.groups).any(1)
        topk_ids = biased.masked_fill_(closed[:, :, None], -math.inf).flatten(1).topk(config.experts.per_token).indices
        topk_weights = affinities.gather(1, topk_ids)
        if config.experts.normalise:
            topk_weights /= row_sums(topk_weights) + 1e-20
        return topk_ids, topk_weights * config.scale


class _Router(Linear):
    def __init__(self, ops: Operators, hidden_size: int, experts: int) -> None:
        super().__init__(ops, hidden_size, experts, wide=True)
        self.e_score_correction_bias = parameter(experts)

    def sources(self, path: str) -> Iterator[Source]:
        yield from super().sources(path)
        yield Source(f"{path}.e_score_correction_bias", (self.outputs,), partial(self._fill, "e_score_correction_bias"))


def _read_indexers(hf: Any, settings: Settings) -> list[IndexerConfig | None]:
    """For each layer. GLM-5 has layers without, which reuse the last selection."""
    layer_kinds(hf, "layer_types", "indexed_attention", "deepseek_sparse_attention")  # the second is the older name
    is_glm, count = hf.model_type == "glm_moe_dsa", hf.num_hidden_layers
    kinds = layer_kinds(hf, "indexer_types", "full", "shared") if is_glm else ["full"] * count
    if len(kinds) != count or kinds[0] != "full":
        raise StartupError(f"The indexer_types of config.json must name all {count} layers, and begin with 'full'.")
    indexer = IndexerConfig(
        heads=hf.index_n_heads,
        head_dim=hf.index_head_dim,
        rotary_dim=hf.qk_rope_head_dim,
        top_k=hf.index_topk,
        fp8_keys=settings.indexer_dtype == "fp8",
        interleaved_rope=is_glm,
    )
    return [indexer if kind == "full" else None for kind in kinds]


def _read_moe(hf: Any) -> MoeConfig:
    experts = ExpertsConfig(hf.n_routed_experts, hf.num_experts_per_tok, hf.moe_intermediate_size, hf.norm_topk_prob)
    return MoeConfig(experts, hf.n_group or 0, hf.topk_group or 0, hf.routed_scaling_factor, hf.n_shared_experts)
