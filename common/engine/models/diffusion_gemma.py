"""DiffusionGemma. One set of Gemma 4's layers reads the sequence causally, and denoises a canvas that follows it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from common.engine.backends.backend import Operators
from common.engine.layers.base import Loadable, parameter
from common.engine.layers.mlp import GatedMlp
from common.engine.layers.moe import ExpertsConfig
from common.engine.models.checks import require
from common.engine.models.gemma import Gemma
from common.engine.models.gemma4 import Gemma4Config, Gemma4Layer, read_backbone
from common.engine.step import Step
from splitfill.settings import Settings


class DiffusionGemma(Gemma):
    """Its forward pass only scores and stores KV. Tokens come from `denoise`."""

    prefill_tokens = 0
    # To PEFT its two passes are separate layers, each with adapters of its own.
    takes_adapters = False

    def __init__(self, ops: Operators, config: Gemma4Config) -> None:
        super().__init__(ops, config, Gemma4Layer)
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
        x = self._rowwise.add(self.embed_tokens(tokens), self.self_conditioning(soft_embeddings, step))
        return self._run(self._rowwise.rms_norm(x, None, self._norm_eps), step, self.layers)

    def soft_embeddings(self, probabilities: Tensor) -> Tensor:
        """What the next step is told of this one's distributions."""
        return self.embed_tokens.expected(probabilities)

    def _run(self, x: Tensor, step: Step, scalars: Iterable[nn.Module]) -> Tensor:
        for layer, own in zip(self.layers, scalars, strict=True):
            x = layer(x, step).mul_(own.layer_scalar)
        return self.norm(x)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> Gemma4Config:
        require("tie_word_embeddings", hf.tie_word_embeddings, True)  # or the two passes have layers of their own
        experts = ExpertsConfig(hf.num_experts, hf.top_k_experts, hf.moe_intermediate_size)
        return read_backbone(hf, experts, global_values_are_keys=True)


class _CausalLayer(Loadable):
    def __init__(self) -> None:
        super().__init__()
        self.layer_scalar = parameter(1)


class _SelfConditioning(GatedMlp):
    def __init__(self, ops: Operators, config: Gemma4Config) -> None:
        super().__init__(ops, config.hidden_size, config.inner_size, "gelu_tanh")
        self.pre_norm = config.norm(ops)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return super().forward(self.pre_norm(x), step)
