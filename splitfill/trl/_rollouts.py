"""The rollout function: a trainer's prompts and settings to requests, and their results back."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from typing import Any

from splitfill.client import Client
from splitfill.errors import InvalidRequestError, SplitfillError
from splitfill.options import Sampling, ScoreOptions
from splitfill.results import Choice
from splitfill.trl._push import PushWeights

# The server's limit on n.
_MOST_CHOICES = 128
_MOST_CALLS = 256
# Settings of transformers' generate() that have no effect on what is drawn.
_IRRELEVANT = ("pad_token_id", "bos_token_id", "cache_implementation", "use_cache")


class Rollouts:
    """A `rollout_func`. It samples as the trainer's own generation would, and gives logprobs as sampled.

    The trainer must also have a PushWeights among its callbacks.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._calls: Counter[tuple[int, bool]] = Counter()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        weights, sampling = _checked_callback(trainer), _sampling(trainer.generation_kwargs)
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise InvalidRequestError("A prompt has an image, and Splitfill takes only text.")
        if weights.version is None:
            weights.push(trainer.accelerator.unwrap_model(trainer.model), trainer.state.global_step)
        # The trainer repeats each prompt. Those become choices of one call, which computes the prompt once.
        seeds, calls = self._seeds(trainer), []
        for prompt, repeats in groupby(prompt_ids):
            for left in range(len(list(repeats)), 0, -_MOST_CHOICES):
                calls.append((prompt, replace(sampling, n=min(left, _MOST_CHOICES), seed=seeds.getrandbits(63))))
        with ThreadPoolExecutor(_MOST_CALLS) as threads:
            choices = [choice for group in threads.map(self._generate, calls) for choice in group]
        for choice in choices:
            _check_choice(choice, weights.version)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [choice.token_ids.tolist() for choice in choices],
            "logprobs": [choice.scores and choice.scores.logprobs.tolist() for choice in choices],
        }

    def _generate(self, call: tuple[list[int], Sampling]) -> list[Choice]:
        return self._client.generate(*call, output_scores=ScoreOptions(mode="sampled"), return_text=False).choices

    def _seeds(self, trainer: Any) -> random.Random:
        """They depend on the step, so a run that resumes draws what an unbroken one does."""
        moment = trainer.state.global_step, trainer.model.training
        self._calls = Counter({moment: self._calls[moment] + 1})
        return random.Random(str((trainer.args.seed, trainer.args.process_index, moment, self._calls[moment])))


def _checked_callback(trainer: Any) -> PushWeights:
    if trainer.use_vllm:
        raise InvalidRequestError("Rollouts takes the place of vLLM. Set use_vllm to False.")
    if trainer.tools or trainer.environment_factories:
        raise InvalidRequestError("TRL generates the turns after a tool call itself. Leave out tools and environments.")
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, PushWeights):
            return callback
    raise InvalidRequestError("Nothing sends the weights to the server. Add PushWeights(client) to the callbacks.")


def _sampling(generation_kwargs: dict[str, Any]) -> Sampling:
    """Every field is set, so none comes from the generation config of the server's checkpoint."""
    given = {name: value for name, value in generation_kwargs.items() if value is not None and name not in _IRRELEVANT}
    stop_ids, temperature = given.pop("eos_token_id", []), given.pop("temperature", 1.0)
    sampling = Sampling(
        max_tokens=given.pop("max_new_tokens", None),
        min_tokens=given.pop("min_new_tokens", 0),
        temperature=temperature if given.pop("do_sample", False) else 0.0,
        top_k=given.pop("top_k", 0),
        top_p=given.pop("top_p", 1.0),
        min_p=given.pop("min_p", 0.0),
        repetition_penalty=given.pop("repetition_penalty", 1.0),
        logit_bias=dict.fromkeys(given.pop("suppress_tokens", ()), -100.0),
        stop_token_ids=[stop_ids] if isinstance(stop_ids, int) else stop_ids,
        ignore_eos=True,
    )
    if given:
        raise InvalidRequestError(f"generation_kwargs has {', '.join(given)}, which Rollouts cannot apply.")
    return sampling


def _check_choice(choice: Choice, version: str | None) -> None:
    if choice.finish_reason not in ("stop", "length"):
        raise SplitfillError("A rollout was aborted on the server, so it cannot be trained on.")
    if others := {span.version for span in choice.weight_versions} - {version}:
        raise SplitfillError(
            f"The server generated with weights {others.pop()!r}, not the trainer's {version!r}. "
            "It was restarted, or another program updates it."
        )
