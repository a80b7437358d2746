"""gpt-oss: Llama's frame, with attention sinks, and experts that have biases and a clamped SwiGLU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from common.cache.state import WHOLE
from common.engine.backends.backend import Operators
from common.engine.layers.attention import Attention, AttentionConfig
from common.engine.layers.base import Module, Source, parameter
from common.engine.layers.linear import Linear
from common.engine.layers.matrix import MatrixModule
from common.engine.layers.moe import ExpertsConfig, RoutedExperts, softmax_top_k
from common.engine.layers.rope import read_rope
from common.engine.loading.stored import StoredTensor
from common.engine.models.base import ModelConfig
from common.engine.models.checks import layer_kinds, require, require_plain_decoder
from common.engine.models.llama import PreNormModel
from common.engine.step import Step
from splitfill.settings import Settings


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(ModelConfig):
    norm_eps: float
    # For each layer.
    attention: tuple[AttentionConfig, ...]
    experts: ExpertsConfig
    swiglu_alpha: float
    swiglu_limit: float


class GptOss(PreNormModel):
    def __init__(self, ops: Operators, config: GptOssConfig) -> None:
        blocks = [
            (Attention(ops, attention, config.hidden_size, index), _Moe(ops, config))
            for index, attention in enumerate(config.attention)
        ]
        super().__init__(ops, config, config.norm_eps, blocks)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> GptOssConfig:
        require_plain_decoder(hf)
        require("hidden_act", hf.hidden_act, "silu")
        require("experts_per_token", getattr(hf, "experts_per_token", None), hf.num_experts_per_tok)
        attention = AttentionConfig(
            heads=hf.num_attention_heads,
            kv_heads=hf.num_key_value_heads,
            head_dim=hf.head_dim,
            scale=hf.head_dim**-0.5,
            rope=read_rope(hf.rope_parameters, hf.head_dim, hf.max_position_embeddings),
            qkv_bias=hf.attention_bias,
            out_bias=hf.attention_bias,
            sinks=True,
        )
        windows = {"sliding_attention": hf.sliding_window or WHOLE, "full_attention": WHOLE}
        return GptOssConfig(
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            tied=hf.tie_word_embeddings,
            norm_eps=hf.rms_norm_eps,
            attention=tuple(
                replace(attention, window=windows[kind]) for kind in layer_kinds(hf, "layer_types", *windows)
            ),
            experts=ExpertsConfig(hf.num_local_experts, hf.num_experts_per_tok, hf.intermediate_size),
            # Older versions of transformers have these values in their code.
            swiglu_alpha=getattr(hf, "swiglu_alpha", 1.702),
            swiglu_limit=getattr(hf, "swiglu_limit", 7.0),
        )


class _Moe(Module):
    def __init__(self, ops: Operators, config: GptOssConfig) -> None:
        super().__init__()
        self._config = config.experts
        self.router = Linear(ops, config.hidden_size, config.experts.count, bias=True, wide=True)
        self.experts = _Experts(ops, config)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.experts(x, *softmax_top_k(self.router(x, step.adapters), self._config), step)


class _Experts(RoutedExperts):
    def __init__(self, ops: Operators, config: GptOssConfig) -> None:
        super().__init__(ops, config.experts, config.hidden_size)
        self._alpha, self._limit = config.swiglu_alpha, config.swiglu_limit

    def sources(self, path: str) -> Iterator[Source]:
        for bias in super().sources(path):
            yield bias._replace(shape=(self._config.count, bias.shape[1])).cut(self._own)

    def _hold(self, own: range) -> None:
        ops, count, hidden, inner = self._ops, self._config.count, self._hidden_size, self._config.inner_size
        self._own = own
        self.gate_up_proj = _TransposedStack(ops, count, own, 2 * inner, hidden)
        self.down_proj = _TransposedStack(ops, count, own, hidden, inner)
        self.gate_up_proj_bias = parameter(len(own), 2 * inner, dtype=ops.dtype)
        self.down_proj_bias = parameter(len(own), hidden, dtype=ops.dtype)

    def _mix(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        mlp = self.gate_up_proj.matrix, self._swiglu, self.down_proj.matrix
        return self._ops.gemm.experts(
            x, topk_ids, topk_weights, *mlp, biases=(self.gate_up_proj_bias, self.down_proj_bias)
        )

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up[:, ::2].clamp(max=self._limit), gate_up[:, 1::2].clamp(-self._limit, self._limit)
        return self._ops.rowwise.activate(self._alpha * gate, "sigmoid").mul_(gate).mul_(up.add_(1))


class _TransposedStack(MatrixModule):
    """Checkpoints hold it as one tensor, [experts, inputs, outputs]."""

    transposed = True

    def __init__(self, ops: Operators, count: int, own: range, outputs: int, inputs: int) -> None:
        super().__init__(ops, len(own), outputs, inputs)
        self._count, self._own = count, own

    def sources(self, path: str) -> Iterator[Source]:
        yield Source(path, (self._count, self.inputs, self.outputs), self._write_all).cut(self._own)

    def _write_all(self, values: StoredTensor) -> None:
        for expert, matrix in enumerate(values):
            self._write(0, matrix, expert)
