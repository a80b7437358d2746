"""The steps that a card runs before it serves, here on the CPU. They must leave no trace in any result."""

import pytest

from common.engine.sampling.head import Head
from splitfill import Sampling, ScoreOptions
from tests.support import oracle
from tests.support.bits import generation_bits
from tests.support.clusters import in_process

GROUPS = {"cp": 3, "decode_ranks": 2, "shard_weights": True}


@pytest.mark.parametrize(
    ("family", "flags"),
    [("gemma4", {}), ("qwen3.5-moe", GROUPS), ("diffusion", GROUPS), ("deepseek", GROUPS | {"speculate": "mtp"})],
)
def test_a_warm_up_changes_nothing(tiny, with_mtp, monkeypatch, family, flags):
    model, heads, logits = (with_mtp if "speculate" in flags else tiny)(family), set(), Head.logits
    monkeypatch.setattr(Head, "logits", lambda head, hidden: heads.add(head) or logits(head, hidden))
    scores = {"prompt_scores": ScoreOptions(), "output_scores": ScoreOptions(top_k=2)}
    results = []
    for devices in ((), ("cpu",)):
        monkeypatch.setattr("common.group.rank.WARMED_UP_DEVICES", devices)
        heads.clear()
        with in_process(model, **flags) as cluster:
            assert len(heads) == len(devices) * (flags.get("cp", 1) + flags.get("decode_ranks", 1))
            sampling = Sampling(max_tokens=9, seed=1, ignore_eos=True)
            results.append(generation_bits(cluster.client.generate(oracle.random_prompt(21, 0), sampling, **scores)))
    assert results[0] == results[1]
