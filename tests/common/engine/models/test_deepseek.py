"""Latent attention, sparse and dense: what is stored, and what a step may hold."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from common.engine.batch import SequenceRows
from splitfill import Sampling, ScoreOptions
from tests.support import oracle
from tests.support.checkpoints import edited
from tests.support.clusters import in_process
from tests.support.engines import poison, prefill_parts

GREEDY = Sampling(max_tokens=24, temperature=0, ignore_eos=True)
PROMPTS = [oracle.random_prompt(length, 4) for length in (90, 2)]


def check_continuations(cluster):
    scores = ScoreOptions(top_k=2)
    generations = cluster.client.generate_batch(PROMPTS, GREEDY, prompt_scores=scores, output_scores=scores)
    for generation in generations:
        oracle.assert_greedy(generation, cluster.model, GREEDY.max_tokens)
    return generations


def test_fp8_index_keys_match_transformers_with_its_keys_rounded(tiny, monkeypatch):
    model, prepare = tiny("deepseek"), modeling_deepseek_v32.prepare_indexer_keys
    exact = oracle.logits(model, PROMPTS[0])

    def rounded(keys, *others, **named):
        scales = keys.abs().amax(-1, keepdim=True) / 448
        return prepare((keys / scales).to(torch.float8_e4m3fn).float() * scales, *others, **named)

    monkeypatch.setattr(modeling_deepseek_v32, "prepare_indexer_keys", rounded)
    assert (oracle.logits(model, PROMPTS[0]) - exact).abs().max() > 0.01
    with in_process(model, cp=3, chunk_tokens=32, indexer_dtype="fp8") as cluster:
        check_continuations(cluster)
        assert check_continuations(cluster)[0].usage.cached_tokens == len(PROMPTS[0])


@pytest.mark.parametrize(("indexer_dtype", "key_bytes"), [("auto", 16 * 4), ("fp8", 16 + 16)])
def test_a_token_stores_its_latent_and_its_index_key_only(tiny, indexer_dtype, key_bytes):
    identity = prefill_parts(tiny("deepseek"), indexer_dtype=indexer_dtype).identity
    assert identity.kv_bytes_per_token == 2 * ((32 + 8) * 4 + key_bytes)
    assert ("index_scale" in identity.fingerprint["kv_layout"]) == (indexer_dtype == "fp8")


def test_a_layer_that_reuses_a_selection_stores_no_index_key(tiny):
    assert prefill_parts(tiny("glm")).identity.kv_bytes_per_token == 4 * (32 + 8) * 4 + 2 * 16 * 4


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(
    ("family", "widest"),
    [("deepseek", 32 * 16), ("deepseek-v3", 2 * 96)],
    ids=["the indexer's queries", "the MLP's gate and up"],
)
@torch.inference_mode()
def test_an_unchunked_prompt_needs_no_tokens_by_tokens_buffer(tiny, tmp_path, family, widest):
    length = 2048
    model = edited(
        tiny(family),
        tmp_path,
        max_position_embeddings=length,
        num_hidden_layers=1,
        mlp_layer_types=None,
        layer_types=None,
    )
    engine = prefill_parts(model).engine
    poison(engine.pool)
    with LargestTensor() as largest:
        hidden = engine.forward([SequenceRows(range(length), length, range(1, 129))], torch.arange(length) % 300)
    assert hidden.isfinite().all()
    assert largest.elements == length * widest
