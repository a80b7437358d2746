"""The workers' side of `splitfill plan`: a worker's own sizing, run for a card that is not there."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from common.cache.pages import Shard
from common.checkpoint import Checkpoint
from common.engine.backends.backend import Backend, CardLimits, card_dtype, reference_backend
from common.engine.backends.cuda.sharing import CardShare
from common.engine.backends.device import Device
from common.engine.footprint import Footprint
from common.engine.models.base import Model
from splitfill.errors import StartupError
from splitfill.settings import Assignment

# The longest sequence that a worker holds. Raises StartupError if it would not start.
KvTokens: TypeAlias = Callable[[Assignment, Backend, Model, Checkpoint], int]


class PlannedCard(Device):
    def __init__(self, spare_bytes: int) -> None:
        super().__init__("meta")
        self._spare_bytes = spare_bytes

    @property
    def is_card(self) -> bool:
        return True

    def spare_bytes(self) -> int:
        return self._spare_bytes


def planned_backend(spare_bytes: int, dtype: torch.dtype) -> Backend:
    backend = reference_backend(PlannedCard(spare_bytes), dtype)
    backend.ops.attention.selection_bytes = CardLimits.selection_bytes
    return backend._replace(limits=CardLimits())


class Planner:
    def __init__(self, assignment: Assignment, kv_tokens: KvTokens, role: str) -> None:
        self._assignment, self._kv_tokens, settings = assignment, kv_tokens, assignment.settings
        self._role = role
        self._dtype = card_dtype(settings.dtype)
        self._checkpoint = Checkpoint(settings)
        self._footprint = Footprint(self._checkpoint, settings, self._dtype)

    def describe(self) -> dict[str, Any]:
        model = self._footprint.model(Shard(), self._role)
        model.check_head_dim(planned_backend(0, self._dtype))
        return {"longest": self._checkpoint.max_model_len, "divisible": model.divisible}

    def weights(self, ranks: int, sharded: bool, decode: int) -> list[int]:
        role = self._role if decode else ""
        return [self._footprint.rank_bytes(Shard(rank, ranks) if sharded else Shard(), role) for rank in range(ranks)]

    def fit(self, ranks: int, sharded: bool, card_bytes: int, sharers: int, decode: int) -> dict[str, Any]:
        """Of the fullest rank. `kv_tokens` is None if the model declares its state only once it has weights."""
        settings = replace(self._assignment.settings, cp=ranks, decode_ranks=ranks, shard_weights=sharded)
        assignment = replace(self._assignment, settings=replace(settings, decode=decode))
        shards, role = ranks if sharded else 1, self._role if decode else ""
        model = self._footprint.model(Shard(shards - 1, shards), role)
        weights = self._footprint.most_bytes(shards, role)
        allowed = CardShare(0, sharers).allowed_bytes(card_bytes)
        tokens = None if weights < allowed else 0
        if weights < allowed and model.layer_states:
            backend = planned_backend(allowed - weights, self._dtype)
            try:
                tokens = self._kv_tokens(assignment, backend, model, self._checkpoint)
            except StartupError:
                tokens = 0
        return {"weights_bytes": weights, "allowed_bytes": allowed, "kv_tokens": tokens}


def answer_questions(kv_tokens: KvTokens, role: str) -> None:
    """Each line of standard input names a method of `Planner` and its arguments, and gets a line in reply."""
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        planner = Planner(Assignment.from_json(sys.argv[1]), kv_tokens, role)
        for method, arguments in map(json.loads, sys.stdin):
            print(json.dumps({"answer": getattr(planner, method)(*arguments)}), file=replies, flush=True)
    except StartupError as error:
        print(json.dumps({"error": str(error)}), file=replies, flush=True)
