"""Seeded requests with penalties and a stop string, and how to tell that two runs of one agree."""

import numpy as np

from splitfill import Sampling, ScoreOptions
from tests.support import oracle


class SeededRequest:
    def __init__(self, seed, max_tokens, stop=()):
        self.prompt = oracle.random_prompt(20 + seed % 90, seed)
        penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.1}
        self.sampling = Sampling(
            max_tokens=max_tokens, seed=seed, n=1 + seed % 2, ignore_eos=True, stop=stop, **penalties
        )

    def stream(self, client):
        scores = ScoreOptions(top_k=2)
        return client.stream(self.prompt, self.sampling, prompt_scores=scores, output_scores=scores)

    def run(self, client):
        return joined(self.stream(client))


def joined(updates):
    """By choice, and "prompt": the tokens, their scores and the text."""
    pieces = {}
    for update in updates:
        if update.prompt_scores is not None:
            pieces.setdefault("prompt", []).append((update.prompt_scores, ""))
        for choice in update.choices:
            pieces.setdefault(choice.index, []).append((choice.scores, choice.text + (choice.finish_reason or "")))
    return {
        key: (
            [token for scores, _ in parts for token in scores.token_ids.tolist()],
            np.concatenate([np.column_stack([scores.logprobs, scores.top_logprobs]) for scores, _ in parts]),
            "".join(text for _, text in parts),
        )
        for key, parts in pieces.items()
    }


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for key, (tokens, scores, text) in expected.items():
        assert (got[key][0], got[key][2]) == (tokens, text)
        assert got[key][1].view(np.int32).tolist() == scores.view(np.int32).tolist()
