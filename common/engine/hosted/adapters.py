"""LoRA adapters on transformers' linear layers. As in PEFT, they add to what the module returns."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from common.engine.batch import AdapterRows
from common.engine.hosted.weights import HeldMatrix

# An expert that is a module of its own sees only the rows that chose it, which may by chance be all.
_EXPERT = re.compile(r"experts?[._]\d")


@contextmanager
def finding_adaptable(matrices: Iterable[HeldMatrix], rows: int) -> Iterator[None]:
    """Around a forward pass. A layer takes adapters if its input and its output have the step's rows first."""

    def watch(held: HeldMatrix, module: nn.Module, args: tuple[Any, ...], out: Any) -> None:
        shapes = [getattr(each, "shape", ()) for each in (*args, out)]
        between = shapes[0][1:-1]
        held.takes_adapters &= shapes == [(rows, *between, held.inputs), (rows, *between, held.outputs)]

    plain = [each for each in matrices if each.stays_quantised and not each.parts and len(each.places) == 1]
    for held in plain:
        held.takes_adapters = not _EXPERT.search(held.name)
    with _hooked(plain, watch):
        yield


@contextmanager
def applying(matrices: Iterable[HeldMatrix], rows: AdapterRows) -> Iterator[None]:
    """transformers' code passes no step to its linear layers, so they have hooks while one with adapters runs."""

    def add(held: HeldMatrix, module: nn.Module, args: tuple[Tensor], out: Tensor) -> None:
        held.add_adapters(out, args[0], rows)

    with _hooked([each for each in matrices if each.adapters] if rows else (), add):
        yield


def _hooked(matrices: Iterable[HeldMatrix], hook: Callable[..., None]) -> ExitStack:
    hooks = ExitStack()
    for held in matrices:
        hooks.enter_context(held.places[0].module.register_forward_hook(partial(hook, held)))
    return hooks
