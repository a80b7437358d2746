"""A model with its pool and head. Prefill and decode each put one together in their own way."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from common.checkpoint import Checkpoint
from common.engine.adapters import attach_adapter, detach_adapter
from common.engine.backends.backend import Backend
from common.engine.batch import SequenceRows, causal, rows_by_adapter
from common.engine.graphs import Graphs
from common.engine.loading.stored import StoredTensor
from common.engine.models.base import Model
from common.engine.pool import KvPool
from common.engine.sampling.head import Head
from common.engine.step import Mask, PackedStep, Step
from common.engine.transfer.rows import RowExchange
from common.group.collectives import Collectives
from common.protocol.messages import Identity
from splitfill.settings import Settings


class Engine:
    def __init__(
        self, backend: Backend, model: Model, pool: KvPool, graph_tokens: int = 0, fused_head: bool = False
    ) -> None:
        """With `graph_tokens`, small steps on contexts of up to that length run as graphs, if the device has any."""
        self.backend, self.device, self.model, self.pool = backend, backend.device, model, pool
        # Grows with every layer and head tile that runs, by which a slow step is told from a stuck one.
        self.progress = 0
        self._adapters: set[str] = set()
        self._graph_tokens = graph_tokens if backend.device.graph_rows and model.capturable else 0
        self._graphs = self._capture()
        self.head = Head(backend, model.head_matrix, model.config.logit_cap, self.advance, fused_head, model.head_bias)

    def forward(
        self,
        sequences: Sequence[SequenceRows],
        tokens: Tensor,
        peers: Collectives | None = None,
        exchange: RowExchange | None = None,
    ) -> Tensor:
        """Runs this rank's rows, stores their KV, and returns their final hidden states.

        A rank without rows runs the model too, since the others wait for it in every collective.
        """
        adapters = {each.adapter for each in sequences if each.adapter}
        if missing := adapters - self._adapters:  # the layers would give the base model's scores
            raise LookupError(f"A step needs the adapter {missing.pop()}, which is not loaded.")
        if self._graphs and self._graphs.takes(len(tokens)) and not adapters:
            return self._graphs.forward(sequences, tokens)
        return self.model(tokens, self.step(sequences, peers, exchange=exchange))

    def step(
        self,
        sequences: Sequence[SequenceRows],
        peers: Collectives | None = None,
        mask: Mask = causal,
        exchange: RowExchange | None = None,
    ) -> Step:
        return PackedStep(sequences, self.pool, self.backend, self.advance, peers, mask, exchange)

    def exchange(
        self, peers: Collectives | None, rows: Sequence[int], adapters: Iterable[tuple[str, int]] = ()
    ) -> RowExchange | None:
        """For a step in which each rank owns so many `rows`. None unless the ranks have divided the weights.

        `adapters` has the adapter and the length of each run of those rows, rank by rank.
        """
        if not (peers and self.model.sharded):
            return None
        return RowExchange(peers, rows, self.device, rows_by_adapter(adapters, self.device))

    def advance(self) -> None:
        self.progress += 1

    def bind_weights(self) -> None:
        """After an update has reallocated a matrix: graphs and the head still have its old address."""
        self._graphs = self._capture()
        self.head.bind(self.model.head_matrix)

    def load_adapter(self, digest: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        """Between steps. Nothing stays mapped to the file."""
        attach_adapter(self.model, digest, config, tensors)
        self._adapters.add(digest)

    def unload_adapter(self, digest: str) -> None:
        """Between steps. No later step may name it."""
        detach_adapter(self.model, digest)
        self._adapters.discard(digest)

    def identity(self, checkpoint: Checkpoint, settings: Settings, pages: int, page_tokens: int) -> Identity:
        layout, shards = self.pool.layout, self.model.dense_shards
        # Dense MLPs round by their number of shards, so groups that promise the same bits must cut them alike.
        cut = f", with dense MLPs in {shards} shards" if settings.same_bits and shards > 1 else ""
        own = {
            "weights": self.model.version,
            "dtype": self.backend.ops.gemm.dtype,
            "kv_layout": layout,
            "same_bits": f"{settings.same_bits}{cut}",
            "model_impl": settings.model_impl,
        }
        fingerprint = checkpoint.fingerprint() | {name: str(value) for name, value in own.items()}
        sizes = pages, page_tokens, self.model.prefill_tokens, layout.token_bytes
        return Identity(fingerprint, *sizes, (os.getpid(),), weights_share=self.model.version_share)

    def _capture(self) -> Graphs | None:
        longest = self._graph_tokens
        return Graphs(self.model, self.pool, self.backend, longest, self.advance) if longest else None
