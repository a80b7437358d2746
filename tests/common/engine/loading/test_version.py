"""The weights' version, which the ranks of a group add up from their shares."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.cache.pages import Shard
from common.checkpoint import Checkpoint
from common.engine.loading import version
from common.engine.loading.loader import load_model
from common.engine.loading.stored import StoredTensor
from common.protocol.messages import weight_version
from splitfill import Settings
from tests.support.clusters import in_process
from tests.support.engines import REFERENCE


def version_of(model, ranks):
    checkpoint = Checkpoint(settings := Settings(str(model), shard_weights=True))
    models = [load_model(checkpoint, REFERENCE, settings, Shard(rank, ranks)) for rank in range(ranks)]
    (common,) = {each.version for each in models}
    return weight_version([int(common, 16), *(each.version_share for each in models)])


@pytest.mark.parametrize(
    ("family", "format"),
    [("llama-biased", None), ("qwen3.5-moe", None), ("gemma4-moe", None), ("deepseek", "fp8"), ("gpt-oss", "mxfp4")],
)
def test_it_does_not_depend_on_the_shards_and_covers_every_kind_of_tensor(
    tiny, twins, tmp_path, monkeypatch, family, format
):
    monkeypatch.setattr(version, "_RUN_VALUES", 500)
    model = shutil.copytree(twins(family, format).quantised if format else tiny(family), tmp_path / "model")
    (first,) = {version_of(model, ranks) for ranks in (1, 2, 3, 7)}
    saved, versions = {name: own.clone() for name, own in load_file(model / "model.safetensors").items()}, [first]
    names = [name for name in sorted(saved) if (".mlp." in name or "experts" in name) and "vision" not in name]
    kinds = {".".join(name.split(".")[-2:]): name for name in names}
    for name in [*kinds.values(), next(name for name in saved if "embed_tokens" in name)]:
        saved[name].view(-1)[-1:].view(torch.uint8)[0] ^= 2
        save_file(saved, model / "model.safetensors")
        versions.append(version_of(model, 3))
    assert len(set(versions)) == len(versions) > 4


def test_each_rank_reads_its_part_of_a_tensor_and_no_more(monkeypatch):
    monkeypatch.setattr(version, "_RUN_VALUES", 20)
    values, rows = torch.randn(25, 10), []
    tensor = StoredTensor.whole("t", (25, 10), values.dtype, lambda at: (rows.extend(range(25)[at[0]]), values[at])[1])
    parts = [version.checksum([tensor], Shard(rank, 4)) for rank in range(4)]
    assert rows == list(range(25)) and all(parts)
    swapped = StoredTensor.of("t", torch.cat([values[2:4], values[:2], values[4:]]))
    assert version.checksum([swapped], Shard()) != sum(parts) == version.checksum([tensor], Shard())


def test_a_group_reports_the_version_of_the_whole(tiny):
    with in_process(tiny("qwen3-moe"), cp=3, decode=0, shard_weights=True) as cluster:
        assert cluster.client.score([1, 2, 3]).usage.weight_version == version_of(tiny("qwen3-moe"), 1)
