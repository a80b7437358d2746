"""We hold the weights of transformers' modules. They get back their small tensors, and a stand-in for each matrix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from common.engine.backends.backend import Operators
from common.engine.backends.formats import Format
from common.engine.backends.reference.gemm import GemmOps, Matrix
from common.engine.batch import AdapterRows
from common.engine.hosted.errors import UnsupportedError
from common.engine.layers.base import Loadable, Source, parameter
from common.engine.layers.lora import add_low_rank
from common.engine.layers.matrix import MatrixModule
from common.engine.loading.sources import unwrapped

# The tensors of an experts module that hold a matrix for each expert, and how many products each fuses.
_STACKS = {"gate_up_proj": 2, "up_proj": 1, "down_proj": 1}
_CASTS = {"to", "type", "float", "contiguous"}
_METADATA = {"__get__", "size", "dim", "numel", "is_floating_point"}


class Place(NamedTuple):
    """Where transformers' model has a tensor. A tied one has several places."""

    name: str
    module: nn.Module
    attribute: str

    def put(self, tensor: Tensor) -> None:
        self.module._parameters.pop(self.attribute, None)
        self.module._buffers.pop(self.attribute, None)
        self.module._parameters[self.attribute] = tensor  # type: ignore[assignment]


class StandIn(Tensor):
    """Has a matrix's shape and type. Products with it go to the back end, which alone knows the real layout."""

    gemm: GemmOps
    matrix: Matrix

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            return _linear(*args, **kwargs or {})
        if func is torch.addmm and not kwargs:  # Conv1D, whose weight was transposed when it was loaded
            return _linear(args[1], args[2], args[0])
        if func is F.embedding and kwargs["max_norm"] is None:
            return _embed(*args)
        if func in (Tensor.t, vars(torch._C.TensorBase)["T"].__get__):
            return _Transposed(args[0])
        if func.__name__ in _CASTS and isinstance(args[0], cls):
            return args[0]
        if func.__name__ in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        raise UnsupportedError(f"it applies {func.__name__} to a weight matrix")


@dataclass
class _Transposed:
    """For a product that is written `x @ weight.T`."""

    weight: StandIn

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Tensor:
        if func.__name__ not in ("matmul", "__matmul__", "mm"):
            raise UnsupportedError(f"it applies {func.__name__} to a weight matrix")
        return _linear(args[0].to((kwargs or {}).get("out_dtype", args[0].dtype)), args[1].weight)


def _linear(x: Tensor, weight: StandIn, bias: Tensor | None = None) -> Tensor:
    if bias is not None:
        bias = bias.to(weight.matrix.data.dtype if x.is_cuda and not weight.matrix.format else x.dtype)
    out = weight.gemm.linear(x.reshape(-1, weight.matrix.inputs), weight.matrix, bias)
    return out.to(x.dtype).view(*x.shape[:-1], -1)


def _embed(ids: Tensor, table: StandIn) -> Tensor:
    if table.matrix.format:
        raise UnsupportedError("it looks up rows of a quantised matrix")
    if not ids.is_cuda and int(ids.max()) >= table.matrix.outputs:  # the C kernel would read past the end
        raise UnsupportedError(f"it looks up row {int(ids.max())} in a table of {table.matrix.outputs}")
    return table.gemm.embed(ids.reshape(-1).long(), table.matrix).view(*ids.shape, -1)


class HeldMatrix(MatrixModule):
    """A matrix, or a stack with one for each expert."""

    def __init__(self, ops: Operators, places: Sequence[Place], like: Tensor, head: nn.Module) -> None:
        owner = places[0].module
        self.transposed = isinstance(owner, Conv1D) or (like.ndim == 3 and bool(owner.is_transposed))
        routes = type(owner).__name__.endswith(("Router", "Gate"))  # a rounding error there swaps a whole expert
        super().__init__(ops, *(like.mT if self.transposed else like).shape, wide=routes and like.ndim == 2)
        self.places, self.name, self._ops, self._given_shape = places, unwrapped(places[0].name), ops, like.shape
        self.parts = _STACKS[places[0].attribute] if like.ndim == 3 else 0
        self.is_linear = like.ndim == 3 or all(isinstance(place.module, nn.Linear | Conv1D) for place in places)
        self.stays_quantised = self.is_linear and all(place.module is not head for place in places)

    def sources(self, path: str) -> Iterator[Source]:
        if not self.parts:
            yield Source(self.name, tuple(self._given_shape), partial(self._write, 0))
            return
        outputs = self.outputs // self.parts
        shape = (self.inputs, outputs) if self.transposed else (outputs, self.inputs)
        for expert in range(self._given_shape[0]):
            for part in range(self.parts):
                yield Source(f"{self.name}.{expert}.{part}", shape, partial(self._write, part * outputs, index=expert))

    def allocate(self, path: str, device: torch.device, stored: Mapping[str, Format]) -> None:
        super().allocate(path, device, stored)
        # NaN, so that any use of its own values shows in the probe.
        blank = torch.full((), torch.nan, dtype=self._ops.dtype, device=device).expand(self._given_shape)
        stand_in = blank.as_subclass(StandIn)
        stand_in.gemm, stand_in.matrix = self._ops.gemm, self.matrix
        for place in self.places:
            place.put(stand_in)

    def add_adapters(self, out: Tensor, x: Tensor, rows: AdapterRows) -> None:
        """To `out`, which its module made of `x`. Both may have more dimensions after the rows."""

        def product(x: Tensor, matrix: Matrix) -> Tensor:
            return self._gemm.linear(x.reshape(-1, matrix.inputs), matrix).view(*x.shape[:-1], -1)

        add_low_rank(out, x, self.adapters, rows, product)


class HeldTensor(Loadable):
    def __init__(self, places: Sequence[Place], like: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        # The suffix keeps `Sources` from cutting a stack of experts apart.
        self.places, self.name = places, unwrapped(places[0].name) + (".whole" if like.ndim == 3 else "")
        self.values = parameter(*like.shape, dtype=dtype)

    def sources(self, path: str) -> Iterator[Source]:
        yield Source(self.name, tuple(self.values.shape), lambda values: self.values.copy_(values.read()))

    def allocate(self, path: str, device: torch.device, stored: Mapping[str, Format]) -> None:
        super().allocate(path, device, stored)
        for place in self.places:
            place.put(self.values)


def hold_weights(ops: Operators, model: Any) -> list[HeldMatrix | HeldTensor]:
    """One holder for each tensor that a checkpoint of the model has."""
    tensors, places = model.state_dict(keep_vars=True), dict[int, list[Place]]()
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        places.setdefault(id(tensor), []).append(Place(name, model.get_submodule(path), attribute))
    held: list[HeldMatrix | HeldTensor] = []
    for shared in places.values():
        (name, module, attribute), like = shared[0], tensors[shared[0].name]
        if (like.ndim == 2 and attribute == "weight") or (attribute in _STACKS and hasattr(module, "has_gate")):
            held.append(HeldMatrix(ops, shared, like, model.get_output_embeddings()))
        else:
            wide = any(part in name for part in model._keep_in_fp32_modules_strict or ())
            held.append(HeldTensor(shared, like, torch.float32 if wide else like.dtype))
    return held


def mix_experts(experts: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """The forward pass of transformers' stacked experts."""
    if experts.has_bias or getattr(experts, "has_post_expert_norm", False):
        raise UnsupportedError("its experts have biases or norms")
    first, gate = (experts.gate_up_proj, experts._apply_gate) if experts.has_gate else (experts.up_proj, experts.act_fn)
    mixed: Tensor = first.gemm.experts(x, topk_ids, topk_weights.float(), first.matrix, gate, experts.down_proj.matrix)
    return mixed
