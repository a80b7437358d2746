"""OpenAI's POST /v1/completions, with vLLM's extensions."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from typing import Any

from pydantic import Field

from common.protocol.jobs import PROMPT
from router.api.http.bodies import Ids, Int64, Many
from router.api.http.logprobs import Logprobs
from router.api.http.openai_style import CallFields, OpenAiStyle, SamplingFields
from router.api.http.results import Results, Spans
from router.requests.model import ServedModel
from router.requests.reading import Span


class CompletionRequest(CallFields, SamplingFields):
    prompt: str | Ids | Many[str] | Many[Ids] = Field(
        description="text, a list of token ids, or a list of either", union_mode="left_to_right"
    )
    echo: bool = False
    logprobs: Int64 | None = None
    add_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False


class Completions(OpenAiStyle[CompletionRequest]):
    def __init__(self, body: CompletionRequest, model: ServedModel) -> None:
        super().__init__(body, model, body)
        prompts: Any = body.prompt
        if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)):
            prompts = [prompts]
        prompt_scores = body.prompt_scores(body.logprobs if body.echo else None)
        output_scores = body.output_scores(body.logprobs)
        self.translate(prompts, prompt_scores, output_scores, add_special_tokens=body.add_special_tokens)
        shapes = partial(Logprobs, model.vocabulary, body.logprobs, as_ids=body.return_tokens_as_token_ids)
        self._of_prompt, self._of_output = shapes(), shapes(body.logprob_token_ids)
        self._offsets: dict[int, int] = defaultdict(int)

    def head(self) -> dict[str, Any]:
        name = f"cmpl-{self.call.id}"
        return {"id": name, "object": "text_completion", "created": self.created, "model": self.model_name}

    def choices_with_news(self, results: Results) -> Iterable[int]:
        shows_prompt = self.body.echo or self.body.prompt_logprobs is not None
        return range(self.body.n) if results.prompt and shows_prompt else sorted(results.outputs)

    def choice(self, results: Results, index: int, output: Spans) -> dict[str, Any]:
        shown, logprobs = Spans(results.prompt + output) if self.body.echo else output, None
        if self.body.logprobs is not None:
            logprobs = {
                "tokens": shown.rows(self._of_output.texts),
                "token_logprobs": shown.rows(self._of_output.own),
                "top_logprobs": shown.rows(self._alternatives),
                "text_offset": shown.rows(self._offsets_of(index)),
            }
        return {"text": shown.text, "logprobs": logprobs} | self.about_prompt(results, key=index)

    def beside_choices(self, results: Results) -> dict[str, Any]:
        return {}

    def _alternatives(self, span: Span) -> list[Any]:
        return (self._of_prompt if span.choice == PROMPT else self._of_output).by_label(span)

    def _offsets_of(self, index: int) -> Callable[[Span], list[int]]:
        def offsets(span: Span) -> list[int]:
            lengths = map(len, span.texts or [""] * len(span.records))
            *starts, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
            return starts

        return offsets
