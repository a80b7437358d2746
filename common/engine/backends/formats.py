"""How weights are stored: as plain floats, or as narrow codes that share a scale in blocks."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

# Two kinds of fp8, integers that are stored plus 8, and mxfp4's floats. Of two in a byte, the first is the low half.
Codes: TypeAlias = Literal["e4m3", "e5m2", "int4", "e2m1"]
FP8: dict[torch.dtype, Codes] = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
# The side of a block that spans any matrix.
WHOLE = 1 << 30
# The back ends' products take blocks of one row or of BLOCK_ROWS, whose width is a multiple of BLOCK_COLUMNS.
BLOCK_ROWS, BLOCK_COLUMNS = 16, 32


class Quantised(NamedTuple):
    """A weight is its code's value times its block's scale, in float32."""

    codes: Codes
    # Of a block.
    rows: int
    columns: int
    # uint8 stands for powers of two, whose exponents are biased by 127 (ue8m0).
    scales: torch.dtype

    @property
    def per_byte(self) -> int:
        return 1 if self.codes in FP8.values() else 2

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales. The last blocks may be cut short."""
        *stack, rows, columns = shape
        return *stack, -(-rows // self.rows), -(-columns // self.columns)

    def transposed(self) -> "Quantised":
        return self._replace(rows=self.columns, columns=self.rows)


Format: TypeAlias = torch.dtype | Quantised


def code_values(data: Tensor, codes: Codes) -> Tensor:
    """From uint8 to float32."""
    if codes in FP8.values():
        return data.view(torch.float8_e4m3fn if codes == "e4m3" else torch.float8_e5m2).float()
    halves = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    if codes == "int4":
        return halves.float().sub_(8)
    # In the places of e4m3's sign and lowest bits, a code is its value over 64.
    return code_values((halves & 8) << 4 | (halves & 7) << 2, "e4m3").mul_(64)


def scale_values(scales: Tensor) -> Tensor:
    return (scales.int() << 23).view(torch.float32) if scales.dtype == torch.uint8 else scales.float()
