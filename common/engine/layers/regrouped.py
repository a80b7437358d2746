"""A product whose outputs a checkpoint has in another order, or in several tensors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate

from common.engine.backends.backend import Operators
from common.engine.layers.base import Source
from common.engine.layers.linear import Linear, OutputRun, sibling
from common.engine.loading.stored import StoredTensor


def by_head(projection: str, heads: int, *widths: int) -> list[list[OutputRun]]:
    """The projection has parts of these widths for one head after another. Gives each part's rows, by head."""
    stride = sum(widths)
    return [
        [OutputRun(projection, heads * stride, head * stride + first, width) for head in range(heads)]
        for first, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]


class RegroupedLinear(Linear):
    def __init__(self, ops: Operators, inputs: int, runs: Sequence[OutputRun], bias: bool = False) -> None:
        super().__init__(ops, inputs, sum(run.length for run in runs), bias)
        self._runs = runs

    def sources(self, path: str) -> Iterator[Source]:
        for name, total in {run.projection: run.total for run in self._runs}.items():
            yield Source(sibling(path, f"{name}.weight"), (total, self.inputs), partial(self._take, name))
            if self.bias is not None:
                yield Source(sibling(path, f"{name}.bias"), (total,), partial(self._take, name))

    def _output_runs(self, path: str) -> Sequence[OutputRun]:
        return self._runs

    def _row_cuts(self) -> Iterable[int]:
        return (cut for run in self._runs for cut in (run.first, run.length))

    def _take(self, projection: str, values: StoredTensor) -> None:
        for run, at in zip(self._runs, accumulate((run.length for run in self._runs), initial=0), strict=False):
            if run.projection == projection:
                own = values[run.first : run.first + run.length]
                self._write(at, own) if values.ndim == 2 else self._fill("bias", own, at)
