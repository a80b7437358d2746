"""DiffusionGemma's decoding against transformers' `generate` with the same noise, undisturbed and interrupted."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from common.checkpoint import Checkpoint
from common.engine.backends.backend import Limits
from common.protocol.messages import first_difference
from decode_worker.strategies.denoiser import Canvas, Denoiser
from router.fleet.request import Request
from splitfill import InvalidRequestError, Sampling, ScoreOptions, Settings, SplitfillError
from tests.support import denoising, oracle
from tests.support.checkpoints import CANVAS, DENOISING, MAX_LEN, VOCAB_SIZE, edited
from tests.support.clusters import Services, in_process, processes, wait_until
from tests.support.replies import ok, refusal
from tests.support.streams import assert_same, joined

PROMPT = oracle.random_prompt(30, 0)
SEEDED = Sampling(max_tokens=3 * CANVAS - 2, seed=5, ignore_eos=True)
SCORES = ScoreOptions(top_k=3, entropy=True, named_ids=[7, 3])


@pytest.fixture(scope="module")
def served(tiny):
    """The head's tile holds 11 rows and its scratch one, so that both cut through canvases."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Limits, "head_bytes", 17 * 4 * VOCAB_SIZE)
        with in_process(tiny("diffusion"), cp=2, kv_tokens=MAX_LEN) as cluster:
            yield cluster


@pytest.fixture
def steps(monkeypatch):
    """For each denoising step: the number of each canvas's step, and the batch's logits."""
    seen, launch = [], Denoiser.launch

    def watched(self, canvases, hidden):
        logits = torch.cat([self.head.logits(row).clone() for row in hidden.split(1)])
        seen.append(([canvas.step for canvas in canvases], logits))
        return launch(self, canvases, hidden)

    monkeypatch.setattr(Denoiser, "launch", watched)
    return seen


def canvases_alive():
    return sum(type(each) is Canvas for each in gc.get_objects())


def test_every_step_has_the_logits_of_transformers(served, steps):
    step_counts = set()
    for prompt in (PROMPT, PROMPT[:1], PROMPT[:11]):  # longer and shorter than the window
        steps.clear()
        generation = served.client.generate(prompt, SEEDED, output_scores=SCORES)
        denoising.assert_choices_match(generation, served.model, SEEDED, SCORES.named_ids)
        _, blocks = denoising.denoised(served.model, tuple(prompt), SEEDED.seed, 0, SEEDED.max_tokens)
        for (_, ours), theirs in zip(steps, [logits for block in blocks for logits in block], strict=True):
            torch.testing.assert_close(ours, theirs, atol=oracle.TOLERANCE, rtol=0)
        step_counts |= set(map(len, blocks))
    assert min(step_counts) < max(step_counts) == DENOISING["max_denoising_steps"]


def test_requests_denoise_in_one_batch_each_at_its_own_step(served, steps):
    prompts, sampling = [PROMPT, PROMPT[:16], PROMPT[:3]], replace(SEEDED, n=2)
    tempered = ScoreOptions(top_k=2, mode="tempered", temperature=3.0)
    for generation in served.client.generate_batch(prompts, sampling, output_scores=tempered):
        denoising.assert_choices_match(generation, served.model, sampling, temperature=3.0)
    assert any(len(numbers) > 2 and len(set(numbers)) > 1 for numbers, _ in steps)


@pytest.mark.parametrize("overlap", [False, True])
def test_prompt_scores_wait_for_the_first_block(tiny, monkeypatch, overlap):
    launch, mid_canvas, go_on = Denoiser.launch, threading.Event(), threading.Event()

    def paused(self, canvases, hidden):
        if canvases[0].step == 1:
            mid_canvas.set()
            go_on.wait(60)
        return launch(self, canvases, hidden)

    monkeypatch.setattr(Denoiser, "launch", paused)
    sampling = replace(SEEDED, max_tokens=1)  # which another model's prefill would answer alone
    with in_process(tiny("diffusion"), overlap=overlap) as cluster, ThreadPoolExecutor() as threads:
        stream = cluster.client.stream(PROMPT, sampling, prompt_scores=SCORES)
        first = threads.submit(next, stream)
        try:
            assert mid_canvas.wait(60)
            assert cluster.status()["requests"] == 1 and not first.done()
        finally:
            go_on.set()
        updates = [first.result(), *stream]
    oracle.assert_scores_match(updates[0].prompt_scores, cluster.model, PROMPT, named_ids=SCORES.named_ids)
    tokens, _ = denoising.denoised(cluster.model, tuple(PROMPT), SEEDED.seed, 0, 1)
    assert [token for update in updates for choice in update.choices for token in choice.token_ids] == tokens[:1]


def test_a_request_for_one_token_may_come_before_the_workers(tiny, monkeypatch):
    # A second attempt must not hide a wrong first one.
    monkeypatch.setattr("router.fleet.dispatch.DELIVERY_TIMEOUT_S", 1e6)
    sampling = replace(SEEDED, max_tokens=1)
    with ThreadPoolExecutor() as threads, Services() as services:
        settings, prefill, decode = services.settings(tiny("diffusion")), services.address(), services.address()
        services.router(settings, [prefill], [decode])
        cluster = services.handle(settings)
        wait_until(lambda: services.accepts(settings.port))
        early = threads.submit(cluster.client.generate, PROMPT, sampling)
        wait_until(lambda: cluster.status()["requests"])
        services.prefill(settings, prefill)
        services.decode(settings, decode)
        denoising.assert_choices_match(early.result(60), cluster.model, sampling)


def test_an_abort_mid_canvas_leaves_nothing_behind(served):
    stream = served.client.stream(PROMPT, replace(SEEDED, max_tokens=900, n=3), prompt_scores=SCORES)
    next(stream)
    assert canvases_alive()
    stream.close()
    served.wait_until_idle()
    wait_until(lambda: not canvases_alive(), 5)


def test_a_stop_token_ends_a_choice_inside_its_block(served):
    tokens, _ = denoising.denoised(served.model, tuple(PROMPT), SEEDED.seed, 0, SEEDED.max_tokens)
    (choice,) = served.client.generate(PROMPT, replace(SEEDED, stop_token_ids=[tokens[10]])).choices
    assert (choice.token_ids.tolist(), choice.finish_reason) == (tokens[: tokens.index(tokens[10]) + 1], "stop")


def test_the_last_canvas_may_reach_past_the_context_limit_and_the_pool(served):
    prompt, sampling = oracle.random_prompt(MAX_LEN - 2, 0), replace(SEEDED, max_tokens=2)
    denoising.assert_choices_match(served.client.generate(prompt, sampling), served.model, sampling)


def test_an_attempt_that_begins_inside_a_block_goes_on_with_that_block(served, monkeypatch):
    """As after a worker is lost between two pieces of one block."""
    tokens, _ = denoising.denoised(served.model, tuple(PROMPT), SEEDED.seed, 0, SEEDED.max_tokens)
    write, resumed = Request.write, []

    def lose_the_rest(self, fragment, version):
        if fragment.lease.attempt:
            resumed.extend(fragment.positions)
            write(self, fragment, version)
        elif fragment.positions.start == len(PROMPT):
            write(self, fragment._replace(positions=fragment.positions[:3], records=fragment.records[:3]), version)

    monkeypatch.setattr(Request, "write", lose_the_rest)
    monkeypatch.setattr("router.fleet.dispatch.DELIVERY_TIMEOUT_S", 0.2)
    assert served.client.generate(PROMPT, SEEDED).choices[0].token_ids.tolist() == tokens[: SEEDED.max_tokens]
    assert resumed == list(range(len(PROMPT) + 3, len(PROMPT) + SEEDED.max_tokens))


def test_a_canvas_that_is_not_finite_fails_its_request_only(served, monkeypatch):
    begin = Denoiser.begin

    def poisoned(self, job, choice, start):
        canvas = begin(self, job, choice, start)
        canvas.soft_embeddings[2] = torch.nan if job.sampling.seed == 13 else 0
        return canvas

    monkeypatch.setattr(Denoiser, "begin", poisoned)
    with ThreadPoolExecutor() as threads:
        healthy = threads.submit(served.client.generate, PROMPT, SEEDED)
        with pytest.raises(SplitfillError, match="NaN"):
            served.client.generate(PROMPT, replace(SEEDED, seed=13))
    denoising.assert_choices_match(healthy.result(), served.model, SEEDED)


@pytest.mark.slow
def test_retraction_and_failover_repeat_nothing(tiny):
    """The decode pool holds two of the requests at their full length."""
    has_output, sampling = threading.Event(), replace(SEEDED, max_tokens=90)
    prompts = [oracle.random_prompt(length, 2) for length in (20, 31, 32, 5)]

    def updates(prompt):
        for update in cluster.client.stream(prompt, sampling, prompt_scores=SCORES, output_scores=SCORES):
            if update.choices:
                has_output.set()
            yield update

    with processes(tiny("diffusion"), kv_tokens=256) as cluster, ThreadPoolExecutor(len(prompts)) as threads:
        alone = [joined(updates(prompt)) for prompt in prompts]
        tokens, _ = denoising.denoised(cluster.model, tuple(prompts[0]), sampling.seed, 0, sampling.max_tokens)
        assert alone[0][0][0] == tokens[: sampling.max_tokens]
        (pid,) = cluster.workers("decode")[0]["pids"]
        has_output.clear()
        runs = [threads.submit(joined, updates(prompt)) for prompt in prompts]
        assert has_output.wait(60)
        os.kill(pid, signal.SIGKILL)
        for run, expected in zip(runs, alone, strict=True):
            assert_same(run.result(), expected)
        cluster.wait_until_idle()
        assert cluster.status()["worker_losses"] == 1 and cluster.status()["retractions"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", 0),
        ("top_k", 5),
        ("top_p", 0.9),
        ("min_p", 0.1),
        ("repetition_penalty", 1.1),
        ("presence_penalty", 0.5),
        ("frequency_penalty", 0.5),
        ("min_tokens", 1),
        ("logit_bias", {"3": 1}),
    ],
)
def test_an_option_without_a_meaning_is_refused_when_tokens_are_wanted(served, name, value):
    assert refusal(served.complete(prompt=PROMPT, max_tokens=2, **{name: value})).startswith(f"{name} has no meaning")
    if name != "min_tokens":
        ok(served.complete(prompt=PROMPT, max_tokens=0, echo=True, logprobs=1, **{name: value}))


@pytest.mark.parametrize("constraint", [{"regex": "a"}, {"allowed_token_ids": [3]}, {"bad_words": ["a"]}])
def test_a_constraint_is_refused(served, constraint):
    with pytest.raises(InvalidRequestError, match="denoises whole blocks"):
        served.client.generate(PROMPT, Sampling(max_tokens=2, **constraint))


def test_options_that_do_nothing_are_taken_and_sampled_scores_are_not(served):
    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "presence_penalty": 0, "logit_bias": {}}
    assert (
        ok(served.complete(prompt=PROMPT, max_tokens=2, ignore_eos=True, **neutral))["usage"]["completion_tokens"] == 2
    )
    with pytest.raises(InvalidRequestError, match="as sampled has no meaning"):
        served.client.generate(PROMPT, SEEDED, output_scores=ScoreOptions(mode="sampled"))


def test_workers_with_other_schedules_are_not_paired(tiny, tmp_path):
    models = tiny("diffusion"), edited(tiny("diffusion"), tmp_path, "generation_config.json", t_min=0.3)
    assert "denoising.t_min" in first_difference(*(Checkpoint(Settings(model)).fingerprint() for model in models))
