"""A decode worker as a group, whose plans reach every rank."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from common.engine.layers.mlp import GatedMlp
from decode_worker import service
from decode_worker.rank import DecodeRank
from splitfill import Sampling, ScoreOptions
from splitfill.settings import Assignment
from tests.support import oracle
from tests.support.bits import generation_bits
from tests.support.clusters import Services, in_process


@pytest.mark.parametrize("family", ["gemma3", "deepseek", "diffusion"])
def test_a_rank_without_rows_joins_every_collective_of_the_model(tiny, monkeypatch, family):
    """Here every MLP gathers the number of rows from all ranks, as one with sharded weights would gather rows."""
    prompts, sampling = (
        [oracle.random_prompt(n, 0) for n in (3, 30)],
        Sampling(max_tokens=12, n=2, seed=1, ignore_eos=True),
    )
    with in_process(tiny(family)) as cluster:
        alone = cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions())
    gathered = []

    def start(rank, peers):
        def gather(_, inputs):
            gathered.append(peers.all_gather(torch.tensor([len(inputs[0])])).flatten().tolist())

        for module in rank._engine.model.modules():
            if isinstance(module, GatedMlp):
                module.register_forward_pre_hook(gather)

    monkeypatch.setattr(DecodeRank, "start", start)
    with Services() as services:
        settings, prefill, decode = (
            services.settings(tiny(family), overlap=True),
            services.address(),
            services.address(),
        )
        group = SimpleNamespace(serve=partial(service.serve, ranks=2))
        started = [services.start(group, Assignment(settings, decode, rank)) for rank in range(2)]
        services.wait_until_ready(
            started + services.prefill(settings, prefill) + services.router(settings, [prefill], [decode])
        )
        cluster = services.handle(settings)
        together = cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions())
        cluster.wait_until_idle()
        assert len(cluster.workers("decode")[0]["pids"]) == 2
    assert list(map(generation_bits, together)) == list(map(generation_bits, alone))
    assert len(gathered) > 2 * 11 and all(leader > 0 == follower for leader, follower in gathered)
