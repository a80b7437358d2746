"""Links that fill up, and the schedulers that wait for them."""

import pytest
import transformers

from common.net import links
from splitfill import Client, Sampling, ScoreOptions
from tests.support import oracle
from tests.support.clusters import in_process


def test_a_step_that_congests_an_idle_link_holds_up_no_later_prompt(tmp_path):
    """A token has 128 KiB of KV, so one step of 512 puts 64 MiB on the link."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 333, "max_position_embeddings": 1024}
    transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=64, head_dim=128, **sizes).save_pretrained(
        tmp_path
    )
    flags = {"random_weights": True, "kv_tokens": 1024}
    with in_process(str(tmp_path), **flags) as cluster, Client(cluster.grpc_address, timeout=30) as client:
        for length in (3, 512, 8):  # the first opens the link
            generation = client.generate(oracle.random_prompt(length, 0), Sampling(max_tokens=4, ignore_eos=True))
            assert len(generation.choices[0].token_ids) == 4


@pytest.mark.parametrize("cp", [1, 2])
def test_every_message_may_congest_its_link(tiny, monkeypatch, cp):
    monkeypatch.setattr(links, "CONGESTION_BYTES", 1)
    prompts, scores = [oracle.random_prompt(length, 0) for length in (70, 3, 40)], ScoreOptions(top_k=2)
    with (
        in_process(tiny("llama"), cp=cp, chunk_tokens=16) as cluster,
        Client(cluster.grpc_address, timeout=30) as client,
    ):
        for max_tokens in (0, 9):
            sampling = Sampling(max_tokens=max_tokens, ignore_eos=True)
            for generation in client.generate_batch(prompts, sampling, prompt_scores=scores, output_scores=scores):
                assert len(generation.choices[0].token_ids) == max_tokens
                oracle.assert_generation_matches(generation, cluster.model)
