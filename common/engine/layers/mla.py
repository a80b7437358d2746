"""DeepSeek's multi-head latent attention (MLA), over all keys or those that an indexer selects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.cache.state import LayerState
from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import rotate
from common.engine.batch import AdapterRows
from common.engine.layers.attention import token_tensor
from common.engine.layers.base import Loadable, Source
from common.engine.layers.indexer import Indexer, IndexerConfig
from common.engine.layers.linear import FusedLinear, Linear, sibling
from common.engine.layers.lora import Factors, add_low_rank
from common.engine.layers.matrix import MatrixModule
from common.engine.layers.norm import RMSNorm
from common.engine.layers.rope import Rope, RopeConfig
from common.engine.loading.stored import StoredTensor
from common.engine.step import Step

# The norms of the two low-rank vectors do not follow rms_norm_eps.
_LOW_RANK_EPS = 1e-6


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

    # For `Model.has_wide_products`: on a GPU, the rounding of its products by head depends on the batch too.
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
        self.q_b_proj = Linear(ops, config.query_rank, query_size) if config.query_rank else None
        self.kv_a_layernorm = RMSNorm(ops, config.kv_rank, _LOW_RANK_EPS)
        self.absorb_keys = _UpProjection(ops, config, range(nope_dim), backwards=True)
        self.expand_values = _UpProjection(ops, config, range(nope_dim, nope_dim + config.value_dim))
        self.o_proj = Linear(ops, heads * config.value_dim, hidden_size)
        self.rope = Rope(ops, config.rope)
        self.indexer = Indexer(ops, config.indexer, hidden_size, query_part[1]) if config.indexer else None
        self.unused = ("indexer",) if config.sparse and not config.indexer else ()
        index_tensors = self.indexer.tensors if self.indexer else []
        self.state = LayerState((token_tensor(ops, "latent", latent_dim), *index_tensors))

    def forward(self, x: Tensor, step: Step) -> Tensor:
        config, rotation = self._config, self.rope(step)
        low_rank = self.q_a_layernorm(self.store(x, rotation, *step.stored(self._layer), step.adapters))
        search = self.indexer(x, low_rank, rotation, step.adapters) if self.indexer else None

        context = step.context(self._layer)
        if not len(x):
            return x
        if search:
            step.selected = step.select(search, Indexer.keys(context))
        queries = self.q_b_proj(low_rank, step.adapters) if self.q_b_proj else low_rank
        nope, rope = torch.split(queries.view(len(x), config.heads, -1), [config.nope_dim, config.rope_dim], 2)
        absorbed = self.absorb_keys(nope, step.adapters)
        queries = torch.cat([absorbed, rotate(rope, rotation[:, None], config.interleaved_rope)], 2)
        values = self.expand_values(self._attend(queries, context["latent"], step), step.adapters)
        return self.o_proj(values.flatten(1), step.adapters)

    def store(
        self, x: Tensor, rotation: Tensor, stored: dict[str, Tensor], slots: Tensor, adapters: AdapterRows
    ) -> Tensor:
        """Stores the rows' latents and index keys. Returns their low-rank queries, which the same product gives."""
        low_rank, latent, key_rope = torch.split(self.down_proj(x, adapters), self._down_sizes, 1)
        key_rope = rotate(key_rope, rotation, self._config.interleaved_rope)
        stored["latent"].index_copy_(0, slots, torch.cat([self.kv_a_layernorm(latent), key_rope], 1))
        if self.indexer:
            self.indexer.store(x, rotation, stored, slots, adapters)
        return low_rank

    def _attend(self, queries: Tensor, latents: Tensor, step: Step) -> Tensor:
        if not self._config.sparse:
            return step.attention(self._layer).over_latents(queries, latents, self._config.kv_rank, self._scale)
        assert step.selected is not None
        return self._ops.attention.attend_selected(queries, latents, step.selected, self._config.kv_rank, self._scale)


class _UpProjection(MatrixModule):
    """A matrix for each head, which is `rows` of that head's rows of kv_b_proj. `backwards` transposes it."""

    stays_quantised = False
    takes_adapters = True

    def __init__(self, ops: Operators, config: MlaConfig, rows: range, backwards: bool = False) -> None:
        shape = len(rows), config.kv_rank
        super().__init__(ops, config.heads, *(shape[::-1] if backwards else shape))
        self._config, self._rows, self._backwards = config, slice(rows.start, rows.stop), backwards

    def forward(self, x: Tensor, adapters: AdapterRows) -> Tensor:
        return add_low_rank(self._gemm.by_head(x, self.matrix), x, self.adapters, adapters, self._gemm.by_head)

    def sources(self, path: str) -> Iterator[Source]:
        config = self._config
        shape = config.heads * (config.nope_dim + config.value_dim), config.kv_rank
        yield Source(sibling(path, "kv_b_proj.weight"), shape, self._write_heads)

    def _write_heads(self, values: StoredTensor) -> None:
        for index, head in enumerate(values.chunk(self._config.heads)):
            self._write(0, head[self._rows].mT if self._backwards else head[self._rows], index)

    def _arrange(self, path: str, factors: Mapping[str, Factors]) -> Factors:
        ((a, b),), heads = factors.values(), self._config.heads
        a, b = a.expand(heads, -1, -1), torch.unflatten(b, 0, (heads, -1))[:, self._rows]
        return Factors(b.mT, a.mT) if self._backwards else Factors(a, b)
