"""transformers' norms, activations and RoPE make several passes over a row. Where ours agree, they take over."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, get_args

import torch
from torch import Tensor, nn

from common.engine.backends.reference.rowwise import Activation, RowwiseOps

_Forward = Callable[[Tensor], Tensor]
_ROTATE = "apply_rotary_pos_emb"


def fuse(model: nn.Module, rowwise: RowwiseOps, device: torch.device) -> None:
    """A name only makes a module a candidate. It is replaced if it gives our results, on small and large inputs."""
    for module in model.modules():
        if device.type == "cpu":
            _replace_rope(module, rowwise)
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


def _replace_rope(module: nn.Module, rowwise: RowwiseOps) -> None:
    """RoPE is a function in the family's file. This module gets a copy of its `forward` that finds ours instead."""
    forward = inspect.unwrap(type(module).forward)
    if _ROTATE in forward.__code__.co_names and _ROTATE in forward.__globals__:
        names = forward.__globals__ | {_ROTATE: _Rope(forward.__globals__[_ROTATE], rowwise)}
        copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
        copy.__kwdefaults__ = forward.__kwdefaults__
        module.forward = MethodType(copy, module)


class _Rope:
    """Its first call, which is the probe's, decides. Whole sequences always take transformers' way."""

    def __init__(self, theirs: Callable[..., Any], rowwise: RowwiseOps) -> None:
        self._theirs, self._rowwise = theirs, rowwise
        self._agrees: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._agrees is None:
            self._agrees = not kwargs and self._try(args)
        if self._agrees and not kwargs and args[0].shape[2] == 1:
            return self._ours(*args)
        return self._theirs(*args, **kwargs)

    def _try(self, args: tuple[Any, ...]) -> bool:
        if [getattr(each, "ndim", 0) for each in args] != [4, 4, 3, 3] or args[0].dtype != torch.float32:
            return False
        queries, keys, cos, sin = args
        if queries.shape[2] != 1 or len(cos) != len(queries) or cos.shape[-1] > min(queries.shape[-1], keys.shape[-1]):
            return False
        generator = torch.Generator().manual_seed(0)
        given = (*(torch.randn(each.shape, generator=generator) for each in (queries, keys)), cos, sin)
        pairs = zip(self._ours(*given), self._theirs(*given), strict=True)
        return all(ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-5, 1e-5) for ours, theirs in pairs)

    def _ours(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """To our kernel, both are queries that come with no keys to store."""
        rows, pairs = len(queries), cos.shape[-1] // 2
        rotation, slots = torch.cat([cos[:, 0, :pairs], sin[:, 0, :pairs]], 1), torch.zeros(rows, dtype=torch.int64)
        return tuple(
            self._rowwise.rotate_and_store(
                each.reshape(rows, -1), None, rotation, each.new_empty(1, 2, 0, each.shape[-1]), slots
            ).reshape(each.shape)
            for each in (queries, keys)
        )
