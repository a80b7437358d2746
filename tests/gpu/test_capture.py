"""Every family's steps on `meta`, where whatever needs a tensor's values raises. No kernel is compiled or run."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import decode_worker.engine
import prefill_worker.engine
from common.cache.pages import StatePages
from common.cache.state import RECURRENT
from common.engine.backends.device import Device
from common.engine.loading.family import family_of
from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.records import Columns
from decode_worker.plan import Continuation
from prefill_worker.plan import Chunk, Plan
from prefill_worker.runner import PrefillRunner
from tests.support.checkpoints import FAMILIES
from tests.support.engines import decode_parts, prefill_parts

pytestmark = pytest.mark.triton
triton = pytest.importorskip("triton")
META = torch.device("meta")
ASKED = [
    (Sampling(40, temperature=0), Scoring(Columns(logprob=True), start=1)),
    (Sampling(40, top_k=1, repetition_penalty=1.2), Scoring(Columns(True, top_k=1), start=1, as_sampled=True)),
    (Sampling(40, top_k=16, logit_bias={3: 1.0}), Scoring(Columns(True, True, True, 16), start=1, temperature=2)),
    (Sampling(40, top_k=200, min_p=0.1, allowed_ids=frozenset([3, 4])), Scoring(Columns(True, top_k=5), start=1)),
    (Sampling(40, top_k=20), Scoring()),
    (Sampling(40), Scoring()),
]


class MetaCard(Device, TorchFunctionMode):
    """Raises where a card would: at tensors of two devices in one call, and at an upload during a capture."""

    graph_rows = (1, 4, 16)

    def __init__(self):
        super().__init__(META)
        self.capturing = False
        # Each would be a compilation: a kernel, with all that Triton specialises it on.
        self.kernels = set()

    def spare_bytes(self):
        return 1 << 36

    def to_device(self, array):
        assert not self.capturing, "a capture uploads"
        return torch.empty(array.shape, dtype=torch.from_numpy(np.empty(0, array.dtype)).dtype, device=META)

    def to_host(self, tensor):
        assert not self.capturing, "a capture downloads"
        return torch.ones(tensor.shape, dtype=tensor.dtype).numpy

    def capture(self, work):
        work()
        self.capturing = True
        result = work()
        self.capturing = False
        return lambda: result

    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        given = [each for each in tree_leaves((arguments, named)) if isinstance(each, torch.Tensor)]
        on_card = any(each.is_meta for each in (*given, *tree_leaves(result)) if isinstance(each, torch.Tensor))
        from_host = any(each.is_cpu and each.ndim for each in given) or function in (
            torch.tensor,
            torch.Tensor.new_tensor,
        )
        assert not (on_card and from_host), f"{function} mixes devices, or uploads and waits"
        return result

    def news_since(self, earlier):
        """Each kernel that was specialised anew, with how it differs from the most similar before."""
        return [
            (kernel[0], *min((sorted(set(kernel) - set(each), key=str) for each in earlier), key=len))
            for kernel in self.kernels - earlier
        ]

    def launcher(self, kernel, _grid):
        def launch(*arguments, **options):
            assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor)), kernel
            _, specialisation, rest = kernel.device_caches["meta"][-1](*arguments, **options)
            self.kernels.add(
                (kernel.__name__, *zip(kernel.arg_names, map(str, specialisation), strict=True), str(rest))
            )

        return launch


@pytest.fixture
def card(monkeypatch):
    from triton.backends.compiler import GPUTarget

    from common.engine.backends.cuda.operators import triton_backend
    from common.engine.backends.cuda.tiling import Chip

    card = MetaCard()
    backend = triton_backend(card, torch.bfloat16, Chip(True, 132), False)

    def without_weights(checkpoint, backend, settings, *_):
        kind = family_of(checkpoint, settings)
        model = kind(backend.ops, kind.read_config(checkpoint.config, settings))
        model.allocate(META, defaultdict(lambda: torch.bfloat16))
        return model

    monkeypatch.setattr(
        triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    )
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda kernel, grid: card.launcher(kernel, grid))
    for module in (prefill_worker.engine, decode_worker.engine):
        monkeypatch.setattr(module, "open_backend", lambda *_, **__: backend)
        monkeypatch.setattr(module, "load_model", without_weights)
    with torch.inference_mode():
        yield card


def jobs(lengths):
    for number, length in enumerate(lengths):
        sampling, scoring = ASKED[(number + length) % len(ASKED)]
        yield Job(Lease("r", number), np.zeros(length, np.int32), length, (0,), sampling, scoring, scoring)


BATCHES = [[1], [2], [16], [17], [64], [129], [300, 1, 48], [5] * 16, [3] * 17, [700, 701, 702, 703, 704, 705]]


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_never_waits_and_compiles_nothing_after_its_warm_up(tiny, card, family):
    parts = prefill_parts(tiny(family))
    runner = PrefillRunner(parts.engine, caching=True)
    prefill_worker.engine.warm_up(parts.engine, None)
    warmed_up = set(card.kernels)
    with card:
        for lengths in BATCHES:
            chunks = [
                Chunk(job, len(job.tokens) // 3, len(job.tokens), range(12), state=StatePages(0, 1))
                for job in jobs(lengths)
            ]
            runner.launch(Plan(chunks))
    assert warmed_up and not card.news_since(warmed_up)


@pytest.mark.parametrize("family", FAMILIES)
def test_decode_never_waits_and_compiles_nothing_after_its_warm_up(tiny, card, family):
    engine, strategy, *_ = parts = decode_parts(tiny(family))
    decode_worker.engine.warm_up(parts, None)
    warmed_up, pages = set(card.kernels), dict.fromkeys(engine.pool.layout.windows, range(12))
    pages |= {RECURRENT: [0]} if engine.pool.states else {}
    with card:
        for lengths in BATCHES:
            log = np.zeros(800, np.int32)
            own = [
                Continuation(job, 0, range(len(job.tokens), len(job.tokens) + 1), log, pages) for job in jobs(lengths)
            ]
            strategy.launch(own)
            strategy.forget([(each.job.lease, 0) for each in own])
    assert warmed_up and not card.news_since(warmed_up)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda card, rows: int(rows.sum()), "meta"),
        (lambda card, rows: rows[torch.tensor([0])], "mixes devices"),
        (lambda card, rows: card.capture(lambda: card.to_device(np.zeros(1))), "a capture uploads"),
    ],
)
def test_the_stand_in_notices_each_fault(card, fault, cause):
    with card, pytest.raises((AssertionError, RuntimeError), match=cause):
        fault(card, card.to_device(np.zeros(2)))
