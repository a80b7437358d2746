"""The most tokens a second that this machine's matrix products allow on the score workload."""

import time
from typing import Any

import torch

from common.checkpoint import Checkpoint
from splitfill import Settings

_SIZE, _SECONDS = 1024, 2.0


def ceiling_tokens_per_s(model: str, prompt_tokens: int) -> float:
    return _product_flops_per_s() / _flops_per_token(Checkpoint(Settings(model)).config.to_dict(), prompt_tokens / 2)


def _flops_per_token(config: dict[str, Any], context: float) -> float:
    """Of a model of Llama's shape: its layers, attention over `context` keys, and its head."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    dim = config.get("head_dim") or hidden // heads
    weights = hidden * (2 * dim * (heads + config["num_key_value_heads"]) + 3 * config["intermediate_size"])
    return 2 * (config["num_hidden_layers"] * (weights + 2 * heads * dim * context) + hidden * config["vocab_size"])


def _product_flops_per_s() -> float:
    """The better of oneDNN and torch's own product, in float32, on all cores, on matrices that stay in cache."""
    matrix, rates = torch.randn(_SIZE, _SIZE), []
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, 512)
    for product in (lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], ""), matrix.matmul):
        product(matrix)
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < _SECONDS:
            product(matrix)
            count += 1
        rates.append(2 * _SIZE**3 * count / seconds)
    return max(rates)
