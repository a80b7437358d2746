"""One prompt's results across all its attempts. What is released here is final."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from common.protocol.assembly import Assembler
from common.protocol.jobs import PROMPT, Job, Lease
from common.protocol.masks import masks_of, size_of
from common.protocol.messages import Fragment, ProtocolError
from router.fleet.versions import Versions
from splitfill.errors import SplitfillError
from splitfill.results import FinishReason


class Request:
    """`job` is the request as it arrived. `on_change` is called when there is something new to read."""

    def __init__(self, job: Job, on_change: Callable[["Request"], None]) -> None:
        self.job, self.on_change = job, on_change
        self.id = job.lease.request
        self.prompt = Assembler(job.scored_prompt, job.prompt_scoring.columns, job.tokens)
        output_positions = range(job.prompt_length, job.longest)
        self.outputs = {choice: Assembler(output_positions, job.output_scoring.columns) for choice in job.choices}
        self.finish_reasons: dict[int, FinishReason] = {}
        # Choices that have changed since the reader last looked.
        self.unread: set[int] = set()
        # Released so far, over all choices.
        self.output_tokens = 0
        self.mask_ids = self.mask_bytes = 0
        self.ended = False
        self.error: SplitfillError | None = None
        self.attempts_opened = 0
        self.retractions = 0
        self.worker_losses = 0
        self.delivery_failures = 0
        self.cached_tokens: int | None = None
        # Of the last results that were released.
        self.weight_version = ""
        self.versions = {choice: Versions(job.prompt_length) for choice in job.choices}
        # Where weights may change, a prompt's scores are released whole and with the first output, so that all have
        # one version.
        self.holds_prompt = False

    @property
    def has_results(self) -> bool:
        return self.prompt.released > max(1, self.prompt.positions.start) or any(map(self._has_output, self.outputs))

    def write(self, fragment: Fragment, version: str) -> None:
        choice = fragment.choice
        if choice == PROMPT:
            self.prompt.write(fragment)
        elif output := self.outputs.get(choice):
            output.write(fragment)
            if fragment.lease.attempt == output.attempt and fragment.positions:
                self.versions[choice].note(fragment.positions.start, version)
        else:
            raise ProtocolError(f"A fragment names choice {choice}, which the request does not have.")
        # Output waits for the prompt's scores, so a choice that has output never needs them again.
        if self.prompt.complete:
            if choice != PROMPT and self._release(choice):
                self.on_change(self)
        elif self._prompt_is_due() and self.prompt.release():
            self.weight_version = version
            self._release_outputs()
            self.on_change(self)

    def resume(self, choices: Iterable[int]) -> list[Job]:
        """New attempts for those of these choices that are unfinished, and for the prompt if it is."""
        unfinished = sorted(set(choices) - self.finish_reasons.keys())
        fresh = [choice for choice in unfinished if not self._has_output(choice)]
        jobs = [self._attempt(fresh)] if fresh or not self.prompt.complete else []
        return jobs + [self._attempt([choice]) for choice in unfinished if self._has_output(choice)]

    def abort(self) -> None:
        for choice in self.outputs.keys() - self.finish_reasons.keys():
            self.finish_reasons[choice] = "abort"
            self.unread.add(choice)

    def _prompt_is_due(self) -> bool:
        if not self.holds_prompt:
            return True
        unfinished = [output for choice, output in self.outputs.items() if choice not in self.finish_reasons]
        return self.prompt.covered >= self.prompt.positions.stop and (
            not unfinished or any(output.covered > output.released for output in unfinished)
        )

    def _has_output(self, choice: int) -> bool:
        return self.outputs[choice].released > self.job.prompt_length

    def _release_outputs(self) -> None:
        if self.prompt.complete:
            for choice in self.outputs:
                self._release(choice)

    def _release(self, choice: int) -> bool:
        output = self.outputs[choice]
        if choice in self.finish_reasons or not (released := output.release()):
            return False
        last_token = output.token_at(released.stop - 1)
        if reason := self.job.sampling.finish_reason(released.stop - self.job.prompt_length, last_token):
            self.finish_reasons[choice] = reason
        self.weight_version = self.versions[choice].release(released.stop)
        self.unread.add(choice)
        self.output_tokens += len(released)
        if output.columns.mask:
            masks = masks_of(output.read(released.start, released.stop))
            self.mask_ids += sum(map(size_of, masks))
            self.mask_bytes += sum(map(len, masks))
        return True

    def _attempt(self, choices: list[int]) -> Job:
        job, lease = self.job, Lease(self.id, self.attempts_opened)
        self.attempts_opened += 1
        if not self.prompt.complete:
            self.prompt.restart(lease.attempt)
        tokens = job.tokens
        for choice in choices:
            output = self.outputs[choice]
            output.restart(lease.attempt)
            self.versions[choice].restart()
            if self._has_output(choice):
                tokens = np.concatenate([tokens, output.read(job.prompt_length, output.released)["token_ids"]])
        scoring = replace(job.prompt_scoring, start=self.prompt.released)
        return replace(job, lease=lease, tokens=tokens, choices=tuple(choices), prompt_scoring=scoring)
