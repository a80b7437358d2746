"""--dtype bfloat16 on the CPU. Where the processor lacks the instructions, plain C stands in for them."""

import re
from pathlib import Path

import pytest
import torch

from common.engine.backends import choice, cpu
from common.engine.backends.cpu.compiler import BuildError, native_library
from common.engine.backends.cpu.kernels import Kernels
from splitfill import Sampling, ScoreOptions
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.adapters import write_adapter
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.clusters import in_process
from tests.support.engines import logits_of, prefill_parts

TOKENS = oracle.random_prompt(100, 0)


@pytest.fixture
def on_any_processor(monkeypatch):
    monkeypatch.setattr(choice, "bfloat16_backend", lambda: cpu.native_backend(native_library(), torch.bfloat16))


@torch.no_grad()
def assert_as_near_as_transformers(logprobs, model, tokens):
    """Of the last rows, and at a typical one, since a swapped expert makes an outlier. Float32 would be far nearer."""
    exact = oracle.logits(model, tokens).log_softmax(1)
    rounded = oracle.reference_model.__wrapped__(model).bfloat16()(torch.tensor([tokens])).logits[0]
    ours, theirs = (
        (each - exact[-len(each) :]).abs().mean(1).median() for each in (logprobs, rounded.float().log_softmax(1))
    )
    assert theirs / 50 < ours <= theirs


def test_it_starts_only_with_the_instructions(tiny):
    if not Kernels(native_library()).has_bfloat16:
        with pytest.raises(StartupError, match="neither AMX nor AVX512_BF16"):
            prefill_parts(tiny("llama"), dtype="bfloat16")
        return
    assert re.search("amx_bf16|avx512_bf16", Path("/proc/cpuinfo").read_text())
    assert prefill_parts(tiny("llama"), dtype="bfloat16").engine.backend.ops.gemm.dtype == torch.bfloat16


def test_it_is_refused_without_a_compiler(tiny, monkeypatch):
    def fail():
        raise BuildError("Install gcc.")

    monkeypatch.setattr(cpu, "native_library", fail)
    with pytest.raises(StartupError, match=r"bfloat16 needs Splitfill's own CPU kernels\. Install gcc"):
        prefill_parts(tiny("llama"), dtype="bfloat16")


@pytest.mark.parametrize(
    ("family", "flags"),
    [(family, {}) for family in ("llama-biased", "gpt2", "gpt-oss", "deepseek", "qwen3-next")]
    + [("qwen3-moe", {"model_impl": "transformers"})],
)
def test_the_error_is_within_that_of_transformers(on_any_processor, tiny, family, flags):
    engine = prefill_parts(tiny(family), dtype="bfloat16", **flags).engine
    assert_as_near_as_transformers(logits_of(engine, TOKENS).log_softmax(1), tiny(family), TOKENS)


def test_a_quantised_model(on_any_processor, twins):
    quantised, plain = twins("llama", "ct int4")
    engine = prefill_parts(quantised, dtype="bfloat16").engine
    assert_as_near_as_transformers(logits_of(engine, TOKENS).log_softmax(1), plain, TOKENS)


def test_a_cluster_decodes_and_takes_updates_and_adapters(on_any_processor, tiny, tmp_path):
    model, old = tiny("llama"), write_checkpoint(tmp_path / "old", "llama", seed=1)
    adapter = write_adapter(tmp_path / "adapter", model)
    sampling, every_id = Sampling(max_tokens=40, seed=0, ignore_eos=True), ScoreOptions(named_ids=range(VOCAB_SIZE))
    with in_process(old, dtype="bfloat16", allow_updates=True) as cluster:
        assert cluster.http.get("/server_info").json()["dtype"] == "bfloat16"
        cluster.client.update_weights(oracle.reference_model(model).named_parameters())
        cluster.client.load_adapter("a", adapter)
        for name, expected in (("", model), ("a", adapter)):
            output = cluster.client.generate(TOKENS[:20], sampling, output_scores=every_id, model=name).choices[0]
            sequence = TOKENS[:20] + output.token_ids.tolist()[:-1]
            assert_as_near_as_transformers(torch.tensor(output.scores.named_logprobs), expected, sequence)
