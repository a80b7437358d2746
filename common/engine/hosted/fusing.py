"""transformers' norms and activations make several passes over their input. Ours make one, where they are the same."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn

from common.engine.backends.reference.rowwise import Activation, RowwiseOps

_Forward = Callable[[Tensor], Tensor]


def fuse(model: nn.Module, rowwise: RowwiseOps, device: torch.device) -> None:
    """A name only makes a module a candidate. It is replaced if it gives our results, on small and large inputs."""
    for module in model.modules():
        for width, ours in _candidates(module, rowwise):
            noise = torch.randn(5, 2, 1, width, generator=torch.Generator().manual_seed(0)).add_(0.5)
            x = (noise * torch.tensor([1e-4, 1e-3, 1, 3, 100]).view(5, 1, 1, 1)).to(device)
            if torch.allclose(ours(x), module.forward(x.clone()).float(), 1e-5, 1e-5):
                module.forward = ours
                break


def _candidates(module: nn.Module, rowwise: RowwiseOps) -> Iterator[tuple[int, _Forward]]:
    """Each with the width of an input to try."""
    name, weight = type(module).__name__, getattr(module, "weight", None)
    if name.endswith("RMSNorm") and weight is not None and len(inspect.signature(module.forward).parameters) == 1:
        if weight.ndim == 1 and (eps := getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)):
            yield from ((len(weight), partial(_rms_norm, rowwise, weight, offset, eps)) for offset in (0, 1))
    elif "SiLU" in name or "GELU" in name:
        yield from ((64, partial(activate, rowwise, function)) for function in get_args(Activation))


def _rms_norm(rowwise: RowwiseOps, weight: Tensor, offset: int, eps: float, x: Tensor) -> Tensor:
    weight = weight.float() + offset if offset else weight.float()
    return rowwise.rms_norm(x.reshape(-1, len(weight)), weight, eps).view(x.shape)


def activate(rowwise: RowwiseOps, function: Activation, x: Tensor) -> Tensor:
    return rowwise.activate(x.reshape(-1, *x.shape[-1:] or [1]), function).view(x.shape)
