"""In decode, a layer with a sliding window holds that window and no more."""

import pytest

from common.cache.pages import PageAllocator
from common.cache.state import WHOLE, LayerState, StateLayout, TokenTensor
from common.engine.backends.backend import Limits
from decode_worker import sizing
from splitfill import Sampling, ScoreOptions
from splitfill.settings import Assignment, Settings
from tests.support import denoising, oracle
from tests.support.bits import generation_bits
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.clusters import in_process
from tests.support.engines import REFERENCE, decode_parts, prefill_parts

GIB = 1 << 30


def test_each_layer_takes_its_own_width(tmp_path):
    """The sliding layer has 2 KV heads of 16, and the other has 1 of 64."""
    text = FAMILIES["diffusion"][1]["text_config"] | {"global_head_dim": 64}
    model, prompt = write_checkpoint(tmp_path, "diffusion", text_config=text), oracle.random_prompt(50, 0)
    for parts in (prefill_parts, decode_parts):
        pool = parts(model).engine.pool
        assert [pool.paged(layer)[0, 0].nbytes for layer in range(2)] == [2 * 2 * 16 * 4, 2 * 64 * 4]
    sampling, scores = Sampling(max_tokens=20, seed=1, ignore_eos=True), ScoreOptions()
    with in_process(model, cp=2, chunk_tokens=32) as cluster:
        generation = cluster.client.generate(prompt, sampling, prompt_scores=scores, output_scores=scores)
    oracle.assert_scores_match(generation.prompt_scores, model, prompt)
    denoising.assert_choices_match(generation, model, sampling)


@pytest.mark.parametrize(("family", "window"), [("gemma3", 19), ("mistral", 21)])
def test_a_long_choice_is_sent_and_keeps_only_its_window(tiny, monkeypatch, family, window):
    """The window's pool has 6 pages, which is less than the prompt."""
    sizes, prompt = sizing.pool_tokens, oracle.random_prompt(300, 0)
    monkeypatch.setattr(sizing, "pool_tokens", lambda *given: sizes(*given) | {window: 6 * Limits.page_slots})
    sampling = Sampling(max_tokens=150, seed=1, ignore_eos=True)
    with in_process(tiny(family), cp=2, chunk_tokens=64, overlap=True) as cluster:
        generation = cluster.client.generate(prompt, sampling, output_scores=ScoreOptions(top_k=2))
        metrics, status = cluster.http.get("/metrics").text, cluster.status()
    oracle.assert_generation_matches(generation, tiny(family))
    layout = decode_parts(tiny(family)).traits.layout
    shipped = len(prompt) * layout.window_bytes(WHOLE) + (window - 1) * layout.window_bytes(window)
    assert f"splitfill_kv_transfer_bytes_total {float(shipped)}\n" in metrics and not status["retractions"]


def test_a_full_window_pool_retracts_and_changes_no_bit(tiny, monkeypatch):
    sizes, prompts = sizing.pool_tokens, [oracle.random_prompt(length, 0) for length in (5, 40)]
    monkeypatch.setattr(sizing, "pool_tokens", lambda *given: sizes(*given) | {19: 7 * Limits.page_slots})
    sampling, scores = Sampling(max_tokens=70, n=4, seed=1, ignore_eos=True), ScoreOptions(top_k=2)
    with in_process(tiny("gemma3")) as cluster:
        squeezed = cluster.client.generate_batch(prompts, sampling, output_scores=scores)
        assert cluster.status()["retractions"]
    monkeypatch.undo()
    with in_process(tiny("gemma3")) as cluster:
        roomy = cluster.client.generate_batch(prompts, sampling, output_scores=scores)
    assert list(map(generation_bits, squeezed)) == list(map(generation_bits, roomy))


@pytest.mark.parametrize(
    ("whole_layers", "windowed_layers", "window", "spare_gib", "longest_fits"),
    [(10, 52, 1024, 40, True), (10, 52, 1024, 8, False), (0, 32, 4096, 4, True), (10, 52, 128, 900, True)],
)
def test_by_default_windows_leave_their_memory_to_long_sequences(
    whole_layers, windowed_layers, window, spare_gib, longest_fits
):
    """At 8 KiB for a layer, the whole context of all layers would fit only the last of these."""
    tensors, longest = (TokenTensor("kv", (2, 16, 128), "bfloat16"),), 131072
    layout = StateLayout([LayerState(tensors)] * whole_layers + [LayerState(tensors, window)] * windowed_layers)
    tokens = sizing.pool_tokens(Assignment(Settings("m"), ""), REFERENCE, layout, spare_gib * GIB, longest)
    assert sum(count * layout.window_bytes(own) for own, count in tokens.items()) <= spare_gib * GIB
    assert (tokens[WHOLE] >= longest) == longest_fits
    pages = PageAllocator(0, Limits.page_slots).pages_for(tokens[window])
    assert 1 <= pages / layout.most_pages(window, Limits.page_slots) <= sizing.MAX_CHOICES
