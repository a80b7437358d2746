"""Grouped-query attention."""

from dataclasses import dataclass

from torch import Tensor

from common.cache.state import WHOLE, LayerState, TokenTensor
from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import HeadNorms, rotate
from common.engine.layers.base import Loadable, parameter
from common.engine.layers.linear import FusedLinear, Linear
from common.engine.layers.norm import RMSNorm
from common.engine.layers.rope import Rope, RopeConfig
from common.engine.step import Step
from splitfill.errors import StartupError


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeConfig
    window: int = WHOLE
    soft_cap: float = 0.0
    qkv_bias: bool = False
    out_bias: bool = False
    # Of the RMS norms of each head's query and key, if it has them.
    norm_eps: float | None = None
    norm_offset: float = 0.0
    norms_values: bool = False
    values_are_keys: bool = False
    # Whether each head has a learned score that takes a share of its softmax.
    sinks: bool = False

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise StartupError(
                f"config.json has num_key_value_heads {self.kv_heads}, which does not divide {self.heads} heads. "
                "Correct it."
            )
        if self.window < 0:
            raise StartupError(f"config.json has sliding_window {self.window}. Make it positive, or null.")


def token_tensor(ops: Operators, name: str, *shape: int) -> TokenTensor:
    return TokenTensor(name, shape, str(ops.dtype).removeprefix("torch."))


class Attention(Loadable):
    def __init__(self, ops: Operators, config: AttentionConfig, hidden_size: int, layer: int) -> None:
        super().__init__()
        self._rowwise, self._config, self._layer, self.head_dim = ops.rowwise, config, layer, config.head_dim
        self.state = LayerState((token_tensor(ops, "kv", 2, config.kv_heads, config.head_dim),), config.window)
        width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = ("q_proj", width), ("k_proj", kv_width), ("k_proj" if config.values_are_keys else "v_proj", kv_width)
        self.qkv_proj = FusedLinear(ops, hidden_size, parts, config.qkv_bias)
        self.o_proj = Linear(ops, width, hidden_size, config.out_bias)
        self.rope = Rope(ops, config.rope)
        self.sinks = parameter(config.heads) if config.sinks else None
        if config.norm_eps is not None:
            self.q_norm = RMSNorm(ops, config.head_dim, config.norm_eps, config.norm_offset)
            self.k_norm = RMSNorm(ops, config.head_dim, config.norm_eps, config.norm_offset)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.o_proj(self.mix(x, step), step.adapters)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        """All heads' outputs, side by side."""
        stored, slots = step.stored(self._layer)
        qkv = self.qkv_proj(x, step.adapters)
        queries = self._rowwise.rotate_and_store(qkv, self._norms(), self.rope(step), stored["kv"], slots)
        return step.attend(self._layer, queries, self._config.scale, self._config.soft_cap, self.sinks)

    def _norms(self) -> HeadNorms | None:
        if self._config.norm_eps is None:
            return None
        return HeadNorms(self.q_norm.weight, self.k_norm.weight, self._config.norm_eps, self._config.norms_values)


class SharedKvAttention(Loadable):
    """Its normed queries attend to what the layer `source` has stored, so it declares no state."""

    unused = "k_proj", "v_proj", "k_norm"

    def __init__(self, ops: Operators, config: AttentionConfig, hidden_size: int, source: int) -> None:
        super().__init__()
        assert config.norm_eps is not None
        self._config, self._source = config, source
        self.q_proj = Linear(ops, hidden_size, config.heads * config.head_dim, config.qkv_bias)
        self.q_norm = RMSNorm(ops, config.head_dim, config.norm_eps, config.norm_offset)
        self.o_proj = Linear(ops, config.heads * config.head_dim, hidden_size, config.out_bias)
        self.rope = Rope(ops, config.rope)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        config = self._config
        queries = self.q_norm(self.q_proj(x, step.adapters).view(-1, config.head_dim))
        queries = rotate(queries.view(len(x), config.heads, config.head_dim), self.rope(step)[:, None])
        return self.o_proj(step.attend(self._source, queries, config.scale, config.soft_cap), step.adapters)
