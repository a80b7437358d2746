"""The ids that each token was drawn from, against transformers' logits warpers."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from common.engine.sampling.sampler import survivors
from common.protocol import masks
from router.budget import Claim
from splitfill import InvalidRequestError, Sampling, ScoreOptions
from tests.support import oracle
from tests.support.checkpoints import EOS, VOCAB_SIZE, write_checkpoint
from tests.support.clusters import in_process
from tests.support.oracle import random_prompt
from tests.support.replies import events, joined_choices, ok, refusal

MASKED = ScoreOptions(mode="sampled", sampling_mask=True)
TRUNCATIONS = [{"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 40, "top_p": 0.7, "min_p": 0.05}]


@pytest.fixture(scope="module")
def masking(tiny):
    flags = {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
    with in_process(tiny("llama"), cp=2, decode_ranks=2, kv_tokens=256, max_model_len=256, **flags) as handle:
        yield handle


def warped(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, slack=0.0):
    logits = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    if top_k:
        logits = transformers.TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = transformers.TopPLogitsWarper(top_p + slack)(None, logits)
    return transformers.MinPLogitsWarper(min_p * (1 - slack))(None, logits) if min_p else logits


def assert_masks_match(model, prompt, output, found, logprobs=None, **settings):
    """An id within rounding of the cut may fall either way."""
    logits = oracle.logits(model, [*prompt, *output])[len(prompt) - 1 : -1]
    least, most = (warped(logits, **settings, slack=slack).isfinite() for slack in (-1e-4, 1e-4))
    kept = torch.zeros_like(least)
    for row, token, ids in zip(kept, output, found, strict=True):
        assert token in ids and list(ids) == sorted(set(ids))
        row[list(ids)] = True
    assert (least <= kept).all() and (kept <= most).all()
    if logprobs is not None:
        expected = (logits / settings.get("temperature", 1)).masked_fill(~kept, -torch.inf).log_softmax(1)
        np.testing.assert_allclose(logprobs, expected[range(len(output)), output], atol=oracle.TOLERANCE, rtol=0)


def from_slime(meta):
    ids, offsets = (np.frombuffer(base64.b64decode(meta[f"top_p_token_{name}"]), "<i4") for name in ("ids", "offsets"))
    assert (offsets[0], offsets[-1], len(offsets)) == (0, len(ids), meta["completion_tokens"] + 1)
    return [each.tolist() for each in np.split(ids, offsets[1:])[:-1]]


@pytest.mark.parametrize("vocab_size", [333, 262_144])
@pytest.mark.parametrize("share", [0, 0.01, 0.03, 0.04, 0.5, 1])
def test_a_mask_of_any_width_is_whole_and_small(vocab_size, share):
    kept = np.random.default_rng(0).random(vocab_size) < share
    kept[-1] = True
    mask = masks.from_bitmap(survivors(torch.tensor(kept).float().log()[None]).numpy()[0])
    assert masks.ids_of(mask).tolist() == np.flatnonzero(kept).tolist()
    assert masks.size_of(mask) == kept.sum()
    assert len(mask) <= min(4 * kept.sum(), vocab_size // 8 + 1) + 4


@pytest.mark.parametrize("truncation", TRUNCATIONS, ids=str)
@pytest.mark.parametrize("max_tokens", [1, 12])
def test_masks_are_what_transformers_keeps(masking, truncation, max_tokens):
    prompt, settings = random_prompt(21, max_tokens), {"temperature": 0.8, **truncation}
    sampling = Sampling(max_tokens=max_tokens, n=2, seed=3, ignore_eos=True, **settings)
    plain = masking.client.generate(prompt, sampling, output_scores=ScoreOptions(mode="sampled"))
    result = masking.client.generate(prompt, sampling, output_scores=MASKED)
    for choice, alike in zip(result.choices, plain.choices, strict=True):
        scores = choice.scores
        assert_masks_match(masking.model, prompt, choice.token_ids, scores.sampling_masks, scores.logprobs, **settings)
        assert scores.logprobs.tolist() == alike.scores.logprobs.tolist() and alike.scores.sampling_masks is None


def test_raw_scores_keep_their_meaning_beside_a_mask(masking):
    prompt, options = random_prompt(9, 1), ScoreOptions(start=11, top_k=2, rank=True, sampling_mask=True)
    result = masking.client.generate(prompt, Sampling(max_tokens=6, temperature=0), output_scores=options)
    oracle.assert_greedy(result, masking.model, 6)
    assert [ids.tolist() for ids in result.choices[0].scores.sampling_masks] == result.choices[0].token_ids[
        2:, None
    ].tolist()


def test_a_banned_token_is_not_in_the_mask(masking):
    sampling = Sampling(max_tokens=3, min_tokens=2, logit_bias={EOS: 100}, top_k=4, seed=1)
    found = masking.client.generate([5, 6], sampling, output_scores=MASKED).choices[0].scores.sampling_masks
    assert [EOS in ids for ids in found] == [False, False, True]


def test_masks_outlive_retraction_in_a_mixed_batch(masking):
    def run(seed):
        sampling = Sampling(max_tokens=200, n=3, seed=seed, ignore_eos=True, **TRUNCATIONS[seed % 4])
        options = MASKED if seed else ScoreOptions(top_k=3)
        return masking.client.generate(random_prompt(20, seed), sampling, output_scores=options)

    with ThreadPoolExecutor(3) as threads:
        unmasked, *results = threads.map(run, range(3))
    oracle.assert_generation_matches(unmasked, masking.model)
    for seed, result in enumerate(results, 1):
        assert result.usage.retractions  # its own choices outgrow the pool
        for choice in result.choices:
            found = choice.scores.sampling_masks, choice.scores.logprobs
            assert_masks_match(masking.model, random_prompt(20, seed), choice.token_ids, *found, **TRUNCATIONS[seed])


def test_vllms_form(masking, cluster):
    prompt, params = random_prompt(7, 2), {"max_tokens": 9, "n": 2, "seed": 5, "logprobs": 0, "top_p": 0.8}

    def post(server=masking, stream=False, **changes):
        body = {"token_ids": prompt, "sampling_params": params | changes, "stream": stream}
        return server.http.post("/inference/v1/generate", json=body)

    choices = ok(post())["choices"]
    for choice in choices:
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert_masks_match(masking.model, prompt, choice["token_ids"], choice["sampling_mask"], logprobs, top_p=0.8)
    streamed = joined_choices(events(post(stream=True)))
    assert [each["sampling_mask"] for each in streamed] == [each["sampling_mask"] for each in choices]
    assert ok(post(logprobs=None))["choices"] == [choice | {"logprobs": None} for choice in choices]
    assert ok(post(max_tokens=0))["choices"][0]["sampling_mask"] == []
    assert ok(post(top_p=1, top_k=VOCAB_SIZE))["choices"][0]["sampling_mask"] is None
    assert "sampling_mask" not in ok(post(cluster))["choices"][0]


def test_slimes_form(cluster):
    prompt = random_prompt(7, 3)
    params = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "max_new_tokens": 30, "sampling_seed": 2}
    params |= {"stop": None, "stop_token_ids": None, "skip_special_tokens": False, "no_stop_trim": True}
    params |= {"spaces_between_special_tokens": False, "custom_params": {"return_top_p_token_ids": True}}

    def post(stream=False, **changes):
        body = {"input_ids": prompt, "sampling_params": params | changes, "return_logprob": True, "stream": stream}
        return cluster.http.post("/generate", json=body)

    meta = ok(post())["meta_info"]
    logprobs, output, _ = map(list, zip(*meta["output_token_logprobs"], strict=True))
    assert_masks_match(cluster.model, prompt, output, from_slime(meta), logprobs, temperature=0.7, top_p=0.9)
    for event in events(post(stream=True)):
        assert from_slime(event["meta_info"]) == from_slime(meta)[: len(event["output_ids"])]
    assert from_slime(ok(post(max_new_tokens=0))["meta_info"]) == []
    assert "top_p_token_ids" not in ok(post(top_p=1))["meta_info"]
    assert "thinking_budget" in refusal(post(custom_params={"thinking_budget": 5}))


def test_masks_as_wide_as_a_large_vocabulary_are_whole(tmp_path):
    """Together they are larger than a gRPC message may be."""
    prompt, sampling = [1, 2], Sampling(max_tokens=8, temperature=5, top_k=200_000, seed=1, ignore_eos=True)
    with in_process(write_checkpoint(tmp_path, "llama", vocab_size=262_144), kv_tokens=64, max_model_len=64) as server:
        scores = server.client.generate(prompt, sampling, output_scores=MASKED).choices[0].scores
    logits = oracle.logits(server.model, [*prompt, *scores.token_ids])[1:-1]
    for row, ids in zip(logits.numpy(), scores.sampling_masks, strict=True):
        assert len(np.unique(ids)) == 200_000
        assert row[ids].min() >= np.delete(row, ids).max() - oracle.TOLERANCE


def test_masks_that_have_no_meaning_are_refused(cluster):
    with pytest.raises(InvalidRequestError, match="whole vocabulary"):
        cluster.client.generate([1], Sampling(max_tokens=1), output_scores=MASKED)
    with pytest.raises(InvalidRequestError, match="not sampled"):
        cluster.client.score([1, 2], ScoreOptions(sampling_mask=True))


def test_masks_past_the_limit_fail_the_request(cluster, monkeypatch):
    monkeypatch.setattr("router.requests.calls.MAX_MASK_IDS", 1000)

    def run(max_tokens):
        sampling = Sampling(max_tokens=max_tokens, top_k=100, ignore_eos=True)
        return cluster.client.generate_batch([[1], [2]], sampling, output_scores=MASKED)

    assert [len(ids) for each in run(5) for ids in each.choices[0].scores.sampling_masks] == [100] * 10
    with pytest.raises(InvalidRequestError, match="over 1000 ids"):
        run(6)
    cluster.wait_until_idle()


def test_masks_are_charged_to_the_budget(cluster, monkeypatch):
    spent, spend = [], Claim.spend
    monkeypatch.setattr(Claim, "spend", lambda claim, size: (spent.append(size), spend(claim, size)))

    def charge(top_k):
        spent.clear()
        cluster.client.generate([1], Sampling(max_tokens=50, top_k=top_k, ignore_eos=True), output_scores=MASKED)
        return sum(spent)

    assert charge(10) - charge(1) == 50 * 9 * 4
