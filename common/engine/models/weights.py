"""A checkpoint's tensors by name."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitfill.errors import StartupError


class Weights:
    """With no files, every tensor is drawn from a seed that is its name."""

    def __init__(self, files: Sequence[Path] | None, device: torch.device) -> None:
        self._random, self._device = files is None, device
        self._sources: dict[str, tuple[Any, str]] = {}
        for path in files or ():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is not a whole safetensors file ({error}). Download it again.") from None
            for name in file.keys():  # noqa: SIM118 (not a dict)
                # A base model's checkpoint has the same names without these prefixes.
                self._sources[name.removeprefix("model.").removeprefix("transformer.")] = (file, name)

    def get(self, name: str, *shape: int) -> Tensor:
        """In the checkpoint's type."""
        if self._random:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            noise = torch.empty(shape, dtype=torch.bfloat16, device=self._device).uniform_(-1, 1, generator=generator)
            if len(shape) > 1:
                return noise.mul_(shape[-1] ** -0.5)
            return noise.mul_(0.1).add_(name.endswith("weight"))
        if name not in self._sources:
            raise StartupError(f"The checkpoint has no tensor {name}. Check that config.json belongs to these weights.")
        file, stored_name = self._sources[name]
        tensor: Tensor = file.get_tensor(stored_name)
        if tensor.shape != shape:
            raise StartupError(
                f"{stored_name} has shape {tuple(tensor.shape)}, but config.json implies {shape}. "
                "Check that config.json belongs to these weights."
            )
        return tensor
