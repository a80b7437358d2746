"""The parts of a back end."""

from typing import NamedTuple

import torch

from common.engine.backends.device import Device
from common.engine.backends.reference.attention import AttentionOps
from common.engine.backends.reference.delta_rule import DeltaRuleOps
from common.engine.backends.reference.gemm import GemmOps
from common.engine.backends.reference.logits import LogitOps
from common.engine.backends.reference.rowwise import RowwiseOps


class Operators(NamedTuple):
    # Of activations and KV.
    dtype: torch.dtype
    gemm: GemmOps
    rowwise: RowwiseOps
    attention: AttentionOps
    logits: LogitOps
    delta_rule: DeltaRuleOps


class Limits:
    """The sizes that suit a device. These are the CPU's."""

    page_slots = 16
    chunk_tokens = 512
    # For each rank of a group. Every step gathers the earlier steps' KV again, so a group takes fewer, larger ones.
    rank_chunk_tokens = 1024
    # All that the head holds at once: a tile of logits, and the scratch to reduce it.
    head_bytes = 42 << 20
    largest_head_dim: int | None = None
    # Whether prefill runs its small steps as graphs too. They are common where prompts share a cached prefix.
    prefill_graphs = True
    # The rows whose arithmetic takes as long as reading the weights does.
    step_rows = 6


class CardLimits(Limits):
    page_slots = 64
    chunk_tokens = rank_chunk_tokens = 8192
    head_bytes = 1 << 30
    # The scores by which sparse attention selects its keys.
    selection_bytes = 128 << 20
    largest_head_dim = 512
    prefill_graphs = False
    step_rows = 100


class Backend(NamedTuple):
    device: Device
    ops: Operators
    limits: Limits


def card_dtype(flag: str) -> torch.dtype:
    """What --dtype means on a GPU."""
    dtype: torch.dtype = getattr(torch, "bfloat16" if flag == "auto" else flag)
    return dtype


def reference_backend(device: Device, dtype: torch.dtype) -> Backend:
    ops = Operators(dtype, GemmOps(device, dtype), RowwiseOps(), AttentionOps(device), LogitOps(device), DeltaRuleOps())
    return Backend(device, ops, Limits())
