"""GPT-2."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from common.cache.state import LayerState
from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import Activation
from common.engine.layers.attention import token_tensor
from common.engine.layers.base import Module
from common.engine.layers.linear import TransposedLinear
from common.engine.layers.matrix import Embedding
from common.engine.layers.norm import LayerNorm
from common.engine.models.base import Model, ModelConfig
from common.engine.models.checks import require, require_plain_decoder
from common.engine.step import Step
from splitfill.settings import Settings

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")


@dataclass(frozen=True, kw_only=True)
class Gpt2Config(ModelConfig):
    positions: int
    heads: int
    inner_size: int
    activation: Activation
    norm_eps: float
    # Of attention's scores, for each layer.
    scales: tuple[float, ...]


class Gpt2(Model):
    embedding_name = "wte.weight"

    def __init__(self, ops: Operators, config: Gpt2Config) -> None:
        super().__init__(ops, config)
        self._add = ops.rowwise.add
        self.wte = Embedding(ops, config.vocab_size, config.hidden_size)
        self.wpe = Embedding(ops, config.positions, config.hidden_size)
        self.h = nn.ModuleList(_Layer(ops, config, index) for index in range(len(config.scales)))
        self.ln_f = LayerNorm(ops, config.hidden_size, config.norm_eps)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        x = self._add(self.wte(tokens), self.wpe(step.positions))
        for layer in self.h:
            x = layer(x, step)
        return self.ln_f(x)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> Gpt2Config:
        require_plain_decoder(hf)
        require("activation_function", hf.activation_function, *_ACTIVATIONS)
        scale = (hf.n_embd // hf.n_head) ** -0.5 if hf.scale_attn_weights else 1.0
        return Gpt2Config(
            vocab_size=hf.vocab_size,
            hidden_size=hf.n_embd,
            tied=hf.tie_word_embeddings,
            positions=hf.n_positions,
            heads=hf.n_head,
            inner_size=hf.n_inner or 4 * hf.n_embd,
            activation=_ACTIVATIONS[hf.activation_function],
            norm_eps=hf.layer_norm_epsilon,
            scales=tuple(scale / (at + 1 if hf.scale_attn_by_inverse_layer_idx else 1) for at in range(hf.n_layer)),
        )


class _Layer(Module):
    def __init__(self, ops: Operators, config: Gpt2Config, index: int) -> None:
        super().__init__()
        self._add = ops.rowwise.add
        self.ln_1, self.attn = LayerNorm(ops, config.hidden_size, config.norm_eps), _Attention(ops, config, index)
        self.ln_2, self.mlp = LayerNorm(ops, config.hidden_size, config.norm_eps), _Mlp(ops, config)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self._add(x, self.attn(self.ln_1(x), step))
        return self._add(x, self.mlp(self.ln_2(x), step))


class _Attention(Module):
    def __init__(self, ops: Operators, config: Gpt2Config, layer: int) -> None:
        super().__init__()
        self._rowwise, self._layer, self._scale = ops.rowwise, layer, config.scales[layer]
        self.head_dim = config.hidden_size // config.heads
        self.state = LayerState((token_tensor(ops, "kv", 2, config.heads, self.head_dim),))
        self.c_attn = TransposedLinear(ops, config.hidden_size, 3 * config.hidden_size, bias=True)
        self.c_proj = TransposedLinear(ops, config.hidden_size, config.hidden_size, bias=True)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        stored, slots = step.stored(self._layer)
        queries = self._rowwise.rotate_and_store(
            self.c_attn(x, step.adapters), norms=None, rotation=None, kv=stored["kv"], slots=slots
        )
        return self.c_proj(step.attend(self._layer, queries, self._scale), step.adapters)


class _Mlp(Module):
    def __init__(self, ops: Operators, config: Gpt2Config) -> None:
        super().__init__()
        self._activate = partial(ops.rowwise.activate, function=config.activation)
        self.c_fc = TransposedLinear(ops, config.hidden_size, config.inner_size, bias=True)
        self.c_proj = TransposedLinear(ops, config.inner_size, config.hidden_size, bias=True)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.c_proj(self._activate(self.c_fc(x, step.adapters)), step.adapters)
