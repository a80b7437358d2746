"""The tensors in a checkpoint's files."""

import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.engine.loading.stored import Index, StoredTensor
from splitfill.errors import StartupError

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
_DTYPES |= {"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32}
# How much is read before the files are mapped anew. That parses a header again, so a long one allows more.
_MAPPED_BYTES, _MAPPED_BYTES_PER_TENSOR = 2 << 20, 2 << 10


def open_tensors(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    """Reads only the headers."""
    mappings = _Mappings()
    return {
        tensor.name: tensor
        for path in paths
        for tensor in (_open_pickle(path) if path.suffix == ".bin" else mappings.tensors(path))
    }


class _Mappings:
    """A page of a mapped file counts as this process's memory from its first use until the file is let go."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._read_bytes = 0

    def tensors(self, path: Path) -> Iterator[StoredTensor]:
        file = _open_safetensors(path)
        names = file.keys()
        limit_bytes = max(_MAPPED_BYTES, len(names) * _MAPPED_BYTES_PER_TENSOR)
        for name in names:
            header, fetch = file.get_slice(name), partial(self._fetch, path, limit_bytes, name)
            yield StoredTensor.whole(
                name, tuple(header.get_shape()), _DTYPES.get(header.get_dtype(), torch.int64), fetch
            )

    def _fetch(self, path: Path, limit_bytes: int, name: str, index: Index) -> Tensor:
        if self._read_bytes >= limit_bytes:
            self._open, self._read_bytes = {}, 0
        if path not in self._open:
            self._open[path] = _open_safetensors(path)
        part: Tensor = self._open[path].get_tensor(name)[index]
        self._read_bytes += part.nbytes
        return part


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is not a whole safetensors file ({error}). Download it again.") from None


def _open_pickle(path: Path) -> Iterator[StoredTensor]:
    """`weights_only` runs none of a pickle's code. torch's format from before 1.6 cannot be mapped."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file raises errors of many kinds
        raise StartupError(
            f"{path} is damaged, or holds more than tensors, which would take running its code to read "
            f"({type(error).__name__}). Download it again, or save the model in the safetensors format."
        ) from None
    for name, tensor in saved.items() if isinstance(saved, dict) else ():
        if isinstance(name, str) and isinstance(tensor, Tensor):
            yield StoredTensor.of(name, tensor.detach())
