"""DiffusionGemma. One set of layers reads the sequence causally, and denoises a canvas that follows it."""

from typing import Any

import torch
from torch import Tensor

from common.engine.kernels.plain import Kernels
from common.engine.models.config import require
from common.engine.models.gemma import Gemma, load_norm
from common.engine.models.mlp import gated_mlp
from common.engine.models.weights import Weights
from common.engine.step import StepContext


class DiffusionGemma(Gemma):
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        require(config, "tie_word_embeddings", True)  # or the two passes have layers of their own
        super().__init__(config, weights, kernels)
        # All that the two passes do not share.
        self._causal_scalars, self._canvas_scalars = (
            [weights.get(f"{stack}.{index}.layer_scalar", 1).item() for index in range(len(self.layer_states))]
            for stack in ("encoder.language_model.layers", "layers")
        )
        own, hidden = weights.under("self_conditioning"), self.hidden_size
        self._conditioning = gated_mlp(own, kernels, hidden, config["intermediate_size"], kernels.gelu_gate)
        self._soft_norm = load_norm(config, kernels, own.get("pre_norm.weight", hidden))
        self._canvas_norm = load_norm(config, kernels, torch.ones(hidden))

    def forward(self, tokens: Tensor, step: StepContext) -> Tensor:
        return self._run(self._embed(tokens), step, self._causal_scalars)

    def denoise(self, tokens: Tensor, soft_embeddings: Tensor, step: StepContext) -> Tensor:
        hint = self._conditioning(self._kernels.add_norm(soft_embeddings, None, self._soft_norm))
        inputs = self._kernels.add_norm(self._embed(tokens), hint, self._canvas_norm)
        return self._run(inputs, step, self._canvas_scalars)

    def soft_embeddings(self, probabilities: Tensor) -> Tensor:
        return self._vocabulary.mix(probabilities).mul_(self._embedding_scale)
