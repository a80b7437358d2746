"""A step that is captured must never wait for the card. On `meta`, whatever needs a tensor's values raises."""

from collections import defaultdict

import pytest
import torch

from common.cache.state import RECURRENT, StateLayout
from common.checkpoint import Checkpoint
from common.engine.backends.device import Device
from common.engine.batch import SequenceRows
from common.engine.graphs import Graphs
from common.engine.loading.family import family_of
from common.engine.pool import KvPool
from splitfill import Settings

pytestmark = pytest.mark.triton
triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    "family", ["qwen3-moe", "gpt2", "gemma4", "gemma4-moe", "gpt-oss", "deepseek-v3", "deepseek", "glm", "qwen3.5-moe"]
)
@torch.inference_mode()
def test_a_captured_step_reads_nothing_on_the_host(tiny, monkeypatch, family):
    from common.engine.backends.cuda.operators import triton_backend
    from common.engine.backends.cuda.tiling import Chip

    given = []
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *_: lambda *values, **_: given.extend(values))
    device, checkpoint = Device("meta"), Checkpoint(settings := Settings(tiny(family)))
    device.graph_rows = (4,)
    backend, kind = triton_backend(device, torch.bfloat16, Chip(True, 132), False), family_of(checkpoint, settings)
    model = kind(backend.ops, kind.read_config(checkpoint.config, settings))
    model.allocate(device.torch, defaultdict(lambda: torch.bfloat16))
    layout = StateLayout(model.layer_states, 0, model.recurrent_states)
    pool = KvPool(layout, dict.fromkeys([*layout.windows, RECURRENT], 4), backend.limits.page_slots, device.torch)
    graphs = Graphs(model, pool, backend, checkpoint.max_model_len, lambda: None)
    hidden = graphs.forward([SequenceRows(range(1), 1, [0])] * 3, torch.tensor([5, 6, 7]))
    assert (hidden.shape, hidden.dtype) == ((3, model.config.hidden_size), torch.bfloat16)
    assert {value.device for value in given if isinstance(value, torch.Tensor)} == {device.torch}
