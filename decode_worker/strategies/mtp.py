"""After each step, the layer for multi-token prediction guesses the token that follows each draw."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from common.engine.engine import Engine
from common.engine.sampling.readout import Readout
from common.engine.step import Step
from common.group.rank import Results
from common.protocol.jobs import Scoring
from common.protocol.messages import Fragment
from decode_worker.plan import guessing

_TOKEN_ALONE = Scoring()


def launch_guesses(
    engine: Engine, step: Step, hidden: Tensor, drawn: list[Tensor], draws: Sequence[Readout], wanted: bool
) -> Callable[[], Results]:
    """Every row gets its KV, `wanted` or not, since later guesses and the cache read it.

    A guess is drawn with the settings and the noise that its position will have, so it holds at any temperature as
    often as the two distributions allow.
    """
    mtp = engine.model.mtp
    assert mtp
    tokens = torch.cat(drawn).clamp_min(0) if drawn else step.positions  # a draw that failed is -1
    if not wanted:
        if draws:
            mtp.store(hidden, tokens, step.positions, *step.stored(-1))
        stored = engine.device.fence()  # the step is not over, and its pages not free, while this still writes

        def no_guesses() -> Results:
            stored()
            return []

        return no_guesses
    further = [
        Readout(job, choice, rows, range(at.stop, at.stop + 1), log, _TOKEN_ALONE)
        for job, choice, rows, at, log, *_ in draws
    ]
    head = engine.head.launch(mtp(hidden, tokens, step), tokens, further)
    # A row that is not finite has no guess, and is no fault.
    return lambda: [
        each._replace(choice=guessing(each.choice)) for _, each in head.collect() if isinstance(each, Fragment)
    ]
