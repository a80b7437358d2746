"""SGLang's POST /generate."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from common.protocol.jobs import PROMPT
from common.protocol.masks import ids_of, size_of
from router.api.http.bodies import Biases, Body, Ids, Int64, Many, PerPrompt
from router.api.http.dialect import Dialect
from router.api.http.encoding import Array, Text, in_base64
from router.api.http.logprobs import finite
from router.api.http.results import Results, Spans, gather
from router.requests.calls import Part
from router.requests.limits import MAX_PROMPTS, within
from router.requests.model import ServedModel
from router.requests.query import Prompt, Query
from router.requests.reading import Span
from router.requests.sampling import truncates
from splitfill.errors import InvalidRequestError
from splitfill.options import Sampling, ScoreOptions, TokenIds


class SglangCustomParams(Body):
    return_top_p_token_ids: bool = False  # slime's name for sampling masks


class SglangSamplingParams(Body):
    max_tokens: Int64 | None = Field(default=128, alias="max_new_tokens")
    min_tokens: Int64 = Field(default=0, alias="min_new_tokens")
    seed: Int64 | None = Field(default=None, alias="sampling_seed")
    include_stop_text: bool = Field(default=False, alias="no_stop_trim")
    stop: str | Many[str] = Field(default=[])
    stop_token_ids: Ids = Field(default=[])
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    n: Int64 = 1
    logit_bias: Biases | None = None
    # Not the checkpoint's defaults: a trainer that names a temperature wants that whole distribution.
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Int64 = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    custom_params: SglangCustomParams | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = Field(default=None, alias="ebnf")

    def sampling(self) -> Sampling:
        alike = {name: getattr(self, name) for name in Sampling.__annotations__ if name in type(self).model_fields}
        alike |= {name: None for name in ("json_schema", "regex", "grammar") if alike[name] == ""}
        if self.ignore_eos:  # to SGLang, every stop token is an EOS
            alike["stop_token_ids"] = ()
        return replace(Sampling(**alike), stop=self.stop or ())


class SglangRequest(Body):
    """In a batch, an option is one value for all prompts or a list with one for each."""

    text: str | Many[str] | None = Field(default=None, description="a string or a list of strings")
    input_ids: Ids | Many[Ids] | None = Field(default=None, description="a list of token ids or a list of such lists")
    sampling_params: SglangSamplingParams | PerPrompt[SglangSamplingParams] = SglangSamplingParams()
    rid: str | Many[str] | None = None
    cache_salt: str | Many[str] = ""
    lora_path: str | PerPrompt[str | None] = Field(default="", description="an adapter's name, or one for each prompt")
    return_logprob: bool | PerPrompt[bool] = False
    logprob_start_len: Int64 | PerPrompt[Int64] = -1
    top_logprobs_num: Int64 | PerPrompt[Int64] = 0
    token_ids_logprob: Ids | Many[Ids] = Field(default=[])
    token_ids_logprob_rows: Many[Ids] | None = None
    return_text_in_logprobs: bool = False
    stream: bool = False


class Sglang(Dialect[SglangRequest]):
    def __init__(self, body: SglangRequest, model: ServedModel) -> None:
        super().__init__(body, model)
        given: Any = body.input_ids if body.text is None else body.text
        if (body.text is None) == (body.input_ids is None):
            raise InvalidRequestError("Give either text or input_ids.")
        batched = isinstance(given, list) and not (given and isinstance(given[0], int))
        self._prompts: list[str | TokenIds] = given if batched else [given]
        within("The number of prompts", len(self._prompts), 1, MAX_PROMPTS)
        if body.token_ids_logprob_rows is not None and (
            batched or body.token_ids_logprob or not body.return_logprob or self._option("logprob_start_len", 0) < 0
        ):
            raise InvalidRequestError(
                "token_ids_logprob_rows needs one prompt, return_logprob and logprob_start_len, "
                "and excludes token_ids_logprob."
            )
        self.offered_id = self._option("rid", 0)
        params = body.sampling_params
        self._sampling = None if isinstance(params, list) else params.sampling()
        self.queries = list(map(self._query, range(len(self._prompts))))
        # Where each prompt's choices begin in the reply.
        self._firsts = list(accumulate((query.sampling.n for query in self.queries), initial=0))
        self._listed = batched or self._firsts[-1] > 1
        self._so_far: dict[int, Results] = {}

    def document(self, results: list[Results]) -> object:
        replies = (self._reply(each, choice) for each in results for choice in sorted(each.outputs))
        return Array([reply] for reply in replies) if self._listed else next(replies)

    def events(self, new: list[Part]) -> Iterable[object]:
        """Each holds all of a choice so far. The last waits for the usage, which it reports."""
        gather(new, self._so_far)
        for index, news in gather(new, {}).items():
            results = self._so_far[index]
            going_on = [choice for choice, output in news.outputs.items() if not output.finish_reason]
            for choice in sorted(results.outputs) if news.usage else going_on:
                place = {"index": self._firsts[index] + choice} if self._listed else {}
                yield self._reply(results, choice) | place

    def prompt_named(self, request_id: str) -> int | None:
        if isinstance(self.body.rid, list):
            return self.body.rid.index(request_id) if request_id in self.body.rid else None
        place = request_id.removeprefix(f"{self.call.id}_")
        is_place = place != request_id and place.isascii() and place.isdigit() and len(place) < 10
        return bisect_right(self._firsts, int(place)) - 1 if is_place else None

    def _option(self, name: str, index: int) -> Any:
        value = getattr(self.body, name)
        if not isinstance(value, list) or (name == "token_ids_logprob" and (not value or isinstance(value[0], int))):
            return value
        if len(value) != len(self._prompts):
            raise InvalidRequestError(f"{name} has {len(value)} entries for {len(self._prompts)} prompts. Match them.")
        return value[index]

    def _query(self, index: int) -> Query:
        option = partial(self._option, index=index)
        params, start, rows = option("sampling_params"), option("logprob_start_len"), self.body.token_ids_logprob_rows
        prompt_scores = output_scores = None
        if option("return_logprob"):
            within("logprob_start_len", start, -1, 2**31)
            scores = ScoreOptions(top_k=option("top_logprobs_num"), named_ids=option("token_ids_logprob"))
            output_scores = replace(scores, mode="tempered")
            if rows is not None:
                prompt_scores = replace(scores, start=start + 1, named_ids_by_position=rows)
            elif start >= 0:
                prompt_scores = replace(scores, start=start)
        if params.custom_params and params.custom_params.return_top_p_token_ids and truncates(params, self.model):
            # slime normalises its own scores over the masks, and compares them with these.
            output_scores = replace(output_scores or ScoreOptions(), mode="sampled", sampling_mask=True)
        return Query(
            [Prompt(self._prompts[index], True)],
            self._sampling or params.sampling(),
            prompt_scores,
            output_scores,
            skip_special_tokens=params.skip_special_tokens,
            cache_salt=option("cache_salt"),
            fills_context=True,
            spares_prompt=True,
            adapter=self.model.adapter(option("lora_path") if self.body.lora_path else None),
        )

    def _reply(self, results: Results, choice: int) -> dict[str, Any]:
        output, usage, place = results.outputs[choice], results.usage, self._firsts[results.index] + choice
        length, finish_reason = output[-1].stop - output[0].start, None
        if output.finish_reason:
            detail = {"length": length} if output.finish_reason == "length" else {"matched": output[-1].stopped_by}
            finish_reason = {"type": output.finish_reason, **({} if output.finish_reason == "abort" else detail)}
        versions = output.weight_versions(output[0].start)
        own_id = self.body.rid[results.index] if isinstance(self.body.rid, list) else None
        meta_info: dict[str, Any] = {
            "id": own_id or (f"{self.call.id}_{place}" if self._listed else self.call.id),
            "finish_reason": finish_reason,
            "prompt_tokens": output[0].start,
            "completion_tokens": length,
            "cached_tokens": usage.cached_tokens if usage else 0,
            "num_retractions": usage.retractions if usage else 0,
            "weight_version": versions[-1]["version"] if versions else usage and usage.weight_version,
            "weight_versions": versions,
        }
        if self._option("return_logprob", results.index):
            meta_info |= self._logprobs(results, output)
        if (scores := self.queries[results.index].output_scores) and scores.sampling_mask:
            offsets = np.cumsum([0, *map(size_of, output.masks)], dtype=np.int32)
            meta_info["top_p_token_ids"] = Text(in_base64(ids_of(mask).tobytes() for mask in output.masks))
            meta_info["top_p_token_offsets"] = Text(in_base64([offsets.tobytes()]))
        return {"text": output.text, "output_ids": output.token_ids, "meta_info": meta_info}

    def _logprobs(self, results: Results, output: Spans) -> Iterator[tuple[str, object]]:
        option = partial(self._option, index=results.index)
        start, named, rows = option("logprob_start_len"), option("token_ids_logprob"), self.body.token_ids_logprob_rows
        prompt = results.prompt.since(start) if start >= 0 else Spans()

        def has_scores(span: Span) -> list[bool]:
            """The first position of the input has none, wherever the input starts."""
            return [span.choice != PROMPT or position > start for position in range(span.start, span.stop)]

        def own(span: Span) -> list[Any]:
            values = span.records["logprobs"] if span.scored else np.zeros(len(span.records), np.float32)
            triples = self._triples(values, span.records["token_ids"])
            return [each if real else (None, *each[1:]) for each, real in zip(triples, has_scores(span), strict=True)]

        def top(span: Span) -> list[Any]:
            return [
                self._triples(record["top_logprobs"], record["top_ids"]) if real else None
                for record, real in zip(span.records, has_scores(span), strict=True)
            ]

        def of_named(span: Span) -> list[Any]:
            entries: list[Any] = []
            for position, (record, real) in enumerate(zip(span.records, has_scores(span), strict=True), span.start):
                ids = real and (rows[position - start - 1] if rows and span.choice == PROMPT else named)
                entries.append(self._triples(record["named_logprobs"][: len(ids)], np.array(ids)) if ids else None)
            return entries

        for side, spans in (("input", prompt), ("output", output)):
            yield f"{side}_token_logprobs", spans.rows(own)
            if option("top_logprobs_num"):
                yield f"{side}_top_logprobs", spans.rows(top)
            if named or rows is not None:
                yield f"{side}_token_ids_logprobs", spans.rows(of_named)

    def _triples(self, logprobs: NDArray[np.float32], ids: NDArray[Any]) -> list[tuple[Any, ...]]:
        vocabulary = self.model.vocabulary if self.body.return_text_in_logprobs else None
        texts = vocabulary.labels[ids].tolist() if vocabulary else [None] * len(ids)
        return list(zip(finite(logprobs), ids.tolist(), texts, strict=True))
