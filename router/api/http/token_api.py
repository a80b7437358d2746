"""vLLM's POST /inference/v1/generate: token ids in and out."""

import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from pydantic import Field

from common.protocol.masks import ids_of
from router.api.http.bodies import Ids, Int64, Many
from router.api.http.encoding import Array, Text, in_base64
from router.api.http.logprobs import Logprobs
from router.api.http.openai_style import CallFields, OpenAiStyle, SamplingFields
from router.api.http.results import Results, Spans
from router.requests.limits import MAX_NAMED_IDS, within
from router.requests.model import ServedModel
from router.requests.query import Lazy
from router.requests.sampling import truncates
from splitfill.errors import InvalidRequestError
from splitfill.options import ScoreOptions

_PADDING = -1


class TokenSamplingParams(SamplingFields):
    max_tokens: Int64 | None = None
    # Not the checkpoint's defaults: a trainer that names a temperature wants that whole distribution.
    temperature: float = 1.0
    top_k: Int64 = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: Int64 | None = None
    prompt_logprob_token_ids: Many[Ids] | None = None
    detokenize: bool = True  # there is no text either way
    return_token_ids: bool = True  # and there are ids; prime-rl sends it here


class TokenRequest(CallFields):
    token_ids: Ids = Field(description="a list of token ids")
    sampling_params: TokenSamplingParams = TokenSamplingParams()
    return_weight_versions: bool = True


class TokenApi(OpenAiStyle[TokenRequest]):
    def __init__(self, body: TokenRequest, model: ServedModel) -> None:
        asked = body.sampling_params
        super().__init__(body, model, asked)
        self._rows = asked.prompt_logprob_token_ids
        prompt_scores = asked.prompt_scores(None if self._rows is None else 0)
        if prompt_scores and self._rows is not None:
            self._check_rows(self._rows, len(body.token_ids) - prompt_scores.start)
            prompt_scores = replace(prompt_scores, named_ids_by_position=Lazy(_without_padding, self._rows))
        output_scores = asked.output_scores(0 if asked.logprob_token_ids else asked.logprobs)
        self._shapes = output_scores and Logprobs(None, asked.logprobs, asked.logprob_token_ids)
        output_scores = output_scores and replace(output_scores, rank=True)
        self._masks = model.return_sampling_mask and truncates(asked, model)
        if self._masks:
            output_scores = replace(output_scores or ScoreOptions(), sampling_mask=True)
        self.translate([body.token_ids], prompt_scores, output_scores, return_text=False)

    def head(self) -> dict[str, Any]:
        return {"request_id": self.call.id, "model": self.model_name, "created": self.created, "output_mode": "tokens"}

    def choice(self, results: Results, index: int, output: Spans) -> dict[str, Any]:
        logprobs = self._shapes and {"content": output.rows(self._shapes.with_ranks)}
        choice: dict[str, Any] = {"token_ids": output.token_ids, "logprobs": logprobs}
        if self.model.return_sampling_mask:
            choice["sampling_mask"] = Array([ids_of(mask).tolist()] for mask in output.masks) if self._masks else None
        return choice

    def beside_choices(self, results: Results) -> dict[str, Any]:
        beside = super().beside_choices(results)
        if self._rows is not None:
            beside["prompt_token_id_logprobs"] = Text(in_base64(_named_scores(results.prompt, self._rows)))
        return beside if self.streams else {"prompt_logprobs": None} | beside

    def _check_rows(self, rows: list[list[int]], positions: int) -> None:
        if self.streams:
            raise InvalidRequestError("prompt_logprob_token_ids gives one array, which cannot stream. Drop stream.")
        if len(rows) != positions or not all(rows):
            raise InvalidRequestError(
                f"prompt_logprob_token_ids must have {max(0, positions)} lists, none of them empty: "
                "one for each token after position prompt_logprob_start."
            )


def _without_padding(row: list[int]) -> list[int]:
    within("The number of named ids at a position", len(row), 0, MAX_NAMED_IDS)
    return [0 if token == _PADDING else token for token in row] if _PADDING in row else row


def _named_scores(prompt: Spans, rows: list[list[int]]) -> Iterator[bytes]:
    """A float32 .npy file."""
    scored = [span.records["named_logprobs"] for span in prompt if span.scored]
    header, shape = io.BytesIO(), (len(rows), scored[0].shape[1] if scored else 0)
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    yield header.getvalue()
    for scores, row in zip(chain.from_iterable(scored), rows, strict=True):
        if _PADDING in row:
            scores = scores.copy()
            scores[np.flatnonzero(np.equal(row, _PADDING))] = -np.inf
        yield scores.tobytes()
