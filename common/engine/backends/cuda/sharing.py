"""How a machine's workers divide its cards and their memory."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from splitfill.settings import Assignment

# What a process takes outside torch's allocator: its context, its kernels, graphs and NCCL's buffers.
_PROCESS_BYTES = 1 << 30
_USABLE_PERCENT = 96
_ENTRY_BYTES = 8


class CardShare(NamedTuple):
    card: int
    # The workers on that card, this one included.
    sharers: int

    def allowed_bytes(self, free_bytes: int) -> int:
        """What torch may allocate for this worker, if the card had this much before any of them started."""
        return free_bytes * _USABLE_PERCENT // 100 // self.sharers - _PROCESS_BYTES


def card_share(assignment: Assignment, cards: int) -> CardShare:
    """In turn, so the ranks of a group get a card each whenever there are that many."""
    card = assignment.local_index % cards
    return CardShare(card, len(range(card, assignment.local_count, cards)))


def free_before_siblings(card_id: str, measure: Callable[[], int]) -> int:
    """The card's free memory as the first of this launcher's living workers found it.

    Workers that start together, or restart, would otherwise take each other's weights and pools for a stranger's.
    The figure is kept in a file, at an offset of the launcher's own, for as long as a worker holds a lock on it.
    """
    path = Path(tempfile.gettempdir(), f"splitfill-{os.getuid()}-{card_id}")
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)  # stays open: closing it would end the lock
    offset = os.getppid() * _ENTRY_BYTES
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, _ENTRY_BYTES, offset)
    except (BlockingIOError, PermissionError):
        pass
    else:
        os.pwrite(file, measure().to_bytes(_ENTRY_BYTES), offset)
    fcntl.lockf(file, fcntl.LOCK_SH, _ENTRY_BYTES, offset)
    return int.from_bytes(os.pread(file, _ENTRY_BYTES, offset)) or measure()
