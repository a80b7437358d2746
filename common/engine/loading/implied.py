"""What config.json alone implies about a checkpoint's tensors: their formats, and random values in those."""

import zlib

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.engine.backends.formats import Format, Quantised
from common.engine.loading.stored import Index, StoredTensor
from common.engine.models.base import Model

_DTYPES = {"float32": torch.float32, "float16": torch.float16}
# About the largest value of a random code.
_PEAKS = {"e4m3": 256, "int4": 8, "e2m1": 4}


def stored_formats(model: Model, checkpoint: Checkpoint) -> dict[str, Format]:
    """For `Model.allocate`. Embeddings and routers count as unquantised, as publishers leave them."""
    dtype, scheme = _DTYPES.get(checkpoint.dtype, torch.bfloat16), model.config.scheme
    formats: dict[str, Format] = dict.fromkeys(model.sources.by_name, dtype)
    if not scheme:
        return formats
    scales = {"fp8": torch.float32, "mxfp4": torch.uint8}.get(scheme.method, dtype)
    for path, module in model.matrices:
        if module.is_linear and not module.wide:
            for source in module.sources(path):
                if len(source.shape) > 1 and (group := scheme.group_of(source.name.removesuffix(".weight"))):
                    format = Quantised(group.codes, *group.block, scales)
                    formats[source.name] = format.transposed() if module.transposed else format
    return formats


def random_tensor(name: str, shape: tuple[int, ...], format: Format, device: torch.device) -> StoredTensor:
    """A matrix's seed is its name and its place in a stack, so every worker draws the same, whatever its share."""
    if not isinstance(format, Quantised):
        return StoredTensor.whole(name, shape, format, _RandomValues(name, shape, format, device).values)
    if format.columns < format.rows and format.per_byte > 1:  # codes are packed along the inputs
        return random_tensor(name, (*shape[:-2], shape[-1], shape[-2]), format.transposed(), device).mT
    drawn = _RandomValues(name, shape, format, device)
    return StoredTensor.whole(name, shape, format, drawn.values, drawn.scales)


class _RandomValues:
    def __init__(self, name: str, shape: tuple[int, ...], format: Format, device: torch.device) -> None:
        self._name, self._shape, self._format, self._device = name, shape, format, device
        self._last: tuple[Index, Tensor] | None = None

    def values(self, index: Index) -> Tensor:
        stack = index[:1] if len(self._shape) == 3 and isinstance(index[0], int) else ()
        if not self._last or self._last[0] != stack:
            self._last = stack, self._draw(stack)
        return self._last[1][index[len(stack) :]]

    def scales(self, index: Index) -> Tensor:
        format = self._format
        assert isinstance(format, Quantised)
        scale = torch.tensor(self._shape[-1] ** -0.5 / _PEAKS[format.codes], device=self._device)
        scale = scale.log2().round() + 127 if format.scales == torch.uint8 else scale
        return scale.to(format.scales).expand(format.grid(self._shape))[index]

    def _draw(self, stack: Index) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._name}{stack or ''}".encode()))
        shape, format = self._shape[len(stack) :], self._format
        if isinstance(format, Quantised) and format.per_byte > 1:
            shape = *shape[:-1], -(-shape[-1] // 2)
            return torch.empty(shape, dtype=torch.uint8, device=self._device).random_(generator=generator)
        noise = torch.empty(shape, dtype=torch.bfloat16, device=self._device).uniform_(-1, 1, generator=generator)
        if isinstance(format, Quantised):
            return noise.mul_(_PEAKS[format.codes]).to(torch.float8_e4m3fn).view(torch.uint8)
        return (
            noise.mul_(shape[-1] ** -0.5) if len(shape) > 1 else noise.mul_(0.1).add_(not self._name.endswith("bias"))
        )
