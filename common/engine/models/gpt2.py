"""GPT-2."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from common.engine.kernels.plain import Kernels, Linear
from common.engine.models.vocabulary import Vocabulary
from common.engine.models.weights import Weights
from common.engine.pool import TokenState
from common.engine.step import StepContext
from splitfill.errors import StartupError

_GELU_FORMS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}


class Gpt2:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        activation = config.get("activation_function", "gelu_new")
        if activation not in _GELU_FORMS:
            raise StartupError(f"config.json has activation_function {activation!r}; GPT-2 needs a GELU.")
        self._gelu_form = _GELU_FORMS[activation]
        self.hidden_size: int = config["n_embd"]
        self._heads = (config["n_head"], self.hidden_size // config["n_head"])
        self._layers = [_Layer(config, weights, kernels, index) for index in range(config["n_layer"])]
        kv = TokenState("kv", (2, *self._heads), kernels.dtype)
        self.layer_states: Sequence[Sequence[TokenState]] = [[kv] for _ in self._layers]
        self._norm = _layer_norm(config, weights, kernels, "ln_f")
        self._positions = kernels.parameter(weights.get("wpe.weight", config["n_positions"], self.hidden_size))
        shape, tied = (config["vocab_size"], self.hidden_size), config.get("tie_word_embeddings", True)
        self._vocabulary = Vocabulary(weights, kernels, "wte.weight", shape, tied)
        self.head = self._vocabulary.head

    def forward(self, tokens: Tensor, step: StepContext) -> Tensor:
        residual = self._vocabulary.embed(tokens) + self._positions[step.positions]
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(layer.attention_norm(residual)).unflatten(1, (3, *self._heads))
            step.stored(index)["kv"].index_copy_(0, step.slots, qkv[:, 1:])
            residual += layer.out(step.attend(index, qkv[:, 0], layer.scale))
            residual += layer.down(F.gelu(layer.up(layer.mlp_norm(residual)), approximate=self._gelu_form))
        return self._norm(residual)


class _Layer:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels, index: int) -> None:
        hidden = config["n_embd"]
        inner = config.get("n_inner") or 4 * hidden

        def linear(name: str, inputs: int, outputs: int) -> Linear:
            matrix = weights.get(f"h.{index}.{name}.weight", inputs, outputs)  # stored transposed
            return kernels.linear(matrix.T, weights.get(f"h.{index}.{name}.bias", outputs))

        self.qkv = linear("attn.c_attn", hidden, 3 * hidden)
        self.out = linear("attn.c_proj", hidden, hidden)
        self.up = linear("mlp.c_fc", hidden, inner)
        self.down = linear("mlp.c_proj", inner, hidden)
        self.attention_norm = _layer_norm(config, weights, kernels, f"h.{index}.ln_1")
        self.mlp_norm = _layer_norm(config, weights, kernels, f"h.{index}.ln_2")
        self.scale = (hidden // config["n_head"]) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            self.scale /= index + 1


def _layer_norm(config: dict[str, Any], weights: Weights, kernels: Kernels, name: str) -> Callable[[Tensor], Tensor]:
    weight, bias = (kernels.parameter(weights.get(f"{name}.{part}", config["n_embd"])) for part in ("weight", "bias"))
    eps = config.get("layer_norm_epsilon", 1e-5)
    return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=eps)
