"""OpenAI's POST /v1/completions."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import orjson
from fastapi import Request, Response
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, StrictInt
from starlette.exceptions import HTTPException

from common.jobs import PROMPT
from router.calls import Call, Calls
from router.http.transport import CallResponse, event, read_body
from router.reading import Span
from router.validation import ServedModel
from splitfill import _messages
from splitfill.errors import InvalidRequestError
from splitfill.options import Sampling, ScoreOptions
from splitfill.results import Usage
from splitfill.v1 import inference_pb2 as pb

# JSON has no minus infinity.
_LOWEST_LOGPROB = -9999.0
# About two milliseconds of rendering.
_SLICE_BYTES = 32 << 10
# Fields that we do not implement, with the values at which they change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "include_stop_str_in_output": (False,),
    "spaces_between_special_tokens": (True,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "priority": (0,),
    "response_format": ({"type": "text"},),
}

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class CompletionRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    prompt: str | _Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[_Ids], Field(fail_fast=True)] = (
        Field(description="text, a list of token ids, or a list of either", union_mode="left_to_right")
    )
    echo: bool = False
    logprobs: _Int64 | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    cache_salt: str = ""
    best_of: int | None = None
    user: str | None = None
    # The fields of Sampling.
    max_tokens: _Int64 | None = 16
    n: _Int64 = 1
    temperature: float | None = None
    top_k: _Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[_Int64, float] | None = None
    seed: _Int64 | None = None
    min_tokens: _Int64 = 0
    ignore_eos: bool = False
    stop_token_ids: list[_Int64] = []
    stop: str | list[str] = Field([], description="a string or a list of strings")


async def answer(calls: Calls, request: Request) -> Response:
    body = await read_body(request, CompletionRequest)
    call = await calls.start(_translate(body, calls.model))
    reply = _Reply(call, body, calls.model)
    return CallResponse(call, reply.events() if body.stream else reply.document(), events=body.stream)


def _translate(body: CompletionRequest, model: ServedModel) -> pb.GenerateRequest:
    if body.model not in (None, "", model.name):
        raise HTTPException(404, f"The model {body.model!r} is not served here. Ask for {model.name!r}.")
    for name, value in (body.model_extra or {}).items():
        if value not in _NEUTRAL_VALUES.get(name, ()):
            raise InvalidRequestError(f"The field {name!r} is not supported. Leave it out.")
    if body.best_of not in (None, body.n):
        raise InvalidRequestError("best_of is not supported. Ask for n choices with logprobs, and pick among them.")
    prompts: Any = body.prompt
    if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)):
        prompts = [prompts]
    sampling: dict[str, Any] = {name: getattr(body, name) for name in Sampling.__annotations__} | {
        "stop": body.stop or []
    }
    prompt_scores = output_scores = None
    if body.logprobs is not None:
        sampled = body.logprobs_mode == "processed_logprobs"
        prompt_scores = ScoreOptions(top_k=body.logprobs) if body.echo else None
        output_scores = ScoreOptions(top_k=body.logprobs, mode="sampled" if sampled else "raw")
    return _messages.generate_request(
        prompts,
        Sampling(**sampling),
        prompt_scores,
        output_scores,
        add_special_tokens=body.add_special_tokens,
        skip_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
    )


class _Delta(NamedTuple):
    """What a span adds to one choice."""

    index: int  # type: ignore[assignment]  # the name in the JSON, which hides tuple.index
    text: str
    logprobs: dict[str, list[Any]] | None
    finish_reason: str | None


class _Reply:
    def __init__(self, call: Call, body: CompletionRequest, model: ServedModel) -> None:
        self._call, self._body, self._vocabulary = call, body, model.vocabulary
        self._head = {"id": f"cmpl-{call.id}", "object": "text_completion", "created": int(time.time())}
        self._head["model"] = model.name
        self._usages: list[Usage] = []

    async def events(self) -> AsyncIterator[bytes]:
        async for delta in self._deltas():
            yield event(self._head | {"choices": [delta._asdict()]})
        if self._body.stream_options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})

    async def document(self) -> AsyncIterator[bytes]:
        """The folded stream. Each slice is encoded as it comes, so no single step takes long."""
        texts: dict[int, list[str]] = defaultdict(list)
        arrays: dict[int, dict[str, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        reasons: dict[int, str | None] = {}
        async for delta in self._deltas():
            texts[delta.index].append(delta.text)
            reasons[delta.index] = delta.finish_reason
            for name, values in (delta.logprobs or {}).items():
                arrays[delta.index][name] += [orjson.dumps(values)[1:-1]] if values else []
        opening = orjson.dumps(self._head | {"usage": self._usage()})[:-1] + b',"choices":['
        for index in sorted(texts):
            logprobs = {
                name: orjson.Fragment(b"[%b]" % b",".join(runs)) for name, runs in arrays.pop(index, {}).items()
            }
            choice = {"index": index, "text": "".join(texts[index]), "logprobs": logprobs or None}
            yield (b"," if index else opening) + orjson.dumps(choice | {"finish_reason": reasons[index]})
            await asyncio.sleep(0)
        yield b"]}"

    async def _deltas(self) -> AsyncIterator[_Delta]:
        offsets: dict[int, int] = defaultdict(int)
        n = self._call.choices
        async for batch in self._call.batches(_SLICE_BYTES):
            for prompt_index, content in batch:
                if isinstance(content, Usage):
                    self._usages.append(content)
                    continue
                if content.choice == PROMPT and not self._body.echo:
                    continue
                choices = range(n) if content.choice == PROMPT else [content.choice]
                texts = content.texts or [""] * len(content.records)
                text, logprobs = "".join(texts), None
                if self._body.logprobs is not None:
                    logprobs = self._logprobs(content, texts, offsets[prompt_index * n + choices[0]])
                for choice in choices:
                    offsets[prompt_index * n + choice] += len(text)
                    yield _Delta(prompt_index * n + choice, text, logprobs, content.finish_reason)
                    if len(choices) > 1:
                        await asyncio.sleep(0)

    def _logprobs(self, span: Span, texts: list[str], offset: int) -> dict[str, list[Any]]:
        records = span.records
        own: list[Any] = []
        alternatives: list[Any] = []
        if len(records):
            ids, values = records["token_ids"][:, None], records["logprobs"][:, None]
            if self._body.logprobs:  # the token itself goes last, where it changes nothing if it is among the top
                ids, values = np.hstack([records["top_ids"], ids]), np.hstack([records["top_logprobs"], values])
            rows = np.maximum(values, _LOWEST_LOGPROB).tolist()
            own = [row[-1] for row in rows]
            alternatives = [dict(zip(*pair, strict=True)) for pair in zip(self._labels(ids), rows, strict=True)]
            if span.start == 0:
                own[0] = alternatives[0] = None
        starts = list(accumulate(map(len, texts), initial=offset))[:-1]
        return {"tokens": texts, "token_logprobs": own, "top_logprobs": alternatives, "text_offset": starts}

    def _labels(self, ids: NDArray[np.int32]) -> Any:
        if self._vocabulary:
            return self._vocabulary.labels[ids].tolist()
        return [[f"token_id:{token}" for token in row] for row in ids.tolist()]

    def _usage(self) -> dict[str, object]:
        prompt, output, cached = (
            sum(getattr(usage, name) for usage in self._usages)
            for name in ("prompt_tokens", "output_tokens", "cached_tokens")
        )
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}
