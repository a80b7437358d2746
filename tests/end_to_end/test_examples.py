"""Each script in examples/, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

from tests.support import oracle

CHECKOUT = Path(__file__).parents[2]


def run(script, *arguments):
    command, environment = [sys.executable, CHECKOUT / "examples" / script, *arguments], {"PYTHONPATH": str(CHECKOUT)}
    return subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def encoder(model):
    return transformers.AutoTokenizer.from_pretrained(model).encode


def test_demo(tiny):
    assert "Perplexity" in run("demo.py", tiny("llama"))


def test_rerank(cluster):
    ranked = [line.split("  ", 1) for line in run("rerank.py", cluster.grpc_address).splitlines()]
    assert len(ranked) == 3 and ranked == sorted(ranked, key=lambda line: line[0], reverse=True)
    for relevance, passage in ranked:
        [alone] = cluster.client.rerank("At what temperature does water boil?", [passage])
        assert relevance == f"{alone.relevance_score:.4f}"


def test_distill(cluster, tmp_path):
    run("distill.py", tmp_path / "targets.npz", cluster.grpc_address)
    saved, tokens = np.load(tmp_path / "targets.npz"), encoder(cluster.model)("Water boils at 100 degrees Celsius.")
    second = slice(saved["lengths"][0], None)
    assert saved["token_ids"][second].tolist() == tokens[1:]
    expected = (oracle.logits(cluster.model, tokens[:-1]) / 2).log_softmax(-1).numpy()
    at_top_ids = np.take_along_axis(expected, saved["top_ids"][second], axis=1)
    for values in (at_top_ids, -np.sort(-expected)[:, :32]):
        np.testing.assert_allclose(saved["top_logprobs"][second], values, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.slow
def test_grpo(tiny):
    steps = [line.split() for line in run("grpo.py", tiny("llama"), "3").splitlines() if line.startswith("step")]
    assert [step[1] for step in steps] == ["1", "2", "3"]
    assert all(float(step[-1]) <= oracle.TOLERANCE for step in steps)
    assert any(float(step[3]) for step in steps)  # without a reward, the weights would not have changed


def test_grpc_from_proto(cluster):
    tokens = encoder(cluster.model)("the lazy dog 東京")
    lines = run("grpc_from_proto.py", "the lazy dog 東京", cluster.grpc_address).splitlines()
    expected = oracle.logits(cluster.model, tokens[:-1]).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose([float(line.split()[0]) for line in lines[1:]], expected, atol=oracle.TOLERANCE, rtol=0)
