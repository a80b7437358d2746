"""The tensors in a checkpoint's files."""

import io
import itertools
import json
import math
import operator
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.engine.loading.stored import Index, StoredTensor
from splitfill._tensors import SAFETENSORS_TYPES
from splitfill.errors import StartupError

_LENGTH_BYTES = 8


def open_tensors(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    """Reads only the headers."""
    return {
        tensor.name: tensor
        for path in paths
        for tensor in (_open_pickle if path.suffix == ".bin" else _open_safetensors)(path)
    }


def _open_safetensors(path: Path) -> Iterator[StoredTensor]:
    """The package checks the header. We read the values, since it would map the file, whose pages count as memory."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is not a whole safetensors file ({error}). Download it again.") from None
    header.pop("__metadata__", None)
    for name, entry in sorted(header.items()):
        dtype = SAFETENSORS_TYPES.get(entry["dtype"], "int64")  # which no model takes
        yield tensor_at(path, data_start + entry["data_offsets"][0], name, entry["shape"], dtype)


def tensor_at(path: Path, start: int, name: str, shape: Sequence[int], dtype: str) -> StoredTensor:
    sizes, kind = tuple(shape), getattr(torch, dtype)
    return StoredTensor.whole(name, sizes, kind, partial(_read, path, start, sizes, kind))


def _read(path: Path, start: int, shape: tuple[int, ...], dtype: torch.dtype, index: Index) -> Tensor:
    """`tensor[index]` and no other byte, with one read for each run that is contiguous in the file."""
    picked = [range(size)[index[dim] if dim < len(index) else slice(None)] for dim, size in enumerate(shape)]
    values = torch.empty([len(run) for run in picked if isinstance(run, range)], dtype=dtype)
    runs = [run if isinstance(run, range) else range(run, run + 1) for run in picked]
    last_cut = max((dim for dim, run in enumerate(runs) if len(run) < shape[dim]), default=0)
    strides = [math.prod(shape[dim + 1 :]) * dtype.itemsize for dim in range(len(shape))]
    firsts = list(itertools.product(*runs[:last_cut], *(run[:1] for run in runs[last_cut : last_cut + 1])))
    targets = values.view(-1).view(torch.uint8).numpy().reshape(len(firsts), -1) if values.numel() else ()
    try:
        with io.BufferedReader(io.FileIO(path), _LENGTH_BYTES) as file:  # unbuffered, a read would stop at 2 GiB
            for first, target in zip(firsts, targets, strict=False):
                file.seek(start + sum(map(operator.mul, first, strides)))
                if file.readinto(target.data) < len(target):
                    raise StartupError(f"{path} was cut short while it was being loaded. Start again.")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    return values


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
