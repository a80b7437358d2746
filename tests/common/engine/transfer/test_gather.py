"""Gathering as it runs over NCCL, with gloo in its place."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from common.cache.pages import Shard
from common.cache.state import WHOLE, LayerState, StateLayout, TokenTensor
from common.engine.backends.device import Device
from common.engine.batch import SequenceRows
from common.engine.pool import KvPool
from common.engine.transfer.gather import GatheredPages
from common.group import rendezvous
from common.group.collectives import Collectives
from splitfill import ScoreOptions
from tests.support import oracle
from tests.support.clusters import in_process


def test_settled_pages_are_gathered_a_layer_ahead_and_written_ones_never():
    pool = KvPool(
        StateLayout([LayerState((TokenTensor("kv", (4,), "float32"),))] * 2), {WHOLE: 6}, 2, torch.device("cpu")
    )
    for layer in range(2):
        pool.paged(layer)[:] = 10 * layer + torch.arange(6)[:, None, None]
    started = []

    def start_gather(own):
        started.append(own[:, 0, 0].tolist())
        return lambda: torch.stack([own, -own])

    peers = SimpleNamespace(shard=Shard(0, 2), overlaps=True, start_gather=start_gather)
    # Pages hold 4 positions. The first sequence writes to page 1, which the second only reads.
    sequences = [SequenceRows(range(6, 9, 2), 9, [5, 1, 3], 6), SequenceRows(range(8, 9, 2), 9, [5, 1, 0, 2], 8)]
    gathered = GatheredPages(sequences, pool, Device(), peers)
    assert started == [[5]]
    gathered.layer(0)
    assert started == [[5], [1, 3, 0], [15]]
    pages = gathered.layer(1)[:, 0].view(-1, 4)
    assert started == [[5], [1, 3, 0], [15], [11, 13, 10]]
    assert pages[gathered.sequences[1].pages].tolist() == [[page, -page] * 2 for page in (15, 11, 10)]
    for _ in range(2):  # as layers that share its KV do
        assert gathered.layer(0)[::4, 0].tolist() == [5, 1, 3, 0]
    assert started[4:] == [[5], [1, 3, 0]]


@pytest.mark.parametrize(("family", "cp"), [("qwen2", 2), ("qwen2", 3), ("gemma4", 3)])
def test_gathering_ahead_matches_transformers(tiny, monkeypatch, family, cp):
    def overlapping(store, shard, nccl):
        peers = Collectives(store, shard, nccl)
        peers.overlaps = True
        return peers

    monkeypatch.setattr(rendezvous, "Collectives", overlapping)
    shared = oracle.random_prompt(110, 0)
    prompts = [shared + oracle.random_prompt(length, 1) for length in (1, 40, 75)] + [[5, 6]]
    with in_process(tiny(family), cp=cp, chunk_tokens=31, overlap=True, decode=0) as cluster:
        for prompt, scores in zip(prompts, cluster.client.score_batch(prompts, ScoreOptions(top_k=2)), strict=True):
            oracle.assert_scores_match(scores, cluster.model, prompt)


@pytest.mark.parametrize(("cards", "nccl"), [("abc", True), ("aba", False), (["", "", ""], False), (["a", ""], False)])
def test_nccl_is_chosen_only_with_a_card_for_each_rank(monkeypatch, cards, nccl):
    monkeypatch.setattr(
        rendezvous, "Collectives", lambda store, shard, nccl: SimpleNamespace(nccl=nccl, overlaps=False)
    )
    store = dist.HashStore()
    for rank in range(1, len(cards)):
        store.set(f"card of {rank}", cards[rank])
    assert rendezvous.meet(store, Shard(0, len(cards)), torch.device("cpu"), cards[0]).nccl is nccl
