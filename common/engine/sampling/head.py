"""The head, in tiles under a byte budget: the tokens × vocabulary matrix never exists."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.backend import Backend
from common.engine.backends.reference.gemm import FusedHead, Matrix
from common.engine.batch import flatten
from common.engine.sampling.readout import Readout
from common.engine.sampling.sampler import sample, sampling_bytes, survivors
from common.engine.sampling.scores import own_score, score, scratch_bytes, temper
from common.protocol.masks import from_bitmap, with_masks
from common.protocol.messages import Event, Fragment, Outcome, not_finite
from common.protocol.records import Columns, narrow

_OWN_SCORE = Columns(logprob=True)


class _Block(NamedTuple):
    readouts: list[Readout]
    columns: Columns
    words: Callable[[], NDArray[Any]]
    # Each row's sampling mask, if any row wants one.
    bitmaps: Callable[[], NDArray[Any]] | None = None


class HeadOutput:
    """Results that may still be on the device."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        # The drawn tokens, in the order of their readouts.
        self.drawn: list[Tensor] = []

    def collect(self) -> Iterator[tuple[Readout, Fragment | Event]]:
        for readouts, columns, words, read_bitmaps in self.blocks:
            bitmaps = read_bitmaps() if read_bitmaps else ()
            records = words().view(columns.dtype)[:, 0]
            faulty = records["token_ids"] < 0
            any_faulty, row = faulty.any(), 0
            for readout in readouts:
                rows = slice(row, row := row + len(readout.rows))
                lease, wanted = readout.job.lease, readout.scoring.columns
                if readout.fault:
                    yield readout, Event(lease, Outcome.FAILED, message=readout.fault)
                elif any_faulty and faulty[rows].any():
                    yield readout, not_finite(lease, readout.positions[int(faulty[rows].argmax())])
                else:
                    own = records[rows] if wanted == columns else narrow(records[rows], columns, wanted.without_mask)
                    if wanted.mask:
                        own = with_masks(own, wanted, list(map(from_bitmap, bitmaps[rows])))
                    yield readout, Fragment(lease, readout.choice, readout.positions, wanted, own)


class Head:
    """Two thirds of the budget hold a tile of logits. A sixth reduces it, a block of rows at a time.

    The rest is for what kernels and the allocator take beside that.
    """

    def __init__(
        self,
        backend: Backend,
        matrix: Matrix,
        cap: float,
        advance: Callable[[], None],
        fused: bool,
        bias: Tensor | None = None,
    ) -> None:
        """If `fused`, a request for own logprobs alone may take a faster path, which rounds differently."""
        self._backend, self._device, self._cap, self._advance = backend, backend.device, cap, advance
        self._bias, self._may_fuse = bias, fused and bias is None
        self.bind(matrix)
        self.vocab_size, self.scratch_bytes = matrix.outputs, backend.limits.head_bytes // 6
        self.tile_rows = max(1, backend.limits.head_bytes * 2 // 3 // (4 * self.vocab_size))
        # A fresh tile each time would leave holes in the allocator that outgrow the budget.
        self._tile = torch.empty(self.tile_rows, self.vocab_size, device=backend.device.torch)

    def bind(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self._fused = self._backend.ops.gemm.fused_head(matrix, self._cap) if self._may_fuse else None

    def logits(self, hidden: Tensor) -> Tensor:
        """Of at most `tile_rows` rows. The next call overwrites them."""
        self._advance()
        logits = self._backend.ops.gemm.logits(hidden, self._matrix, self._cap, self._tile[: len(hidden)])
        return logits if self._bias is None else logits.add_(self._bias)

    def launch(self, hidden: Tensor, input_tokens: Tensor, readouts: Sequence[Readout]) -> HeadOutput:
        """`input_tokens` are the tokens that the rows of `hidden` were computed from."""
        output = HeadOutput()
        if self._fused:
            readouts = self._launch_own_scores(self._fused, hidden, readouts, output)
        total = sum(len(readout.rows) for readout in readouts)
        if not total:
            return output
        even_rows = -(-total // -(-total // self.tile_rows))  # a small last tile would reread the weights for little
        for tile in _pack(sorted(readouts, key=lambda readout: readout.draws), even_rows):
            rows = self._device.to_device(flatten([readout.rows for readout in tile]))
            logits, first = self.logits(hidden.index_select(0, rows)), 0
            for draws in (False, True):
                alike = [readout for readout in tile if readout.draws == draws]
                for block in _pack(alike, self._block_rows(alike)) if alike else ():
                    span = slice(first, first := first + sum(len(readout.rows) for readout in block))
                    self._reduce(logits[span], block, input_tokens[rows[span]] if draws else None, output)
        return output

    def _launch_own_scores(
        self, head: FusedHead, hidden: Tensor, readouts: Sequence[Readout], output: HeadOutput
    ) -> list[Readout]:
        """Returns the other readouts, which need logits. Which path a readout takes depends on its request alone."""
        device = self._device
        for block in _pack(list(filter(_wants_own_score, readouts)), max(1, self.scratch_bytes // head.row_bytes)):
            rows = hidden.index_select(0, device.to_device(flatten([readout.rows for readout in block])))
            words = own_score(head, rows, device.to_device(_known_tokens(block)))
            output.blocks.append(_Block(block, _OWN_SCORE, device.to_host(words)))
            self._advance()
        return [readout for readout in readouts if not _wants_own_score(readout)]

    def _block_rows(self, readouts: Sequence[Readout]) -> int:
        row_bytes = scratch_bytes(_union(readouts), self.vocab_size)
        if readouts[0].draws:
            row_bytes += sampling_bytes(readouts, self.vocab_size)
        return max(1, self.scratch_bytes // row_bytes)

    def _reduce(self, logits: Tensor, block: list[Readout], last_tokens: Tensor | None, output: HeadOutput) -> None:
        """Scores a block's tokens. With `last_tokens` the block is of draws, so it samples them first."""
        device, wanted, bitmaps = self._device, _union(block), None
        columns = wanted.without_mask
        if last_tokens is None:
            targets = device.to_device(_known_tokens(block))
        else:
            targets, processed = sample(self._backend, logits, block, last_tokens)
            output.drawn.append(targets)
            if processed is not None and wanted.mask:
                bitmaps = device.to_host(survivors(processed))
            if processed is not None and any(as_sampled := [readout.scoring.as_sampled for readout in block]):
                logits = torch.where(device.to_device(np.array(as_sampled))[:, None], processed, logits)
        if any(readout.scoring.temperature != 1 for readout in block):
            temperatures = [np.full(len(each.rows), each.scoring.temperature, np.float32) for each in block]
            temper(logits, device.to_device(np.concatenate(temperatures))[:, None])
        named = device.to_device(_named_ids(block, columns.named)) if columns.named else None
        words = score(self._backend.ops.logits, logits, targets, columns, named)
        output.blocks.append(_Block(block, columns, device.to_host(words), bitmaps))


def _pack(readouts: Sequence[Readout], most: int) -> Iterator[list[Readout]]:
    """Cuts readouts into runs of at most this many rows."""
    room = most
    run: list[Readout] = []
    for readout in readouts:
        while (count := len(readout.rows)) > room:
            yield [*run, readout.part(slice(room))] if room else run
            readout, run, room = readout.part(slice(room, None)), [], most
        if count:
            run.append(readout)
            room -= count
    if run:
        yield run


def _wants_own_score(readout: Readout) -> bool:
    return not readout.draws and readout.scoring.columns == _OWN_SCORE and readout.scoring.temperature == 1


def _known_tokens(block: Sequence[Readout]) -> NDArray[np.int64]:
    known = [each.tokens[each.positions.start : each.positions.stop : each.positions.step] for each in block]
    return np.concatenate(known, dtype=np.int64)


def _union(readouts: Sequence[Readout]) -> Columns:
    return Columns(*map(max, zip(*{readout.scoring.columns for readout in readouts}, strict=True)))


def _named_ids(block: Sequence[Readout], width: int) -> NDArray[np.int64]:
    ids, row = np.full((sum(len(readout.rows) for readout in block), width), -1), 0
    for readout in block:
        own = readout.scoring.named_at(readout.positions)
        ids[row : (row := row + len(own)), : own.shape[1]] = own
    return ids
