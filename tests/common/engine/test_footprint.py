"""What weights take, and what `serve` says when they do not fit."""

import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from common.checkpoint import Checkpoint
from common.engine.footprint import Footprint, card_problem, host_problem
from common.engine.planning import Planner
from prefill_worker.sizing import planned_tokens
from splitfill import Settings
from splitfill.errors import StartupError
from splitfill.settings import Assignment
from tests.support import published
from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import processes
from tests.support.engines import decode_parts

GB = 10**9


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """28.3 GB on every rank, and 112.7 GB of MLPs."""
    settings = Settings(published.write_config(tmp_path_factory.mktemp("llama"), "llama-3.1-70b"))
    return Footprint(Checkpoint(settings), settings, torch.bfloat16)


@pytest.mark.parametrize(
    ("flags", "room_gb", "sharers", "advice"),
    [
        ({}, 75, 1, "take 141.1 GB .* has 75.0 GB .*`--shard-weights --cp 3 --decode-ranks 3` they would fit 6 such"),
        ({"cp": 2, "shard_weights": True}, 75, 1, "take 84.7 GB .*--cp 3 "),
        ({}, 90, 2, "as one of 2 workers on it. Start no more workers than there are cards; `--decode 0`"),
        ({}, 23, 1, "No number of cards of this size"),
        ({"cp": 3, "shard_weights": True}, 75, 1, "None"),
    ],
)
def test_a_card_that_is_too_small_gets_flags_that_fit(llama, flags, room_gb, sharers, advice):
    assert re.search(advice, str(card_problem(llama, Settings("m", **flags), "prefill", room_gb * GB, sharers)))


@pytest.mark.parametrize(
    ("flags", "room_gb", "advice"),
    [
        ({"cp": 4}, 500, "take 705.6 GB in this machine's 5 .* With `--shard-weights` they would take 367.3 GB"),
        ({"prefill": 3}, 400, "With `--prefill 1 --cp 1 --decode 1 --decode-ranks 1` they would take 282.2 GB"),
        ({}, 200, "--decode 0`, which only scores, they would take 141.1 GB"),
        ({}, 100, "--cp 2 --decode-ranks 2` they would fit 4 such machines"),
        ({}, 300, "None"),
    ],
)
def test_a_machine_counts_all_its_workers(llama, flags, room_gb, advice):
    assignment = Assignment(settings := Settings("m", **flags), "", local_count=settings.worker_processes)
    assert re.search(advice, str(host_problem(llama, assignment, "decode", room_gb * GB)))


def test_a_worker_refuses_before_it_looks_for_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=48 * GB))
    with pytest.raises(StartupError, match=r"take 65\.4 GB .* has 48\.0 GB.*--shard-weights --cp 2 --decode-ranks 2"):
        decode_parts(published.write_config(tmp_path, "gpt-oss-120b"))


def peak_bytes(model):
    with processes(model, cp=4, decode=0, shard_weights=True, kv_tokens=4096) as cluster:
        cluster.client.score(list(range(100)))
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in cluster.workers("prefill")[0]["pids"]]
    return [1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses]


@pytest.mark.slow
def test_each_of_four_ranks_peaks_at_what_plan_says(tiny, tmp_path):
    """From start to first answer, above a rank of a tiny model. The 81 experts of a layer do not divide evenly."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 2048, "num_experts": 81, "num_hidden_layers": 2}
    model = write_checkpoint(tmp_path, "qwen3-moe", dtype=torch.bfloat16, mlp_only_layers=[], **sizes)
    try:
        peaks, idle = peak_bytes(model), peak_bytes(tiny("qwen3-moe"))
    finally:
        for file in tmp_path.glob("*.safetensors"):
            file.unlink()
    planned = Planner(Assignment(Settings(model), ""), planned_tokens, "prefill").weights(4, sharded=True, decode=0)
    assert sum(planned) == pytest.approx(1.02 * GB, rel=0.02)
    assert [peak - base for peak, base in zip(peaks, idle, strict=True)] == pytest.approx(planned, rel=0.15)
