"""A checkpoint's tensors, from its files or from a seed."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitfill.errors import StartupError

_SCALES = "_scale_inv"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FLOATS |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


class _Stored(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    read: Callable[[], Tensor]


class TensorFiles:
    """Block-scaled fp8 comes multiplied out, in float32. The files stay mapped for as long as this lives."""

    def __init__(self, paths: Sequence[Path], quantization: object, device: torch.device) -> None:
        self._block, self._device = _fp8_block(quantization), device
        self._stored: dict[str, _Stored] = {}
        for path in paths:
            self._stored.update(_open_pickle(path) if path.suffix == ".bin" else _open_safetensors(path))

    def headers(self) -> Iterator[tuple[str, Tensor]]:
        """Names, with tensors on `meta` that have the shape and type of what `read` gives."""
        for name, (shape, dtype, _) in self._stored.items():
            if not (name.endswith(_SCALES) and name.removesuffix(_SCALES) in self._stored):
                dtype = torch.float32 if self._is_scaled(name, dtype) else dtype
                yield name, torch.empty(shape, dtype=dtype, device="meta")

    def read(self, name: str) -> Tensor:
        tensor = self._stored[name].read()
        if not (self._block and self._is_scaled(name, tensor.dtype)):
            return tensor
        (*stack, rows, columns), (height, width) = tensor.shape, self._block
        scales, shape = self.read(name + _SCALES), (*stack, -(-rows // height), -(-columns // width))
        if scales.shape != shape:
            raise StartupError(
                f"{name}{_SCALES} has shape {tuple(scales.shape)}, but config.json implies {shape}. "
                "Check that config.json belongs to these weights."
            )
        spread = scales.to(self._device).float().repeat_interleave(height, -2).repeat_interleave(width, -1)
        return tensor.to(self._device).float().mul_(spread[..., :rows, :columns])

    def _is_scaled(self, name: str, dtype: torch.dtype) -> bool:
        return bool(self._block) and dtype.itemsize == 1 and name + _SCALES in self._stored


def _open_safetensors(path: Path) -> Iterator[tuple[str, _Stored]]:
    try:
        file = safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is not a whole safetensors file ({error}). Download it again.") from None
    for name in file.keys():  # noqa: SIM118 (not a dictionary)
        header = file.get_slice(name)
        dtype = _FLOATS.get(header.get_dtype(), torch.int64)
        yield name, _Stored(header.get_shape(), dtype, partial(file.get_tensor, name))


def _open_pickle(path: Path) -> Iterator[tuple[str, _Stored]]:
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
            yield name, _Stored(tensor.shape, tensor.dtype, tensor.detach().contiguous)


def random_tensor(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Its seed is its name, so every worker draws the same."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-1, 1, generator=generator)
    return noise.mul_(shape[-1] ** -0.5) if len(shape) > 1 else noise.mul_(0.1).add_(not name.endswith("bias"))


def _fp8_block(quantization: object) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the checkpoint is quantised."""
    match quantization or None:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    raise StartupError(
        f"The checkpoint is quantised with quant_method {method!r}, but the only such format that is supported is fp8 "
        "with a weight_block_size. Use the unquantised checkpoint."
    )
