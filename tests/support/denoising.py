"""The right answers for a block-diffusion model: transformers' own `generate`, given the server's noise."""

from functools import cache
from unittest import mock

import numpy as np
import torch
from transformers.models.diffusion_gemma.generation_diffusion_gemma import EntropyBoundSampler

from common.checkpoint.denoising import noise
from common.engine.backends.device import Device
from common.engine.backends.reference.logits import LogitOps
from tests.support import oracle
from tests.support.checkpoints import CANVAS, VOCAB_SIZE


@cache
def denoised(model, prompt, seed, choice, count):
    """The tokens of whole blocks, and for each block the logits of each of its steps."""
    reference, blocks = oracle.reference_model(model), []

    def noise_of(step):
        start = len(prompt) + (len(blocks) - 1) * CANVAS
        return noise(seed, choice, range(start, start + CANVAS), step, VOCAB_SIZE)

    def random_canvas(*_, **__):
        return torch.from_numpy(noise_of(len(blocks[-1])).tokens)[None]

    def draw(probabilities, num_samples):
        gumbel = LogitOps(Device()).gumbel(noise_of(len(blocks[-1]) - 1).keys, VOCAB_SIZE)
        return (probabilities.log() + gumbel).argmax(1, keepdim=True)

    def recorded(**inputs):
        output = type(reference).forward(reference, **inputs)
        blocks[-1].append(output.logits[0])
        return output

    with (
        reference.model.encoder.register_forward_hook(lambda *_: blocks.append([])),
        mock.patch.object(reference, "forward", recorded),
        mock.patch.object(EntropyBoundSampler, "initialize_canvas", random_canvas),
        mock.patch("torch.multinomial", draw),
    ):
        sequence = reference.generate(torch.tensor([prompt]), max_new_tokens=count).sequences[0]
    return sequence[len(prompt) :].tolist(), blocks


def assert_choices_match(generation, model, sampling, named_ids=None, temperature=1.0):
    """Each choice's tokens, and its scores: those of the last step of each block."""
    prompt, count = tuple(generation.prompt_token_ids.tolist()), sampling.max_tokens
    assert len(generation.choices) == (sampling.n or 1)
    for index, choice in enumerate(generation.choices):
        tokens, blocks = denoised(model, prompt, sampling.seed, index, count)
        assert choice.token_ids.tolist() == tokens[:count]
        if (scores := choice.scores) is None:
            continue
        expected = (torch.cat([steps[-1] for steps in blocks])[:count] / temperature).log_softmax(1).numpy()
        columns = [(scores.logprobs, expected.max(1))]
        if scores.top_ids is not None:
            columns.append((scores.top_logprobs, -np.sort(-expected)[:, : scores.top_ids.shape[1]]))
            columns.append((scores.top_logprobs, np.take_along_axis(expected, scores.top_ids, axis=1)))
        if scores.entropies is not None:
            columns.append((scores.entropies, -(np.exp(expected) * expected).sum(1)))
        if named_ids is not None:
            columns.append((scores.named_logprobs, expected[:, named_ids]))
        for got, wanted in columns:
            np.testing.assert_allclose(got, wanted, atol=oracle.TOLERANCE, rtol=0, equal_nan=False)
