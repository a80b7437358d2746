"""The ways in which a step turns a batch of choices into tokens."""

from collections.abc import Callable, Sequence
from typing import Protocol

from common.group.collectives import Collectives
from common.group.rank import Results
from decode_worker.plan import ChoiceId, Continuation


class Strategy(Protocol):
    def launch(
        self,
        own: Sequence[Continuation],
        peers: Collectives | None = None,
        batch_sizes: Sequence[int] = (),
        adapters: Sequence[str] = (),
        guesses: bool = False,
    ) -> Callable[[], Results]:
        """Runs this rank's choices. If `peers` share the weights, each runs the model as often as the others.

        Calling the result waits for the step.
        """
        ...

    def forget(self, ended: Sequence[ChoiceId]) -> None: ...
