"""How workers divide cards and memory. None of it needs a card."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers

from common.engine import memory
from common.engine.backends.backend import reference_backend
from common.engine.backends.cuda.sharing import card_share
from common.engine.backends.device import Device
from common.engine.models.llama import Llama
from prefill_worker.sizing import step_bytes, step_limits
from splitfill import Settings
from splitfill.errors import StartupError
from splitfill.settings import Assignment

GIB = 1 << 30
REPORT_AND_STAY = """
import sys
from common.engine.backends.cuda.sharing import free_before_siblings
print(free_before_siblings(sys.argv[1], lambda: int(sys.argv[2])), flush=True)
sys.stdin.read()
"""


def card_shares(workers, cards):
    return [
        card_share(Assignment(Settings("m"), "", local_index=at, local_count=workers), cards) for at in range(workers)
    ]


def test_workers_take_cards_in_turn():
    assert card_shares(2, 1) == [(0, 2), (0, 2)]
    assert card_shares(3, 8) == [(0, 1), (1, 1), (2, 1)]
    assert card_shares(5, 4) == [(0, 2), (1, 1), (2, 1), (3, 1), (0, 2)]


@pytest.mark.parametrize("workers", [1, 2, 9])
def test_the_shares_of_a_card_use_most_of_it_and_leave_room_for_each_process(workers):
    shares = [share.allowed_bytes(79 * GIB) for share in card_shares(workers, 1)]
    assert 0.9 * 79 * GIB < sum(shares) + workers * GIB < 79 * GIB


def test_siblings_agree_on_the_free_memory_for_as_long_as_one_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ExitStack() as living:

        def start(card, free_now):
            command, pipe = [sys.executable, "-c", REPORT_AND_STAY, card, str(free_now)], subprocess.PIPE
            return living.enter_context(
                subprocess.Popen(command, cwd=Path(__file__).parents[3], stdin=pipe, stdout=pipe)
            )

        def figure(worker):
            return int(worker.stdout.readline())

        together = [start("a", free) for free in (800, 790, 780)]
        (agreed,) = {figure(worker) for worker in together}
        assert agreed in (800, 790, 780)
        assert figure(start("another card", 500)) == 500
        for worker in together[:2]:
            worker.communicate()
        restarted = start("a", 300)
        assert figure(restarted) == agreed
        for worker in (together[2], restarted):
            worker.communicate()
        assert figure(start("a", 600)) == 600


CARD = reference_backend(Device("cuda"), torch.bfloat16)


def test_a_pool_takes_what_is_spare_and_refuses_more():
    assert memory.default_slots(Assignment(Settings("m"), ""), CARD, 10 * GIB, 128 << 10, 4096, ranks=4) == 81920
    with pytest.raises(StartupError, match="takes 16384 MiB in each process, but 10240 MiB are free"):
        memory.check_pool(Settings("m", kv_tokens=131072), 131072, 64, 16 * GIB, 10 * GIB)


def test_room_for_a_step_grows_with_its_rows_and_with_what_it_gathers():
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8)
    model = Llama(CARD.ops, Llama.read_config(config, Settings("m")))

    def room(cp=1, **flags):
        return step_bytes(CARD, model, step_limits(Settings("m", cp=cp, **flags), CARD.limits, 131072), cp)

    assert room(chunk_tokens=1) > CARD.limits.head_bytes
    assert room(chunk_tokens=8192) > 8192 * (28672 + 14336) * 2
    assert room(chunk_tokens=0) == room(chunk_tokens=131072)
    assert room(chunk_tokens=16384, cp=2) > room(chunk_tokens=8192) + 2 * 131072 * 4096
