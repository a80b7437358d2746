"""A checkpoint's tensor that has not been read. Cutting it costs nothing, so a rank reads only what it keeps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from common.engine.backends.formats import BLOCK_COLUMNS, BLOCK_ROWS, Format, Quantised, code_values, scale_values
from splitfill.errors import StartupError

Index: TypeAlias = tuple[int | slice, ...]
# Gives `tensor[index]`, which is not to be written to.
Fetch: TypeAlias = Callable[[Index], Tensor]
MISMATCH = "Check that config.json belongs to these weights."
# A matrix is read in pieces of about this many weights.
_PIECE_WEIGHTS = 1 << 19
# A piece of a transposed one takes a read for each of the file's rows, so it has at least this many columns.
_PIECE_COLUMNS = 1024


@dataclass(frozen=True)
class StoredTensor:
    name: str
    # Of the whole tensor.
    _shape: tuple[int, ...]
    _format: Format
    # Codes are indexed and come as bytes, and scales as the whole format's grid.
    fetch: Fetch
    _fetch_scales: Fetch | None
    # What it covers in each dimension of the whole, and whether it then swaps the last two.
    _window: tuple[int | range, ...]
    _transposed: bool = False

    @staticmethod
    def whole(
        name: str, shape: tuple[int, ...], format: Format, fetch: Fetch, scales: Fetch | None = None
    ) -> "StoredTensor":
        return StoredTensor(name, shape, format, fetch, scales, tuple(map(range, shape)))

    @staticmethod
    def of(name: str, tensor: Tensor) -> "StoredTensor":
        return StoredTensor.whole(name, tuple(tensor.shape), tensor.dtype, tensor.__getitem__)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = tuple(len(run) for run in self._window if isinstance(run, range))
        return (*sizes[:-2], sizes[-1], sizes[-2]) if self._transposed else sizes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def format(self) -> Format:
        """A part that begins inside a block has smaller blocks, each of which lies in one of the whole's."""
        if not isinstance(whole := self._format, Quantised):
            return whole
        rows, columns = self._runs
        own = whole._replace(rows=block_side(whole.rows, rows), columns=block_side(whole.columns, columns))
        return own.transposed() if self._transposed else own

    @property
    def mT(self) -> "StoredTensor":
        return replace(self, _transposed=not self._transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["StoredTensor"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | Index) -> "StoredTensor":
        """Slices have no step, and only a stack's matrices are picked by number."""
        window = list(self._window)
        dims = [dim for dim, run in enumerate(window) if isinstance(run, range)]
        if self._transposed:
            dims[-2:] = dims[-1], dims[-2]
        for dim, part in zip(dims, index if isinstance(index, tuple) else [index], strict=False):
            window[dim] = window[dim][part]  # type: ignore[index]
        return replace(self, _window=tuple(window))

    def chunk(self, count: int, dim: int = 0) -> list["StoredTensor"]:
        size, before = self.shape[dim], [slice(None)] * dim
        return [self[*before, size * part // count : size * (part + 1) // count] for part in range(count)]

    def pieces(self) -> Iterator[tuple[int, "StoredTensor"]]:
        """Of a matrix: runs of rows that are small enough to read at once, each with its first row."""
        step = max(1, _PIECE_WEIGHTS // max(1, self.shape[-1]) // BLOCK_ROWS) * BLOCK_ROWS
        step = max(step, _PIECE_COLUMNS) if self._transposed else step
        return ((first, self[first : first + step]) for first in range(0, len(self), step))

    def read(self) -> Tensor:
        """Quantised weights come multiplied out, in float32."""
        if isinstance(whole := self._format, Quantised):
            columns = self._runs[1]
            values = code_values(self._codes(whole), whole.codes)[..., columns.start % whole.per_byte :]
            values = values[..., : len(columns)].mul_(scale_values(self._scales(whole, 1, 1)))
        else:
            values = self.fetch(_index(self._window))
        return values.mT if self._transposed else values

    def read_as(self, held: Quantised) -> tuple[Tensor, Tensor]:
        """Its codes, and a scale for each of `held`'s blocks."""
        whole, own = self._format, self.format
        if not (isinstance(whole, Quantised) and isinstance(own, Quantised) and _fits(own, held, self.shape)):
            raise StartupError(
                f"{self.name} comes as {own}, but the model holds it as {held.codes} with scales. "
                "Send it in the format of the checkpoint that the model started with."
            )
        if self._transposed:
            return self._codes(whole).mT, self._scales(whole, held.columns, held.rows).mT
        return self._codes(whole), self._scales(whole, held.rows, held.columns)

    @property
    def _runs(self) -> tuple[range, range]:
        *_, rows, columns = self._window
        assert isinstance(rows, range) and isinstance(columns, range)
        return rows, columns

    def _codes(self, whole: Quantised) -> Tensor:
        columns = self._runs[1]
        codes = self.fetch((*_index(self._window[:-1]), covering(columns, whole.per_byte)))
        if whole.codes == "e4m3" and (codes & 0x7F).max() == 0x7F:  # the kernels would take it for 480
            raise StartupError(f"{self.name} holds NaN. Download or quantise the checkpoint again.")
        return codes

    def _scales(self, whole: Quantised, height: int, width: int) -> Tensor:
        """Those of every so many rows and columns."""
        assert self._fetch_scales
        rows, columns = self._runs
        stack = _index(self._window[:-2])
        grid = self._fetch_scales((*stack, covering(rows, whole.rows), covering(columns, whole.columns)))
        if not scale_values(grid).isfinite().all():
            raise StartupError(f"A scale of {self.name} is not finite. Download or quantise the checkpoint again.")
        for dim, run, side, step in ((-1, columns, whole.columns, width), (-2, rows, whole.rows, height)):
            if step != side or run.start % side:
                blocks = torch.arange(run.start, run.stop, step, device=grid.device) // side
                grid = grid.index_select(dim, blocks - run.start // side)
        return grid


def covering(run: range | slice, side: int) -> slice:
    """The blocks that the run touches."""
    return slice(run.start // side, -(-run.stop // side))


def block_side(side: int, run: range) -> int:
    """Of blocks that begin where the run does, so that none crosses one of those with `side` that begin at 0."""
    in_one = run.start % BLOCK_COLUMNS == 0 and run.start // side == (run.stop - 1) // side
    return side if in_one else math.gcd(side, run.start)


def _fits(own: Quantised, held: Quantised, shape: tuple[int, ...]) -> bool:
    sides = zip((own.rows, own.columns), (held.rows, held.columns), shape, strict=True)
    aligned = all(given % kept == 0 or size <= given for given, kept, size in sides)
    return aligned and own.codes == held.codes and (own.scales == torch.uint8) == (held.scales == torch.uint8)


def _index(window: tuple[int | range, ...]) -> Index:
    return tuple(slice(run.start, run.stop) if isinstance(run, range) else run for run in window)
