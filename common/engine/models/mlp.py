"""The feed-forward half of a layer: one gated MLP, or a few of many experts for each row."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.kernels.plain import Experts, Gate, Kernels, Linear
from common.engine.models.weights import Weights
from splitfill.errors import StartupError


def gated_mlp(weights: Weights, kernels: Kernels, hidden: int, inner: int, gate: Gate) -> Linear:
    gate_up, down = gated_products(weights, kernels, hidden, inner)
    return lambda rows: down(gate(gate_up(rows)))


def gated_products(
    weights: Weights, kernels: Kernels, hidden: int, inner: int, bias: bool = False
) -> tuple[Linear, Linear]:
    biases = (_gate_up(weights, "bias", inner), weights.get("down_proj.bias", hidden)) if bias else (None, None)
    gate_up = kernels.linear(_gate_up(weights, "weight", inner, hidden), biases[0])
    return gate_up, kernels.linear(weights.get("down_proj.weight", hidden, inner), biases[1])


def load_experts(weights: Weights, kernels: Kernels, shape: tuple[int, int, int], per_row: int, gate: Gate) -> Experts:
    """`shape` is the number of experts, their inner size and the hidden size."""
    count, inner, hidden = shape
    if not 0 < per_row <= count:
        raise StartupError(f"config.json sends each token to {per_row} of {count} experts. Correct it.")

    def matrices() -> Iterator[tuple[Tensor, Tensor]]:
        if weights.has("gate_up_proj"):  # all experts in one tensor
            stacks = (
                weights.get("gate_up_proj", count, 2 * inner, hidden),
                weights.get("down_proj", count, hidden, inner),
            )
            yield from zip(*stacks, strict=True)
        else:
            for expert in (weights.under(str(index)) for index in range(count)):
                yield _gate_up(expert, "weight", inner, hidden), expert.get("down_proj.weight", hidden, inner)

    kernels.reserve(row_width=per_row * max(2 * inner, hidden))
    return kernels.experts(matrices(), gate)


def router_logits(weight: Tensor, kernels: Kernels) -> Linear:
    """In float32 whatever the model's type, since a rounding error here swaps a whole expert."""
    wide = weight.to(kernels.device, torch.float32)
    return lambda rows: F.linear(rows.float(), wide)


def likeliest(logits: Tensor, per_row: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """Each row's experts and their shares, by softmax."""
    shares, chosen = logits.softmax(1).topk(per_row)
    return chosen, shares / shares.sum(1, keepdim=True) if normalise else shares


def _gate_up(weights: Weights, suffix: str, *shape: int) -> Tensor:
    return torch.cat([weights.get(f"{name}_proj.{suffix}", *shape) for name in ("gate", "up")])
