"""The cache of built kernels, with a source that builds at once."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common.engine.backends import cpu
from common.engine.backends.cpu import compiler
from splitfill import Sampling, ScoreOptions
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.clusters import in_process
from tests.support.engines import logits_of, prefill_parts

build = compiler.native_library.__wrapped__


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts the builds."""
    source, wrapper, log = tmp_path / "answer.c", tmp_path / "cc", tmp_path / "log"
    source.write_text("int answer(void) { return 42; }")
    wrapper.write_text(f'#!/bin/sh\ncase "$*" in *answer.c*) echo >>{log}; sleep 0.3;; esac\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setattr(compiler, "_SOURCES", [source])
    monkeypatch.setenv("CC", str(wrapper))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: len(log.read_text())


def test_workers_that_start_together_share_one_build(builds):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: build().answer(), range(4))) == [42] * 4
    assert builds() == 1


@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_a_library_that_was_cut_short_is_built_again(builds, tmp_path, kept_bytes):
    build()
    (library,) = tmp_path.glob("splitfill/*.so")
    whole = library.read_bytes()
    library.unlink()  # this process has it mapped
    library.write_bytes(whole[:kept_bytes])
    assert build().answer() == build().answer() == 42 and builds() == 2
    assert library.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(builds, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert build().answer() == 42


def test_a_failed_build_names_its_cause(builds, tmp_path, monkeypatch):
    (tmp_path / "answer.c").write_text("#error the disk is full")
    with pytest.raises(compiler.BuildError, match=r"(?s)failed: .*the disk is full"):
        build()
    monkeypatch.setattr(compiler, "_run", lambda _, run=compiler._run: run(["sleep", "5"]))
    monkeypatch.setattr(compiler, "_TIMEOUT_S", 0.1)
    with pytest.raises(compiler.BuildError, match="did not finish in"):
        build()


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu, "native_library", build)


def test_without_a_compiler_the_reference_serves_and_says_what_is_lost(tiny, no_compiler, caplog):
    with in_process(tiny("gemma3"), cp=2, chunk_tokens=32) as cluster:
        scores, sampling = ScoreOptions(top_k=2, rank=True, entropy=True), Sampling(max_tokens=5, ignore_eos=True)
        generation = cluster.client.generate(
            oracle.random_prompt(70, 0), sampling, prompt_scores=scores, output_scores=scores
        )
    oracle.assert_generation_matches(generation, tiny("gemma3"))
    assert "do not give the same bits" in caplog.text and "Install gcc" in caplog.text
    with pytest.raises(StartupError, match=r"--same-bits needs .* Install gcc"):
        prefill_parts(tiny("llama"), same_bits=True)


@pytest.mark.parametrize("family", ["qwen2", "qwen3-moe", "gemma2", "gpt2", "deepseek", "diffusion"])
def test_the_reference_matches_transformers(tiny, no_compiler, family):
    prompt = oracle.random_prompt(60, 0)
    ours = logits_of(prefill_parts(tiny(family)).engine, prompt)
    torch.testing.assert_close(ours, oracle.logits(tiny(family), prompt), atol=oracle.TOLERANCE, rtol=0)
