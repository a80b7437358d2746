"""Tensors as names, types and bytes, without importing torch."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from splitfill.errors import InvalidRequestError
from splitfill.v1 import inference_pb2 as pb

# Each value is a torch tensor or a numpy array.
NamedTensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]

# torch's name, safetensors' name, and the bytes of an element.
_TYPES = [
    *[("float64", "F64", 8), ("float32", "F32", 4), ("float16", "F16", 2), ("bfloat16", "BF16", 2)],
    *[("float8_e4m3fn", "F8_E4M3", 1), ("float8_e5m2", "F8_E5M2", 1), ("float8_e8m0fnu", "F8_E8M0", 1)],
    *[("uint8", "U8", 1), ("int8", "I8", 1), ("int32", "I32", 4), ("int64", "I64", 8), ("bool", "BOOL", 1)],
]
ITEM_BYTES = {name: size for name, _, size in _TYPES}
SAFETENSORS_TYPES = {saved: name for name, saved, _ in _TYPES}
_PIECE_BYTES = 1 << 20


class WeightPieces:
    """The messages of an update. gRPC hides what an iterator raises, so leaving the block raises it."""

    def __init__(self, tensors: NamedTensors, version: str) -> None:
        self._tensors, self._version = tensors, version
        self._error: Exception | None = None

    def __enter__(self) -> Iterator[pb.WeightsPiece]:
        return self._pieces()

    def __exit__(self, *_: object) -> None:
        if self._error:
            raise self._error from None

    def _pieces(self) -> Iterator[pb.WeightsPiece]:
        try:
            for name, tensor in self._tensors.items() if isinstance(self._tensors, Mapping) else self._tensors:
                dtype, data = _bytes_of(name, tensor)
                yield pb.WeightsPiece(tensor=pb.TensorHeader(name=name, dtype=dtype, shape=tensor.shape))
                for start in range(0, len(data), _PIECE_BYTES):
                    yield pb.WeightsPiece(data=data[start : start + _PIECE_BYTES].tobytes())
            yield pb.WeightsPiece(commit=pb.Weights(version=self._version))
        except Exception as error:  # without its last message, the server drops the update
            self._error = error


def _bytes_of(name: str, tensor: Any) -> tuple[str, Any]:
    if isinstance(tensor, np.ndarray):
        little = np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<"))
        return tensor.dtype.name, little.reshape(-1).view(np.uint8)
    torch = sys.modules.get("torch")
    if not (torch and isinstance(tensor, torch.Tensor)):
        raise InvalidRequestError(f"{name} is a {type(tensor).__name__}. Give a torch tensor or a numpy array.")
    if hasattr(tensor, "full_tensor"):
        raise InvalidRequestError(f"{name} is one rank's shard. Gather it on every rank with full_tensor().")
    flat = tensor.detach().cpu().contiguous().view(-1)
    return str(tensor.dtype).removeprefix("torch."), flat.view(torch.uint8).numpy()
