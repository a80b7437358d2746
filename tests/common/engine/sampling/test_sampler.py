import hashlib
import itertools
import struct

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from common.engine.backends.cpu import cpu_backend
from common.engine.sampling.head import Head
from common.engine.sampling.readout import Readout
from common.engine.sampling.sampler import SMALL_TOP_K, sample
from common.engine.sampling.scores import score, temper
from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.records import Columns
from tests.support.engines import REFERENCE
from tests.support.operators import matrix_of

BACKEND = cpu_backend()
LOG = np.array([5, 9, 5, 7, 7, 7, 2], np.int32)
PROMPT_LENGTH = 3
each_backend = pytest.mark.parametrize("backend", [BACKEND, REFERENCE], ids=["native", "reference"])


def draw(choice=0, position=7, **settings):
    job = Job(Lease("r", 0), LOG[:PROMPT_LENGTH], PROMPT_LENGTH, (choice,), Sampling(100, **settings))
    return Readout(job, choice, range(1), range(position, position + 1), LOG, Scoring(as_sampled=True))


def run(logits, draws):
    return sample(BACKEND, logits.expand(len(draws), -1).contiguous(), draws, torch.full((len(draws),), int(LOG[-1])))


def test_a_mixed_batch_is_shaped_as_transformers_shapes_each_row():
    logits = torch.randn(1, 500, generator=torch.Generator().manual_seed(0)) * 2
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    everything = {"repetition_penalty": 1.7, "temperature": 0.7, "top_k": 60, "top_p": 0.9, "min_p": 0.02}
    cases = [{}, *({name: value} for name, value in everything.items()), everything]
    cases += [{"top_k": 300}, everything | {"top_k": 300}]
    for case, shaped in zip(cases, run(logits, [draw(**case) for case in cases])[1], strict=True):
        expected = logits.clone()
        for name, value in case.items():
            expected = processors[name](value)(torch.from_numpy(LOG).long()[None], expected)
        torch.testing.assert_close(shaped.log_softmax(0), expected[0].log_softmax(0))


def sorted_draw(logits, readout):
    """The sampler's slow twin, for one row."""
    setting = readout.job.sampling
    logits = temper(logits[None].clone(), torch.tensor([[setting.temperature or 1.0]]))[0]
    order = logits.argsort(descending=True, stable=True)[: setting.top_k or None if setting.temperature else 1]
    weights = (logits[order] - logits.max()).exp().double()
    ahead = weights.cumsum(0) - weights
    kept = ((ahead < setting.top_p * weights.sum()) | (setting.top_p == 1)) & (weights >= setting.min_p)
    kept[0] = True
    shaped = torch.full_like(logits, -torch.inf).index_copy(0, order[kept], logits[order[kept]])
    address = struct.pack("<3q", setting.seed, readout.choice, readout.positions.start)
    keys = np.frombuffer(hashlib.blake2b(address, digest_size=8).digest(), "<u4")[None]
    return int((REFERENCE.ops.logits.gumbel(keys, len(logits))[0] + shaped).argmax()), shaped


@each_backend
@pytest.mark.parametrize("kind", ["smooth", "tied", "banned"])
def test_every_row_has_the_token_and_the_bits_of_a_sort_in_any_batch(backend, kind):
    grid = itertools.product([0, 0.6, 1], [0, 1, 20, SMALL_TOP_K, SMALL_TOP_K + 1, 700], [0, 0.37, 0.953, 1], [0, 0.05])
    names = "temperature", "top_k", "top_p", "min_p"
    draws = [draw(seed=seed, **dict(zip(names, values, strict=True))) for seed, values in enumerate(grid)]
    logits = 2 * torch.randn(len(draws), 1003, generator=torch.Generator().manual_seed(0))
    if kind == "tied":
        logits = logits.round()  # with both zeros
    if kind == "banned":
        logits[logits < 4] = -torch.inf
    given, last = logits.clone(), torch.zeros(len(draws)).long()
    tokens, shaped = sample(backend, logits, draws, last)
    unshown = [each._replace(scoring=Scoring()) for each in draws]
    assert torch.equal(sample(backend, logits, unshown, last)[0], tokens)
    for row, readout in enumerate(draws):
        token, expected = sorted_draw(logits[row], readout)
        assert tokens[row] == token and torch.equal(shaped[row], expected), readout.job.sampling
        alone = sample(backend, logits[row : row + 1], [readout], last[:1])
        assert alone[0] == token and torch.equal(alone[1][0], expected), readout.job.sampling
    assert torch.equal(logits, given)


@each_backend
@pytest.mark.parametrize("top_k", [0, 8])
def test_top_p_stops_at_the_token_that_reaches_it(backend, top_k):
    draws = [draw(top_k=top_k, top_p=top_p) for top_p in (0.25, 0.2501, 0.9999, 1)]
    logits = torch.tensor([-100.0, 3, 3, -200, 3, 3]).repeat(4, 1)
    kept = sample(backend, logits, draws, torch.zeros(4).long())[1].isfinite()
    assert [row.nonzero()[:, 0].tolist() for row in kept] == [[1], [1, 2], [1, 2, 4, 5], [0, 1, 2, 3, 4, 5]]


class Operators(TorchDispatchMode):
    """Notes the name of each, and the most elements that any has put into new memory."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.append(func.__name__)
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def test_a_small_top_k_takes_a_batch_at_once_and_copies_no_logits():
    head = Head(BACKEND, matrix_of(BACKEND.ops, torch.randn(50_000, 8)), 0.0, lambda: None, fused=False)

    def launched(count):
        settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
        draws = [draw(**settings)._replace(rows=range(row, row + 1), scoring=Scoring()) for row in range(count)]
        with Operators() as seen:
            head.launch(torch.randn(count, 8), torch.zeros(count).long(), draws)
        return seen

    many = launched(32)
    assert many.names == launched(2).names and many.largest < 50_000


def test_bias_min_tokens_and_output_penalties():
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {1: 3.0, 3: 1.0}}
    draws = [draw(**settings, stop_ids=frozenset({3}), min_tokens=count) for count in (5, 4)]
    before, after = (row - row[0] for row in run(torch.zeros(1, 10), draws)[1])
    # 5 and 9 are in the prompt only; the output has 7 three times and 2 once.
    assert after.tolist() == [0, 3, -0.75, 1, 0, 0, 0, -1.25, 0, 0]
    assert before.tolist() == [0, 3, -0.75, -np.inf, 0, 0, 0, -1.25, 0, 0]


def test_ties_go_to_the_lower_id():
    logits = torch.tensor([[0.0, 2, 1, 2, 2, 1]])
    tokens, shaped = run(logits, [draw(temperature=0), draw(top_k=1), draw(top_k=2), draw(top_k=4), draw(top_p=0)])
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in shaped] == [[1], [1], [1, 3], [1, 2, 3, 4], [1]]
    assert tokens[:2].tolist() == [1, 1]


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(varied):
    probabilities, count = torch.tensor([0.5, 0.25, 0.125, 0.0625, 0.0525, 0.01, 0]), 20_000
    tokens, _ = run(probabilities.log()[None], [draw(**{varied: 7 + number}) for number in range(count)])
    observed, expected = torch.bincount(tokens, minlength=7), count * probabilities
    assert observed[-1] == 0
    assert ((observed - expected)[:-1] ** 2 / expected[:-1]).sum() < 20.5  # chi-square, 5 degrees, p = 0.001


def test_seed_and_choice_do_not_trade_off():
    streams = [
        run(torch.zeros(1, 1000), [draw(choice, position, seed=seed) for position in range(7, 27)])[0].tolist()
        for seed, choice in [(7, 1), (8, 0), (7, 0), (7, 1)]
    ]
    assert streams[0] == streams[3] and len(set(map(tuple, streams))) == 3


@each_backend
@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {}, {"top_p": 0.5}, {"top_k": 2, "top_p": 0.5}, {"top_k": 150}, {"min_p": 0.1}],
    ids=str,
)
def test_a_row_that_is_not_finite_draws_nothing_and_harms_no_other(backend, settings):
    logits = torch.zeros(5, 200)
    logits[0, 3], logits[1, 199], logits[2, 2], logits[3], logits[4, 6] = (
        torch.nan,
        -torch.nan,
        torch.inf,
        -torch.inf,
        50,
    )
    assert sample(backend, logits, [draw(**settings)] * 5, torch.zeros(5).long())[0].tolist() == [-1, -1, -1, -1, 6]


@pytest.mark.parametrize(("vocab_size", "k"), [(5, 5), (64, 3), (333, 20), (333, 333), (5000, 70)])
def test_top_k_and_rank_agree_with_a_stable_sort(vocab_size, k):
    generator = torch.Generator().manual_seed(vocab_size)
    logits = torch.randint(-6, 3, (4, vocab_size), generator=generator).float()
    logits[1, 1:], logits[2, ::3] = -torch.inf, -0.0
    order = logits.argsort(dim=1, descending=True, stable=True)
    columns = Columns(True, rank=True, top_k=k)
    records = score(BACKEND.ops.logits, logits, order[:, k - 1], columns, None).numpy().view(columns.dtype)[:, 0]
    assert records["top_ids"].tolist() == order[:, :k].tolist()
    assert records["ranks"].tolist() == [k] * 4
    assert records["logprobs"].tobytes() == records["top_logprobs"][:, -1].tobytes()
