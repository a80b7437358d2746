"""The check at start: a short sequence must score alike whole, by transformers alone, and in pieces, as we serve it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from common.cache.state import LayerState, StateLayout
from common.engine.backends.backend import Backend
from common.engine.batch import SequenceRows
from common.engine.hosted.bits import keeps_bits
from common.engine.hosted.decoder import Decoder
from common.engine.hosted.errors import UnsupportedError
from common.engine.pool import KvPool
from common.engine.step import PackedStep, Step

_TOKENS, _STRIDE = 11, 3
# Of a typical position's error in the logits, as a share of their spread. The first is between runs that both have our
# attention. The second is against transformers' own, which in 16 bits rounds its scores.
_TOLERANCES = {torch.float32: (1e-3, 1e-3), torch.float16: (0.01, 0.1), torch.bfloat16: (0.02, 0.3)}


class Findings(NamedTuple):
    # torch's operators that the model runs, and whose rounding depends on the batch.
    batch_variant: list[str]
    widest_row: int


def head_transform(decoder: Decoder, device: torch.device) -> tuple[float, float]:
    """The scale and the soft cap that the model applies after its head. Finds them by feeding it known logits."""
    fed = torch.linspace(-200, 200, decoder.head.out_features, device=device)
    fed[:2] = torch.tensor([2.0**-20, 2.0**60])
    with decoder.head.register_forward_hook(lambda _, __, made: fed.expand(made.shape).clone()):
        logits = decoder.whole(torch.zeros(1, dtype=torch.int64, device=device))[0]
    if logits.shape == fed.shape:
        scale, cap = float(logits[0] / fed[0]), float(logits[1]) if logits[1] < 2.0**30 else 0.0
        if torch.allclose(logits, cap * torch.tanh(fed * scale / cap) if cap else fed * scale, 1e-4, 1e-4):
            return scale, cap
    raise UnsupportedError("it changes its logits by more than a scale and a soft cap")


def compare(
    decoder: Decoder,
    logits_of: Callable[[Tensor, Step], Tensor],
    states: Sequence[LayerState],
    backend: Backend,
    longest: int,
) -> Findings:
    """One sequence stands at the start of the context, and one at its very end. `logits_of` is as we serve."""
    device, count = backend.device.torch, min(_TOKENS, longest)
    drawn = torch.randint(decoder.head.out_features, (2, count), generator=torch.Generator().manual_seed(0))
    (near, far), offset = drawn.to(device), longest - count
    expected = decoder.whole(near), decoder.whole(far, torch.arange(offset, longest, device=device))

    layout = StateLayout(states)
    pool = KvPool(layout, dict.fromkeys(layout.windows, 2), backend.limits.page_slots, device)

    def step(*sequences: range) -> Step:
        rows = [SequenceRows(positions, count, [page]) for page, positions in enumerate(sequences)]
        return PackedStep(rows, pool, backend, lambda: None)

    def check(ours: Tensor, theirs: Tensor, tolerance: float, where: str, cause: str) -> None:
        if not (ours.isfinite().all() and theirs.isfinite().all()):
            raise UnsupportedError(f"its logits are not finite in {backend.ops.dtype}; check its weights and --dtype")
        if not (error := float(((ours - theirs).std(1) / theirs.std(1)).median())) <= tolerance:
            raise UnsupportedError(
                f"its logits {where} differ by {error:.1%} between a whole sequence and its pieces: {cause}"
            )

    tight, loose = _TOLERANCES[backend.ops.gemm.dtype]
    along = logits_of(near[None], step(range(count)))
    with _Watch() as alone:
        ours = logits_of(near, step(range(count)))
    check(ours, along, tight, "at the start", "it has state beside its keys and values, or counts positions by itself")
    check(ours, expected[0], loose, "at the start", "its attention does more than it tells transformers")

    # The other rows' keys are in the pool by now, as if other ranks had made them.
    share = range(count)[1::_STRIDE]
    both = step(share, range(count))
    both.positions = torch.cat([both.positions[: len(share)], both.positions[len(share) :] + offset])
    with _Watch(own_position=longest - 1) as together:
        piece, end = logits_of(torch.cat([near[1::_STRIDE], far]), both).split([len(share), count])
    cause = "it counts positions by itself, or changes with the length; try a lower --max-model-len"
    check(piece, expected[0][1::_STRIDE], loose, "on a share of the rows", cause)
    check(end, expected[1], loose, f"near position {longest}", cause)

    # A vector whose length does not follow the rows is made from weights alone.
    by_rows = alone.calls.keys() - together.calls.keys()
    batch_variant = sorted(
        {call[0] for call, even in alone.calls.items() if not even and (call in by_rows or call[1][1:])}
    )
    if not (batch_variant or torch.equal(piece, ours[1::_STRIDE])):
        batch_variant = ["operators"]
    return Findings(batch_variant, max(shape.numel() for _, shape in by_rows) // count)


class _Watch(TorchDispatchMode):
    """Notes torch's operators, by name and shape of result, and whether each keeps the same bits.

    A model that counts positions by itself takes each of our rows for position 0. It is told `own_position` instead,
    which shows whether that matters anywhere in the context.
    """

    def __init__(self, own_position: int = 0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[tuple[str, torch.Size], bool] = {}
        self._own_position = own_position

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, operator = func(*args, **kwargs or {}), func.overloadpacket.__name__
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor) and not func.is_view:
            call = operator, first.shape
            self.calls[call] = self.calls.get(call, True) and keeps_bits(operator, args, first)
        return result + self._own_position if operator == "arange" and tuple(args) == (1,) else result
