"""DiffusionGemma. One set of layers reads the sequence causally, and denoises a canvas that follows it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from common.engine.backends.backend import Operators
from common.engine.layers.base import Loadable, parameter
from common.engine.layers.mlp import Experts, ExpertsConfig, GatedMlp, router, softmax_top_k
from common.engine.models.base import require
from common.engine.models.gemma import FULL, Gemma, GemmaConfig, GemmaLayer, read_attention, read_sizes
from common.engine.step import Step
from splitfill.settings import Settings


@dataclass(frozen=True, kw_only=True)
class DiffusionGemmaConfig(GemmaConfig):
    experts: ExpertsConfig


class DiffusionGemma(Gemma):
    """Its forward pass only scores and stores KV. Tokens come from `denoise`."""

    prefill_tokens = 0

    def __init__(self, ops: Operators, config: DiffusionGemmaConfig) -> None:
        super().__init__(ops, config, _Layer)
        self._rowwise, self._norm_eps = ops.rowwise, config.norm_eps
        self.self_conditioning = _SelfConditioning(ops, config)
        # All that the causal pass does not share with the canvas, under the names that checkpoints give it.
        causal_layers = nn.ModuleList(_CausalLayer() for _ in self.layers)
        self.encoder = nn.ModuleDict({"language_model": nn.ModuleDict({"layers": causal_layers})})

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        return self._run(
            self.embed_tokens(tokens), step, self.get_submodule("encoder.language_model.layers").children()
        )

    def denoise(self, tokens: Tensor, soft_embeddings: Tensor, step: Step) -> Tensor:
        """Final hidden states, each of which predicts its own position. The first step's soft embeddings are zero."""
        x = self._rowwise.add(self.embed_tokens(tokens), self.self_conditioning(soft_embeddings))
        return self._run(self._rowwise.rms_norm(x, None, self._norm_eps), step, self.layers)

    def soft_embeddings(self, probabilities: Tensor) -> Tensor:
        """What the next step is told of this one's distributions."""
        return self.embed_tokens.expected(probabilities)

    def _run(self, x: Tensor, step: Step, scalars: Iterable[nn.Module]) -> Tensor:
        for layer, own in zip(self.layers, scalars, strict=True):
            x = layer(x, step).mul_(own.layer_scalar)
        return self.norm(x)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> DiffusionGemmaConfig:
        require("tie_word_embeddings", hf.tie_word_embeddings, True)  # or the two passes have layers of their own
        attention = tuple(
            replace(layer, norms_values=True, values_are_keys=kind == FULL)
            for layer, kind in zip(read_attention(hf), hf.layer_types, strict=True)
        )
        experts = ExpertsConfig(hf.num_experts, hf.top_k_experts, hf.moe_intermediate_size)
        return DiffusionGemmaConfig(**read_sizes(hf), norm_offset=0.0, attention=attention, experts=experts)


class _Layer(GemmaLayer):
    """Experts work beside the MLP, on the same input."""

    def __init__(self, ops: Operators, config: DiffusionGemmaConfig, index: int) -> None:
        super().__init__(ops, config, index)
        self.layer_scalar = parameter(1)
        self.router = _Router(ops, config)
        self.experts = Experts(ops, config.experts, config.hidden_size, "gelu_tanh")
        self.post_feedforward_layernorm_1 = config.norm(ops)
        self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = config.norm(ops), config.norm(ops)

    def feed_forward(self, x: Tensor) -> Tensor:
        dense = self.post_feedforward_layernorm_1(super().feed_forward(x))
        routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router.route(x))
        return self._add(dense, self.post_feedforward_layernorm_2(routed))


class _CausalLayer(Loadable):
    def __init__(self) -> None:
        super().__init__()
        self.layer_scalar = parameter(1)


class _Router(Loadable):
    def __init__(self, ops: Operators, config: DiffusionGemmaConfig) -> None:
        super().__init__()
        self._rowwise, self._config = ops.rowwise, config
        self.scale, self.per_expert_scale = parameter(config.hidden_size), parameter(config.experts.count)
        self.proj = router(ops, config.hidden_size, config.experts)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._rowwise.rms_norm(x, self.scale * self._config.hidden_size**-0.5, self._config.norm_eps)
        chosen, shares = softmax_top_k(self.proj(normed), self._config.experts)
        return chosen, shares * self.per_expert_scale[chosen]


class _SelfConditioning(GatedMlp):
    def __init__(self, ops: Operators, config: DiffusionGemmaConfig) -> None:
        super().__init__(ops, config.hidden_size, config.inner_size, "gelu_tanh")
        self.pre_norm = config.norm(ops)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.pre_norm(x))
