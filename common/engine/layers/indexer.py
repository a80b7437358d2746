"""DeepSeek's indexer: one small key for each token, by which a query finds the tokens worth attending to."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.cache.state import TokenTensor
from common.engine.backends.backend import Operators
from common.engine.backends.index_keys import IndexKeys, Search, quantise
from common.engine.backends.reference.rowwise import rotate
from common.engine.batch import AdapterRows
from common.engine.layers.attention import token_tensor
from common.engine.layers.linear import Linear
from common.engine.layers.norm import LayerNorm
from splitfill.errors import StartupError

_KEY_NORM_EPS = 1e-6


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_dim: int
    rotary_dim: int
    top_k: int
    fp8_keys: bool
    interleaved_rope: bool

    def __post_init__(self) -> None:
        if self.top_k < 1 or self.head_dim < self.rotary_dim:
            raise StartupError(
                f"config.json has index_topk {self.top_k} and index_head_dim {self.head_dim}. "
                f"They must be at least 1 and qk_rope_head_dim ({self.rotary_dim})."
            )


class Indexer(nn.Module):
    def __init__(self, ops: Operators, config: IndexerConfig, hidden_size: int, query_rank: int) -> None:
        super().__init__()
        self._config, self.row_width = config, 2 * config.top_k
        self.wq_b = Linear(ops, query_rank, config.heads * config.head_dim)
        self.wk = Linear(ops, hidden_size, config.head_dim)
        self.k_norm = LayerNorm(ops, config.head_dim, _KEY_NORM_EPS)
        self.weights_proj = Linear(ops, hidden_size, config.heads, wide=True)
        self.tensors = [token_tensor(ops, "index_key", config.head_dim)]
        if config.fp8_keys:
            self.tensors = [
                TokenTensor("index_key", (config.head_dim,), "int8"),
                TokenTensor("index_scale", (1,), "float32"),
            ]

    def store(
        self, x: Tensor, rotation: Tensor, stored: dict[str, Tensor], slots: Tensor, adapters: AdapterRows
    ) -> None:
        key = rotate(self.k_norm(self.wk(x, adapters).float()), rotation, self._config.interleaved_rope)
        if self._config.fp8_keys:
            key, scales = quantise(key)
            stored["index_scale"].index_copy_(0, slots, scales)
        stored["index_key"].index_copy_(0, slots, key.to(stored["index_key"].dtype))

    def forward(self, x: Tensor, low_rank: Tensor, rotation: Tensor, adapters: AdapterRows) -> Search:
        """What the rows look for."""
        queries = torch.unflatten(self.wq_b(low_rank, adapters), 1, (self._config.heads, -1))
        queries = rotate(queries, rotation[:, None], self._config.interleaved_rope)
        # The paper's constant factors are left out, since they change no order.
        return Search(queries, self.weights_proj(x, adapters), self._config.top_k)

    @staticmethod
    def keys(context: dict[str, Tensor]) -> IndexKeys:
        return IndexKeys(context["index_key"], context.get("index_scale"))
