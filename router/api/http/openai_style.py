"""What OpenAI's and vLLM's routes share: their sampling fields, and the frame of their replies."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from pydantic import Field

from router.api.http.bodies import Biases, Body, Ids, Int64, Many
from router.api.http.dialect import Dialect
from router.api.http.encoding import Array
from router.api.http.logprobs import Logprobs
from router.api.http.results import Results, Spans, gather
from router.api.http.structured import ResponseFormat, StructuredOutputs, constraint
from router.requests.calls import Part
from router.requests.limits import MAX_PROMPTS, within
from router.requests.model import ServedModel
from router.requests.prompts import distinct_ids
from router.requests.query import Prompt, Query
from router.requests.sampling import PENALTIES
from splitfill.errors import InvalidRequestError
from splitfill.options import Sampling, ScoreOptions, TokenIds
from splitfill.settings import LogprobsMode


class SamplingFields(Body):
    max_tokens: Int64 | None = 16
    n: Int64 = 1
    best_of: int | None = None
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Biases | None = None
    seed: Int64 | None = None
    min_tokens: Int64 = 0
    ignore_eos: bool = False
    stop_token_ids: Ids = Field(default=[])
    stop: str | Many[str] = Field(default=[], description="a string or a list of strings")
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs_mode: LogprobsMode | None = None
    temper_prompt_logprobs: bool | None = None
    logprob_token_ids: Ids = Field(default=[])
    prompt_logprobs: Int64 | None = None
    prompt_logprob_start: Int64 | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    allowed_token_ids: Ids | None = None
    bad_words: Many[str] = Field(default=[])
    truncate_prompt_tokens: Int64 | None = None
    truncation_side: Literal["left", "right"] = "left"

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError("best_of is not supported. Ask for n choices with logprobs, and pick among them.")
        alike = {name: getattr(self, name) for name in Sampling.__annotations__ if name in SamplingFields.model_fields}
        alike |= {name: defaults.get(name, 0.0) for name in PENALTIES if alike[name] is None}
        if self.seed == -1:  # vLLM's word for none
            alike["seed"] = None
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise InvalidRequestError(
                "allowed_token_ids is empty, so nothing could be drawn. Leave it out to allow all."
            )
        alike["allowed_token_ids"] = self.allowed_token_ids or ()
        alike |= constraint(self.response_format, self.structured_outputs)
        return replace(Sampling(**alike), stop=self.stop or (), include_stop_text=self.include_stop_str_in_output)

    def prompt_scores(self, *other_top_ks: int | None) -> ScoreOptions | None:
        top_ks = [top_k for top_k in (self.prompt_logprobs, *other_top_ks) if top_k is not None]
        if not top_ks:
            return None
        within("The number of alternatives (logprobs, prompt_logprobs)", min(top_ks), 0, float("inf"))
        within("prompt_logprob_start", start := self.prompt_logprob_start or 0, 0, 2**31)
        mode: Any = "tempered" if self.temper_prompt_logprobs else "raw"
        # vLLM counts the row that predicts a token, which is one before the token.
        return ScoreOptions(start=start + 1, top_k=max(top_ks), rank=self.prompt_logprobs is not None, mode=mode)

    def output_scores(self, top_k: int | None) -> ScoreOptions | None:
        if top_k is None:
            if self.logprob_token_ids:
                raise InvalidRequestError("logprob_token_ids needs logprobs. Set it too.")
            return None
        mode: Any = "sampled" if self.logprobs_mode == "processed_logprobs" else "raw"
        return ScoreOptions(top_k=0 if self.logprob_token_ids else top_k, named_ids=self.logprob_token_ids, mode=mode)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CallFields(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: str | None = None
    cache_salt: str = ""
    return_token_ids: bool = False
    return_weight_versions: bool = False


Schema = TypeVar("Schema", bound=CallFields)


class OpenAiStyle(Dialect[Schema]):
    def __init__(self, body: Schema, model: ServedModel, fields: SamplingFields) -> None:
        super().__init__(body, model)
        self.adapter = model.adapter(body.model)
        self.fields = fields
        fields.logprobs_mode = fields.logprobs_mode or model.logprobs_mode
        if fields.temper_prompt_logprobs is None:
            fields.temper_prompt_logprobs = model.temper_prompt_logprobs
        self._introduced: set[int] = set()

    def translate(
        self,
        prompts: Sequence[str | TokenIds],
        prompt_scores: ScoreOptions | None,
        output_scores: ScoreOptions | None,
        add_special_tokens: bool = True,
        return_text: bool = True,
    ) -> None:
        within("The number of prompts", len(prompts) or 1, 1, MAX_PROMPTS)
        self._stop_ids = distinct_ids("stop_token_ids", self.fields.stop_token_ids, self.model)
        query = Query(
            [Prompt(prompt, add_special_tokens) for prompt in prompts],
            self.fields.sampling(self.model.generation_config),
            prompt_scores,
            output_scores,
            return_text,
            self.fields.skip_special_tokens,
            self.body.cache_salt,
            adapter=self.adapter,
            truncate=self.fields.truncate_prompt_tokens,
            truncation_side=self.fields.truncation_side,
        )
        self.queries = [query]

    @abstractmethod
    def head(self) -> dict[str, Any]:
        """The fields that every document and event begins with."""

    @abstractmethod
    def choice(self, results: Results, index: int, output: Spans) -> dict[str, Any]:
        """What the dialect has to say about a choice, or about its new part. It may give its own finish_reason."""

    def document(self, results: list[Results]) -> object:
        choices = Array([choice] for each in results for choice in self.choices(each))
        return self.head() | {"choices": choices, "usage": self.usage()} | self.beside_choices(results[0])

    def events(self, new: list[Part]) -> Iterable[object]:
        for results in gather(new, {}).values():
            head = self.head() | ({"usage": self.usage()} if self.body.stream_options.continuous_usage_stats else {})
            if results.prompt and self.fields.prompt_logprobs is not None and (beside := self.beside_choices(results)):
                yield head | {"choices": []} | beside
            for choice in self.choices(results):
                yield head | {"choices": [choice]} | self.beside_choices(Results(results.index))

    def last_events(self) -> Iterable[object]:
        if self.body.stream_options.include_usage:
            yield self.head() | {"choices": [], "usage": self.usage()}

    def choices(self, results: Results) -> Iterator[dict[str, Any]]:
        for number in self.choices_with_news(results):
            index, output = results.index * self.fields.n + number, results.outputs.get(number, Spans())
            stopped_by = output[-1].stopped_by if output else None
            named_stop = isinstance(stopped_by, str) or stopped_by in self._stop_ids
            own = self.choice(results, index, output)
            ending = {"finish_reason": own.pop("finish_reason", output.finish_reason)}
            ending["stop_reason"] = stopped_by if named_stop else None
            ids = {"token_ids": output.token_ids} if self.body.return_token_ids else {}
            if self.body.return_weight_versions:
                ending["weight_versions"] = output.weight_versions(self.call.jobs[results.index].prompt_length)
            yield {"index": index} | own | ids | ending

    def choices_with_news(self, results: Results) -> Iterable[int]:
        return sorted(results.outputs)

    def beside_choices(self, results: Results) -> dict[str, Any]:
        return self.about_prompt(results, key=-1)

    def about_prompt(self, results: Results, key: int) -> dict[str, Any]:
        """Its new scores and, the first time for this key, all its ids."""
        about: dict[str, Any] = {}
        if self.fields.prompt_logprobs is not None and results.prompt:
            shapes = Logprobs(self.model.vocabulary, self.fields.prompt_logprobs)
            about["prompt_logprobs"] = results.prompt.rows(shapes.by_id)
        if self.body.return_token_ids and key not in self._introduced:
            self._introduced.add(key)
            about["prompt_token_ids"] = self.call.jobs[results.index].tokens.tolist()
        return about
