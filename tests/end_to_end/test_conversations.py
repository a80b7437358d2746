"""Decode's cache: a turn ships only what is new, and has the bits that a server without a cache gives."""

import pytest

from common.cache.state import RECURRENT, WHOLE
from splitfill import Sampling, ScoreOptions
from tests.support import oracle
from tests.support.bits import generation_bits
from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import in_process
from tests.support.engines import decode_parts

SCORED = {"prompt_scores": ScoreOptions(top_k=2), "output_scores": ScoreOptions(top_k=2)}
QUESTION, ANSWER = 7, 6


def transfer(cluster, call):
    """What the call returns, and the bytes of KV that it shipped and saved."""
    cluster.wait_until_idle()
    before = cluster.status()
    result = call()
    cluster.wait_until_idle()
    after = cluster.status()
    return result, *(after[name] - before[name] for name in ("kv_transfer_bytes", "kv_saved_bytes"))


def converse(cluster, answer=ANSWER, turns=10):
    """Two conversations take turns. Each goes on from the last of its choices, and not every turn scores its prompt."""
    histories, log = [oracle.random_prompt(33, 100 + seed) for seed in range(2)], []
    for turn in range(turns):
        for seed, history in enumerate(histories):
            history += oracle.random_prompt(QUESTION, 2 * turn + seed)
            sampling = Sampling(max_tokens=answer, n=1 + turn % 3, seed=turn, ignore_eos=True)
            scores = SCORED if turn % 2 else {"output_scores": SCORED["output_scores"]}
            log.append(transfer(cluster, lambda: cluster.client.generate(history, sampling, **scores)))  # noqa: B023
            history += log[-1][0].choices[-1].token_ids.tolist()
    return zip(*log, strict=True)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"decode": 2}),
        ("llama", {"cp": 2, "decode_ranks": 2, "overlap": True}),
        ("gemma3", {"cp": 2, "decode_ranks": 2}),
        ("qwen3.5", {"cp": 2, "decode_ranks": 2, "overlap": True}),
    ],
)
def test_each_of_ten_turns_ships_only_its_new_tokens(tiny, family, layout):
    with in_process(tiny(family), chunk_tokens=24, **layout) as cluster:
        warm, shipped, saved = converse(cluster)
        assert all(worker["kv_pages_cached"] for worker in cluster.workers("decode"))
    with in_process(tiny(family), prefix_cache=False) as cluster:
        cold, everything, _ = converse(cluster)
    assert list(map(generation_bits, warm)) == list(map(generation_bits, cold))
    oracle.assert_generation_matches(warm[-1], tiny(family))

    state = decode_parts(tiny(family)).traits.layout
    windows = sum((window - 1) * state.window_bytes(window) for window in state.windows[1:])
    fixed = windows + state.recurrent_heads * state.window_bytes(RECURRENT)
    # No step has run on the last token of an answer.
    assert set(shipped[2:]) == {(1 + QUESTION) * state.window_bytes(WHOLE) + fixed}
    assert tuple(map(sum, zip(shipped, saved, strict=True))) == everything


def test_a_diffusion_model_is_shipped_its_last_block_again(tiny):
    traits = decode_parts(tiny("diffusion")).traits
    block, token_bytes = traits.block_tokens, traits.layout.window_bytes(WHOLE)
    with in_process(tiny("diffusion"), cp=2) as cluster:
        warm, _, saved = converse(cluster, answer=2 * block, turns=3)
    with in_process(tiny("diffusion"), prefix_cache=False) as cluster:
        cold, _, _ = converse(cluster, answer=2 * block, turns=3)
    assert list(map(generation_bits, warm)) == list(map(generation_bits, cold))
    assert saved[-1] == (warm[-1].usage.prompt_tokens - QUESTION - block) * token_bytes


def test_a_repeat_ships_nothing_until_a_flush_or_under_another_salt(cluster):
    prompt, sampling = oracle.random_prompt(45, 300), Sampling(max_tokens=9, n=3, seed=1, ignore_eos=True)
    whole = len(prompt) * cluster.workers("decode")[0]["kv_bytes_per_token"]

    def run(salt):
        return transfer(cluster, lambda: cluster.client.generate(prompt, sampling, cache_salt=salt, **SCORED))

    runs = [run("a"), run("a"), run("b")]
    cluster.client.flush_cache()
    runs.append(run("a"))
    assert [each[1:] for each in runs] == [(whole, 0), (0, whole), (whole, 0), (whole, 0)]
    assert all(generation_bits(each[0]) == generation_bits(runs[0][0]) for each in runs)


def test_the_answer_of_a_stream_that_was_closed_is_kept(cluster):
    prompt, sampling = oracle.random_prompt(20, 301), Sampling(max_tokens=400, seed=1, ignore_eos=True)
    stream, turn = cluster.client.stream(prompt, sampling), list(prompt)
    while len(turn) < 40:
        turn += [token for choice in next(stream).choices for token in choice.token_ids.tolist()]
    stream.close()
    cluster.wait_until_idle()
    sampling = Sampling(max_tokens=5, ignore_eos=True)
    generation, shipped, _ = transfer(cluster, lambda: cluster.client.generate([*turn[:39], 5], sampling, **SCORED))
    assert shipped <= cluster.workers("decode")[0]["kv_bytes_per_token"]
    oracle.assert_generation_matches(generation, cluster.model)


def test_after_an_update_nothing_comes_from_the_old_weights(tiny, tmp_path):
    newer, prompt = write_checkpoint(tmp_path, "llama", seed=1), oracle.random_prompt(40, 302)
    sampling = Sampling(max_tokens=9, seed=1, ignore_eos=True)
    with in_process(tiny("llama"), allow_updates=True) as cluster:
        prompt += cluster.client.generate(prompt, sampling).choices[0].token_ids.tolist()
        cluster.client.update_weights(oracle.reference_model(newer).named_parameters(), version="2")
        generation, _, saved = transfer(cluster, lambda: cluster.client.generate(prompt, sampling, **SCORED))
    assert not saved
    oracle.assert_generation_matches(generation, newer)
