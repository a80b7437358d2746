"""DeepSeek's indexer: one small key for each token, by which a query finds the tokens worth attending to."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.kernels.index_keys import IndexKeys, Search, quantise
from common.engine.kernels.plain import Kernels
from common.engine.models.rope import pair_up, rotate
from common.engine.models.weights import Weights
from common.engine.pool import TokenState
from splitfill.errors import StartupError

_KEY_NORM_EPS = 1e-6


class Indexer:
    def __init__(self, config: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        hidden, heads, dim = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
        self._dim, self._rotary_dim, self._top_k = dim, config["qk_rope_head_dim"], config["index_topk"]
        if self._top_k < 1 or dim < self._rotary_dim:
            raise StartupError(
                f"config.json has index_topk {self._top_k} and index_head_dim {dim}. "
                f"They must be at least 1 and qk_rope_head_dim ({self._rotary_dim})."
            )
        # Unlike the attention that it serves, it rotates the two halves of its rotary part against each other.
        order = torch.cat(
            [pair_up(torch.arange(self._rotary_dim), self._rotary_dim), torch.arange(self._rotary_dim, dim)]
        )
        queries = weights.get("wq_b.weight", heads * dim, config["q_lora_rank"])
        self._queries = kernels.linear(queries.view(heads, dim, -1)[:, order].flatten(0, 1))
        self._key = kernels.linear(weights.get("wk.weight", dim, hidden)[order])
        self._gain, self._shift = (
            weights.get(f"k_norm.{part}", dim)[order].to(kernels.device, torch.float32) for part in ("weight", "bias")
        )
        # The model's constant factors are left out, since they change no order.
        self._head_weights = weights.get("weights_proj.weight", heads, hidden).to(kernels.device, torch.float32)
        self.states = [TokenState("index_key", (dim,), kernels.dtype)]
        if config["indexer_dtype"] == "fp8":
            self.states = [TokenState("index_key", (dim,), torch.int8), TokenState("index_scale", (1,), torch.float32)]
        kernels.reserve(row_width=2 * self._top_k, scratch_bytes=kernels.selection_bytes)

    def store_and_ask(
        self, rows: Tensor, low_rank: Tensor, rotation: Tensor, stored: dict[str, Tensor], slots: Tensor
    ) -> Search:
        key = F.layer_norm(self._key(rows).float(), (self._dim,), self._gain, self._shift, _KEY_NORM_EPS)
        key = self._rotate(key, rotation[:, 0])
        if "index_scale" in stored:
            key, scales = quantise(key)
            stored["index_scale"].index_copy_(0, slots, scales)
        stored["index_key"].index_copy_(0, slots, key.to(stored["index_key"].dtype))
        queries = self._rotate(self._queries(low_rank).view(len(rows), -1, self._dim), rotation)
        return Search(queries, F.linear(rows.float(), self._head_weights), self._top_k)

    @staticmethod
    def keys(context: dict[str, Tensor]) -> IndexKeys:
        return IndexKeys(context["index_key"], context.get("index_scale"))

    def _rotate(self, vectors: Tensor, rotation: Tensor) -> Tensor:
        vectors[..., : self._rotary_dim] = rotate(vectors[..., : self._rotary_dim], rotation)
        return vectors
