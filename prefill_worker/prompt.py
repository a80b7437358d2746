"""A job's progress in a prefill group, and how a step's rows are shared among jobs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from common.cache.pages import StatePages
from common.protocol.jobs import Job

# A cached position costs the head at most, so a step takes this many of them in place of one row.
REPLAYS_PER_ROW = 4
# A prompt waits for a running one, or stops for a snapshot, only to save at least this many rows.
WORTH_WAITING = 8


class StepLimits(NamedTuple):
    rows: int
    # Context positions that the ranks gather for a layer. None with one rank, which gathers nothing.
    gathered_tokens: int | None = None
    chunked: bool = True


@dataclass(eq=False, slots=True)
class Prompt:
    job: Job
    # The tokens of the job's rows.
    key: bytes
    # Where its next chunk ends at the latest.
    stop: int
    pages: list[int] = field(default_factory=list)
    # Positions that came from the cache, that steps have been planned for, and that the cache has from it.
    cached: int = 0
    planned: int = 0
    published: int = 0
    # False once the pages that it builds on have left the cache.
    publishes: bool = True
    # The running prompt that it waits for, and the tokens that they share.
    follows: tuple["Prompt", int] | None = None
    # With recurrent layers: the page that has its latest state, and the page that is its own to write.
    state: StatePages = field(default_factory=StatePages)
    # Positions at which other prompts may want to resume, and the last one at which they can.
    forks: set[int] = field(default_factory=set)
    snapshot_at: int = 0

    @property
    def work(self) -> int:
        """What is left to plan, in rows."""
        return self._replay_work + self.stop - max(self.planned, self.cached)

    def reach(self, work: int) -> int:
        """The position that this much more work gets to."""
        if work < self._replay_work:
            return self.planned + work * REPLAYS_PER_ROW
        return min(self.stop, max(self.planned, self.cached) + work - self._replay_work)

    @property
    def _replay_work(self) -> int:
        return -(-max(0, self.cached - self.planned) // REPLAYS_PER_ROW)


def share_step(prompts: list[Prompt], limits: StepLimits, page_tokens: int) -> dict[Prompt, int]:
    """Half of a step is the oldest prompt's, and the rest goes to the shortest: neither kind starves."""

    def gathered_by(prompt: Prompt, work: int) -> int:
        reach = prompt.reach(work)
        return -(-reach // page_tokens) * page_tokens if reach > prompt.cached else 0

    if not prompts:
        return {}
    oldest = min(prompts, key=lambda prompt: prompt.job.age_order)
    shares = {oldest: min(oldest.work, -(-limits.rows // 2)) if limits.chunked else oldest.work}
    room, gathered = limits.rows - shares[oldest], gathered_by(oldest, max(limits.rows, shares[oldest]))
    for prompt in sorted(prompts, key=lambda prompt: prompt.work - shares.get(prompt, 0)):
        work = min(prompt.work - shares.get(prompt, 0), room)
        if work <= 0 or (not limits.chunked and work < prompt.work):
            continue
        if prompt is not oldest and limits.gathered_tokens is not None:
            if gathered + gathered_by(prompt, work) > limits.gathered_tokens:
                continue
            gathered += gathered_by(prompt, work)
        shares[prompt] = shares.get(prompt, 0) + work
        room -= work
    return shares
