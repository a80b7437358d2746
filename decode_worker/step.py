"""A decode step, as plain data. It writes arrived KV, then copies pages, then runs its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from common.cache.pages import PageCopy
from common.protocol.jobs import Job
from common.protocol.messages import KvFrame
from common.protocol.records import Tokens

# In a log, the token that the step in flight will draw.
PENDING = -1


class Arrival(NamedTuple):
    frame: KvFrame
    pages: Sequence[int]


class Continuation(NamedTuple):
    """One choice in a step: it stores KV for `positions`, and goes on from their end."""

    job: Job
    choice: int
    positions: range
    # The log, by position.
    tokens: Tokens
    pages: Sequence[int]
    # A runner's work on blocks that are not in the log yet, by first position. It ends with the choice.
    drafts: dict[int, Any]


@dataclass(eq=False)
class Step:
    arrivals: list[Arrival] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    continuations: list[Continuation] = field(default_factory=list)
