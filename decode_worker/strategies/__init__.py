"""The ways in which a step turns a batch of choices into tokens."""

from collections.abc import Callable, Sequence
from typing import Protocol

from common.group.rank import Results
from decode_worker.plan import ChoiceId, Continuation


class Strategy(Protocol):
    def launch(self, continuations: Sequence[Continuation], rank: int) -> Callable[[], Results]:
        """Runs those of `rank`. Every rank runs the model as often as the others, with or without rows.

        Calling the result waits for the step.
        """
        ...

    def forget(self, ended: Sequence[ChoiceId]) -> None: ...
