import numpy as np
import pytest
import torch
import transformers

from common.engine.backends.cpu import cpu_backend
from common.engine.sampling.readout import Readout
from common.engine.sampling.sampler import sample
from common.engine.sampling.scores import score
from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.records import Columns

BACKEND = cpu_backend()
LOG = np.array([5, 9, 5, 7, 7, 7, 2], np.int32)
PROMPT_LENGTH = 3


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
    for case, shaped in zip(cases, run(logits, [draw(**case) for case in cases])[1], strict=True):
        expected = logits.clone()
        for name, value in case.items():
            expected = processors[name](value)(torch.from_numpy(LOG).long()[None], expected)
        torch.testing.assert_close(shaped.log_softmax(0), expected[0].log_softmax(0))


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


def test_a_row_that_is_not_finite_draws_nothing_and_harms_no_other():
    logits = torch.zeros(3, 8)
    logits[0, 3], logits[1, 2], logits[2, 6] = torch.nan, torch.inf, 50
    for settings in ({"temperature": 0}, {"top_p": 0.5}):
        assert sample(BACKEND, logits, [draw(**settings)] * 3, torch.zeros(3).long())[0].tolist() == [-1, -1, 6]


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
