"""Published models at full size, on `meta`."""

import pytest
import torch

from common.cache.pages import Shard
from common.checkpoint import Checkpoint
from common.engine.backends.backend import reference_backend
from common.engine.backends.device import Device
from common.engine.loading.implied import stored_formats
from common.engine.loading.loader import build_model
from common.engine.loading.matching import check_tensors
from common.engine.loading.stored import StoredTensor
from splitfill import Settings
from tests.support import published

META = reference_backend(Device("meta"), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "ranks", "gigabytes"),
    [
        # Of routed experts 653.9e9 bytes, and of the rest 17.8e9 weights, 2.9e9 of which have 16 bits.
        # The layer for multi-token prediction adds 11.3e9 and 0.5e9 bytes.
        ("deepseek-v3.2", 8, (653.9 + 11.3) / 8 + 17.8 + 2.9 + 0.5),
        ("llama-3.1-70b", 4, 2 * (56.4 / 4 + 14.2)),
        ("gpt-oss-120b", 2, 114.7 * 17 / 32 / 2 + 2 * 2.2),
        ("kimi-k2.5", 8, 1014.7 * 18 / 32 / 8 + 2 * 11.7),
    ],
)
def test_a_rank_takes_the_published_tensors_in_the_formats_that_the_config_implies(tmp_path, name, ranks, gigabytes):
    checkpoint = Checkpoint(settings := Settings(published.write_config(tmp_path, name), shard_weights=True))
    model = build_model(checkpoint, META.ops, settings, Shard(ranks - 1, ranks), "decode")
    tensors = {name: StoredTensor.whole(name, *header, fetch=None) for name, header in published.headers(name).items()}
    stored, implied = check_tensors(model, tensors)[1], stored_formats(model, checkpoint)
    matrices = [name for name, (source, *_) in model.sources.by_name.items() if len(source.shape) > 1]
    assert [name for name in matrices if stored[name] != implied[name]] == []
    model.allocate(META.device.torch, stored)
    assert sum(own.nbytes for own in model.parameters()) / 1e9 == pytest.approx(gigabytes, rel=0.01)
