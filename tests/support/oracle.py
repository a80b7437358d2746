"""The right answers: one plain float32 forward pass in transformers."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.checkpoints import VOCAB_SIZE, auto_class

TOLERANCE = 1e-3


@cache
def reference_model(model):
    """`model` is a checkpoint, or the folder of an adapter, which PEFT puts on the checkpoint that it names."""
    if Path(model, "adapter_config.json").exists():
        import peft  # late, since it takes seconds

        base = reference_model.__wrapped__(peft.PeftConfig.from_pretrained(model).base_model_name_or_path)
        return peft.PeftModel.from_pretrained(base, model).eval()
    kind = transformers.AutoConfig.from_pretrained(model).model_type
    if kind == "diffusion_gemma":
        return transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(model, dtype=torch.float32).eval()
    # The default, torch's fused attention, leaves out the soft cap.
    attention = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    return auto_class(kind).from_pretrained(model, dtype=torch.float32, **attention).eval()


@torch.no_grad()
def logits(model, tokens):
    """Row i predicts position i + 1."""
    reference, ids = reference_model(model), torch.tensor([[int(token) for token in tokens]])
    if reference.config.model_type != "diffusion_gemma":
        return reference(ids).logits[0]
    cap = reference.final_logit_softcapping
    return cap * torch.tanh(reference.lm_head(reference.model.encoder(ids).last_hidden_state[0]) / cap)


@torch.no_grad()
def greedy(model, prompt, count):
    tokens = [int(token) for token in prompt]
    for _ in range(count):
        tokens.append(int(logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def random_prompt(length, seed, vocab_size=VOCAB_SIZE):
    return np.random.default_rng([length, seed]).integers(1, vocab_size, length).tolist()


def assert_scores_match(scores, model, sequence, temperature=1.0, named_ids=None):
    """Position by position, every column that `scores` has. `sequence` ends where the scores do."""
    sequence = [int(token) for token in sequence]
    assert scores.token_ids.tolist() == sequence[scores.start :]
    skip = int(scores.start == 0)
    if skip:
        assert np.isnan(scores.logprobs[0])
    first = scores.start + skip
    expected = (logits(model, sequence) / temperature).log_softmax(-1).numpy()[first - 1 : -1]
    own = expected[np.arange(len(expected)), sequence[first:]]

    def close(column, wanted):
        np.testing.assert_allclose(column[skip:], wanted, atol=TOLERANCE, rtol=0, equal_nan=False)

    close(scores.logprobs, own)
    if scores.top_ids is not None:
        close(scores.top_logprobs, -np.sort(-expected, axis=1)[:, : scores.top_ids.shape[1]])
        close(scores.top_logprobs, np.take_along_axis(expected, scores.top_ids[skip:], axis=1))
    if scores.ranks is not None:  # a near tie may fall either way
        assert ((expected > own[:, None] + TOLERANCE).sum(1) < scores.ranks[skip:]).all()
        assert ((expected >= own[:, None] - TOLERANCE).sum(1) >= scores.ranks[skip:]).all()
    if scores.entropies is not None:
        close(scores.entropies, -(np.exp(expected) * expected).sum(1))
    if named_ids is not None:
        ids = np.broadcast_to(named_ids, scores.named_logprobs.shape)[skip:]
        close(scores.named_logprobs, np.where(ids < 0, -np.inf, np.take_along_axis(expected, ids, axis=1)))


def assert_generation_matches(generation, model):
    """All scores of a generation, whichever tokens it drew."""
    prompt = generation.prompt_token_ids.tolist()
    if generation.prompt_scores is not None:
        assert_scores_match(generation.prompt_scores, model, prompt)
    for choice in generation.choices:
        if choice.scores is not None:
            assert_scores_match(choice.scores, model, prompt + choice.token_ids.tolist())


def assert_greedy(generation, model, count):
    """Each token is the best after those before it, and all scores are right."""
    prompt, tokens = generation.prompt_token_ids.tolist(), generation.choices[0].token_ids.tolist()
    assert len(tokens) == count
    assert tokens == logits(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert_generation_matches(generation, model)
