"""DeepSeek's multi-head latent attention (MLA), over all keys or those that an indexer selects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.cache.state import LayerState
from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import rotate
from common.engine.layers.attention import token_tensor
from common.engine.layers.base import Loadable, Source
from common.engine.layers.indexer import Indexer, IndexerConfig
from common.engine.layers.linear import FusedLinear, Linear, MatrixModule, sibling
from common.engine.layers.norm import RMSNorm
from common.engine.layers.rope import Rope, RopeConfig
from common.engine.loading.stored import StoredTensor
from common.engine.step import Step

# The norms of the two low-rank vectors do not follow rms_norm_eps.
_LOW_RANK_EPS = 1e-6
_Cut = Callable[[StoredTensor], StoredTensor]


@dataclass(frozen=True)
class MlaConfig:
    heads: int
    # None if queries come straight from the hidden state.
    query_rank: int | None
    kv_rank: int
    # A key has a part without positions (NoPE), and a rotary part that all heads share.
    nope_dim: int
    rope_dim: int
    value_dim: int
    rope: RopeConfig
    interleaved_rope: bool
    # Whether it attends to selected keys only. A sparse layer without an indexer takes the last selection.
    sparse: bool = False
    indexer: IndexerConfig | None = None


class Mla(Loadable):
    """A token stores one latent for all heads. Keys and values are never expanded from it: each head's key
    matrix is absorbed into its query, and its value matrix is applied to the mixed latents."""

    # Like those of a wide matrix, its products by head are rounded by the batch on a GPU.
    wide = True

    def __init__(self, ops: Operators, config: MlaConfig, hidden_size: int, layer: int) -> None:
        super().__init__()
        self._ops, self._config, self._layer, self.head_dim = ops, config, layer, config.kv_rank
        heads, nope_dim, latent_dim = config.heads, config.nope_dim, config.kv_rank + config.rope_dim
        self._scale = (nope_dim + config.rope_dim) ** -0.5 * config.rope.softmax_factor
        self.row_width = heads * latent_dim
        query_size = heads * (nope_dim + config.rope_dim)
        query_part = ("q_a_proj", config.query_rank) if config.query_rank else ("q_proj", query_size)
        self._down_sizes = [query_part[1], config.kv_rank, config.rope_dim]
        self.down_proj = FusedLinear(ops, hidden_size, [query_part, ("kv_a_proj_with_mqa", latent_dim)])
        self.q_a_layernorm = RMSNorm(ops, config.query_rank, _LOW_RANK_EPS) if config.query_rank else nn.Identity()
        self.q_b_proj = Linear(ops, config.query_rank, query_size) if config.query_rank else nn.Identity()
        self.kv_a_layernorm = RMSNorm(ops, config.kv_rank, _LOW_RANK_EPS)
        self.absorb_keys = _UpProjection(ops, config, config.kv_rank, nope_dim, lambda head: head[:nope_dim].mT)
        self.expand_values = _UpProjection(ops, config, config.value_dim, config.kv_rank, lambda head: head[nope_dim:])
        self.o_proj = Linear(ops, heads * config.value_dim, hidden_size)
        self.rope = Rope(ops, config.rope)
        self.indexer = Indexer(ops, config.indexer, hidden_size, query_part[1]) if config.indexer else None
        self.unused = ("indexer",) if config.sparse and not config.indexer else ()
        index_tensors = self.indexer.tensors if self.indexer else []
        self.state = LayerState((token_tensor(ops, "latent", latent_dim), *index_tensors))

    def forward(self, x: Tensor, step: Step) -> Tensor:
        config, rotation, (stored, slots) = self._config, self.rope(step), step.stored(self._layer)
        low_rank, latent, key_rope = torch.split(self.down_proj(x), self._down_sizes, 1)
        low_rank = self.q_a_layernorm(low_rank)
        latent = torch.cat([self.kv_a_layernorm(latent), rotate(key_rope, rotation, config.interleaved_rope)], 1)
        stored["latent"].index_copy_(0, slots, latent)
        search = self.indexer(x, low_rank, rotation, stored, slots) if self.indexer else None

        context = step.context(self._layer)
        if not len(x):
            return x
        if search:
            step.selected = step.select(search, Indexer.keys(context))
        queries = self.q_b_proj(low_rank).view(len(x), config.heads, -1)
        nope, rope = torch.split(queries, [config.nope_dim, config.rope_dim], 2)
        queries = torch.cat([self.absorb_keys(nope), rotate(rope, rotation[:, None], config.interleaved_rope)], 2)
        return self.o_proj(self.expand_values(self._attend(queries, context["latent"], step)).flatten(1))

    def _attend(self, queries: Tensor, latents: Tensor, step: Step) -> Tensor:
        if not self._config.sparse:
            return step.attention(self._layer).over_latents(queries, latents, self._config.kv_rank, self._scale)
        assert step.selected is not None
        return self._ops.attention.attend_selected(queries, latents, step.selected, self._config.kv_rank, self._scale)


class _UpProjection(MatrixModule):
    """A matrix for each head, which `cut` takes from that head's rows of kv_b_proj."""

    stays_quantised = False

    def __init__(self, ops: Operators, config: MlaConfig, outputs: int, inputs: int, cut: _Cut) -> None:
        super().__init__(ops, config.heads, outputs, inputs)
        self._config, self._cut = config, cut

    def forward(self, x: Tensor) -> Tensor:
        return self._gemm.by_head(x, self.matrix)

    def sources(self, path: str) -> Iterator[Source]:
        config = self._config
        shape = config.heads * (config.nope_dim + config.value_dim), config.kv_rank
        yield Source(sibling(path, "kv_b_proj.weight"), shape, self._write_heads)

    def _write_heads(self, values: StoredTensor) -> None:
        for index, head in enumerate(values.chunk(self._config.heads)):
            self._write(0, self._cut(head), index)
