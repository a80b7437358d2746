"""How workers divide cards and memory. None of it needs a card."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from common.engine.cards import seat_of
from common.engine.kernels.plain import Kernels
from common.engine.memory import card_pool_slots, step_bytes
from common.engine.staging import HELD_BYTES
from splitfill import Settings
from splitfill.errors import StartupError
from splitfill.settings import Assignment

GIB = 1 << 30
REPORT_AND_STAY = """
import sys
from common.engine.cards import free_before_siblings
print(free_before_siblings(sys.argv[1], lambda: int(sys.argv[2])), flush=True)
sys.stdin.read()
"""


def seats(workers, cards):
    return [seat_of(Assignment(Settings("m"), "", local_index=at, local_count=workers), cards) for at in range(workers)]


def test_workers_take_cards_in_turn():
    assert seats(2, 1) == [(0, 2), (0, 2)]
    assert seats(3, 8) == [(0, 1), (1, 1), (2, 1)]
    assert seats(5, 4) == [(0, 2), (1, 1), (2, 1), (3, 1), (0, 2)]


@pytest.mark.parametrize("workers", [1, 2, 9])
def test_the_shares_of_a_card_use_most_of_it_and_leave_room_for_each_process(workers):
    shares = [seat.share_bytes(79 * GIB) for seat in seats(workers, 1)]
    assert 0.9 * 79 * GIB < sum(shares) + workers * GIB < 79 * GIB


def test_siblings_agree_on_the_free_memory_for_as_long_as_one_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ExitStack() as living:

        def start(card, free_now):
            command, pipe = [sys.executable, "-c", REPORT_AND_STAY, card, str(free_now)], subprocess.PIPE
            return living.enter_context(
                subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe)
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


def test_a_pool_takes_what_is_spare_or_what_is_asked():
    assert card_pool_slots(Settings("m"), 10 * GIB, 128 << 10, ranks=4) == 81920
    assert card_pool_slots(Settings("m", kv_tokens=1001), 10 * GIB, 128 << 10, ranks=4) == 251
    with pytest.raises(StartupError, match="takes 16384 MiB in each process, but 10240 MiB are free"):
        card_pool_slots(Settings("m", kv_tokens=131072), 10 * GIB, 128 << 10, ranks=1)


def test_room_for_a_step_grows_with_its_rows_and_with_what_it_gathers():
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    kernels.linear(torch.empty(28672, 4096, device="meta"))

    def room(**flags):
        return step_bytes(Settings("m", **flags), kernels, False, 4096, 131072)

    assert room(chunk_tokens=8192) > 8192 * (28672 + 14336) * 2
    assert room(chunk_tokens=0) == room(chunk_tokens=131072)
    assert room(chunk_tokens=16384, cp=2) > room(chunk_tokens=8192) + 2 * 131072 * 4096


@pytest.mark.parametrize("decodes", [False, True])
def test_room_for_a_step_holds_the_head_beside_a_tile_that_the_allocator_cannot_free(decodes):
    """A narrow model has no room for activations that could make up for it."""
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    kernels.head_budget_bytes, vocab_size = GIB, 49152
    tile_bytes = 4 * vocab_size * kernels.head_tile_rows(vocab_size)
    held_bytes = HELD_BYTES if decodes else 0
    assert step_bytes(Settings("m"), kernels, decodes, 768, 8192) >= GIB + tile_bytes + held_bytes
