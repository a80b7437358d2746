"""A checkpoint's tensors by name."""

import copy
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitfill.errors import StartupError

# What checkpoints put before the names of the language model's own tensors. A base model's has none of it.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|decoder)\.)+")


def fp8_block(config: dict[str, Any]) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the checkpoint is quantised."""
    match config.get("quantization_config") or None:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    raise StartupError(
        "The checkpoint is quantised, and not as fp8 with a weight_block_size, the only such format that is "
        "supported. Use the unquantised checkpoint."
    )


class Weights:
    """With no files, every tensor is drawn from a seed that is its name."""

    def __init__(self, files: Sequence[Path] | None, device: torch.device, block: tuple[int, int] | None) -> None:
        self._random, self._device, self._block, self._prefix = files is None, device, block, ""
        self._sources: dict[str, tuple[Any, str]] = {}
        for path in files or ():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is not a whole safetensors file ({error}). Download it again.") from None
            for name in file.keys():  # noqa: SIM118 (not a dict)
                self._sources[_WRAPPERS.sub("", name)] = (file, name)

    def under(self, name: str) -> Self:
        """The tensors of one module, by their names within it."""
        part = copy.copy(self)
        part._prefix += name + "."
        return part

    def has(self, name: str) -> bool:
        return self._prefix + name in self._sources

    def get(self, name: str, *shape: int) -> Tensor:
        """In the checkpoint's type; block-scaled fp8 comes multiplied out, in float32."""
        if self._random:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32((self._prefix + name).encode()))
            noise = torch.empty(shape, dtype=torch.bfloat16, device=self._device).uniform_(-1, 1, generator=generator)
            if len(shape) > 1:
                return noise.mul_(shape[-1] ** -0.5)
            return noise.mul_(0.1).add_(not name.endswith("bias"))
        tensor = self._read(name, shape)
        if tensor.itemsize > 1:
            return tensor
        if self._block is None or len(shape) < 2:
            raise StartupError(
                f"{self._prefix}{name} is {tensor.dtype}, but config.json gives no scales for it. "
                "Restore its quantization_config, or use the unquantised checkpoint."
            )
        (*stack, rows, columns), (height, width) = shape, self._block
        scales = self._read(name + "_scale_inv", (*stack, -(-rows // height), -(-columns // width)))
        spread = scales.to(self._device).float().repeat_interleave(height, -2).repeat_interleave(width, -1)
        return tensor.to(self._device).float().mul_(spread[..., :rows, :columns])

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not self.has(name):
            raise StartupError(
                f"The checkpoint has no tensor {self._prefix}{name}. Check that config.json belongs to these weights."
            )
        file, stored_name = self._sources[self._prefix + name]
        tensor: Tensor = file.get_tensor(stored_name)
        if tensor.shape != shape:
            raise StartupError(
                f"{stored_name} has shape {tuple(tensor.shape)}, but config.json implies {shape}. "
                "Check that config.json belongs to these weights."
            )
        if not tensor.is_floating_point():
            raise StartupError(f"{stored_name} holds integers ({tensor.dtype}). Use the unquantised checkpoint.")
        return tensor
