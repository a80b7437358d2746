"""A checkpoint has a quantised matrix as two tensors, its codes and its scales. Here they become one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from common.engine.backends.formats import FP8, Codes, Format, Quantised
from common.engine.loading.schemes import Scheme
from common.engine.loading.stored import MISMATCH, Index, StoredTensor, covering
from splitfill.errors import StartupError

_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
# Beside packed codes. config.json says the same.
_SHAPE = ".weight_shape"


class _Suffixes(NamedTuple):
    """After the name of the unquantised matrix."""

    codes: str
    scales: str


_SUFFIXES = {
    "fp8": [_Suffixes("", "_scale_inv")],
    "compressed-tensors": [_Suffixes("_packed", "_scale"), _Suffixes("", "_scale")],
    "mxfp4": [_Suffixes("_blocks", "_scales")],
}


class Pairing:
    """A pair takes the name of the unquantised matrix."""

    def __init__(self, scheme: Scheme | None) -> None:
        self._scheme, self._suffixes = scheme, _SUFFIXES[scheme.method] if scheme else []

    def pair(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Reads no values. A half without its other stays as it is."""
        result = {name: tensor for name, tensor in tensors.items() if not name.endswith(_SHAPE)}
        for name, codes in tensors.items():
            for suffixes in self._suffixes:
                whole = name.removesuffix(suffixes.codes)
                if self._scheme and name.endswith(suffixes.codes) and whole + suffixes.scales in result:
                    del result[name]
                    result[whole] = _join(whole, codes, result.pop(whole + suffixes.scales), self._scheme)
        return result

    def halves(self, name: str, tensors: Mapping[str, StoredTensor]) -> list[StoredTensor]:
        """Those of the tensors that `pair` gives this name."""
        suffixes = {"", *(suffix for both in self._suffixes for suffix in both)}
        return [tensors[name + suffix] for suffix in suffixes if name + suffix in tensors]

    def other_halves(self, name: str, format: Format) -> Iterator[str]:
        """If this is half of a pair, the names that the other may have."""
        for codes, scales in self._suffixes:
            if name.endswith(("weight" + scales, "proj" + scales)):
                yield name.removesuffix(scales) + codes
            elif name.endswith(codes) and (codes or format in FP8):
                yield name.removesuffix(codes) + scales


def _join(name: str, codes: StoredTensor, scales: StoredTensor, scheme: Scheme) -> StoredTensor:
    kind, shape = _unpacked(codes, scales, scheme)
    scale_type = torch.uint8 if scales.format == torch.float8_e8m0fnu else scales.format
    if scale_type not in _SCALE_TYPES or (kind == "e2m1" and scale_type != torch.uint8):
        raise StartupError(f"{scales.name} is {scales.format}, which {kind} weights cannot have as scales. {MISMATCH}")
    assert isinstance(scale_type, torch.dtype)
    groups = [group for group in scheme.groups if group.codes == kind.replace("e5m2", "e4m3")]
    if not groups:
        raise StartupError(f"{codes.name} is {kind}, which the quantization_config does not name. {MISMATCH}")
    if len(groups) > 1:
        named = scheme.group_of(name.removesuffix(".weight"))
        groups.sort(key=lambda group: group != named)
    formats = [Quantised(kind, *group.block, scale_type) for group in groups]
    if not (format := next((each for each in formats if _is_grid(scales.shape, each.grid(shape))), None)):
        raise StartupError(
            f"{scales.name} has shape {scales.shape}, but config.json implies {formats[0].grid(shape)}. {MISMATCH}"
        )
    grid, column_bytes = format.grid(shape), {"int4": 4, "e2m1": 16}.get(kind, 1)

    def fetch_codes(index: Index) -> Tensor:
        *rows, own = index
        assert isinstance(own, slice)
        data = codes.fetch((*rows, covering(own, column_bytes)))
        data = data.flatten(-2) if kind == "e2m1" else data.view(torch.uint8)
        return data[..., own.start % column_bytes :][..., : own.stop - own.start]

    def fetch_scales(index: Index) -> Tensor:
        values = scales.fetch(index) if scales.shape == grid else scales.fetch(()).reshape(grid)[index]
        return values.view(scale_type)

    joined = StoredTensor.whole(name, shape, format, fetch_codes, fetch_scales)
    return joined.mT if kind == "e2m1" else joined  # unquantised, gpt-oss's experts are [inputs, outputs]


def _unpacked(codes: StoredTensor, scales: StoredTensor, scheme: Scheme) -> tuple[Codes, tuple[int, ...]]:
    """The kind of its codes, and the matrix's shape."""
    shape, dtype = codes.shape, codes.format
    if scheme.method == "mxfp4":
        if dtype == torch.uint8 and len(shape) > 2 and shape[-1] == 16:
            return "e2m1", (*shape[:-2], 32 * shape[-2])
    elif codes.name.endswith("_packed"):
        if dtype == torch.int32 and len(shape) > 1:
            return "int4", (*shape[:-1], 8 * shape[-1])
    elif isinstance(dtype, torch.dtype) and dtype in FP8 and len(shape) > 1:
        return FP8[dtype], shape
    raise StartupError(
        f"{codes.name} has the scales {scales.name}, but is {dtype} of shape {shape}, which {scheme.method} "
        f"checkpoints do not scale. {MISMATCH}"
    )


def _is_grid(shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    """Checkpoints may leave out dimensions of 1 at the end."""
    return shape + (1,) * (len(grid) - len(shape)) == grid
