"""OpenAI's POST /v1/chat/completions, with vLLM's extensions."""

import secrets
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic does not take Python 3.11's

from common.protocol.jobs import PROMPT
from router import work
from router.api.http.bodies import Body, Each, Int64, Many
from router.api.http.logprobs import Logprobs
from router.api.http.openai_style import CallFields, OpenAiStyle, SamplingFields
from router.api.http.results import Results, Spans
from router.api.http.tools import Offer, ToolChoice, offer_of
from router.requests.calls import Part
from router.requests.model import ServedModel
from router.requests.prompts import prompt_tokens, too_long
from router.requests.query import Prompt
from router.requests.reading import Span
from router.text.grammars import grammar_of
from router.text.messages import for_template
from router.text.replies.format import ReplyFormat, Stage
from router.text.replies.grammar import reply_grammar
from router.text.replies.parser import Expected, ReplyParser
from splitfill.errors import InvalidRequestError

_MESSAGE_BYTES = 256


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict):
    """Its other fields, such as `name`, go to the template as they are."""

    role: str
    content: NotRequired[str | Many[Each[dict[str, Any]]] | None]
    tool_calls: NotRequired[Many[Each[dict[str, Any]]] | None]


def _charged(messages: object) -> object:
    work.spend(_MESSAGE_BYTES * len(messages) if isinstance(messages, list) else 0)
    return messages


Messages = Annotated[Many[Annotated[Message, AfterValidator(for_template)]], BeforeValidator(_charged)]


class Conversation(Body):
    messages: Messages = Field(default=[])
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    tools: Many[Each[dict[str, Any]]] = Field(default=[])
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def text(self, model: ServedModel, look: Callable[[str], object]) -> str:
        """`look` may refuse a long conversation by its start."""
        if not self.messages:
            raise InvalidRequestError("The request has no messages. Send at least one.")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError("continue_final_message and add_generation_prompt exclude each other. Drop one.")
        opens_turn = self.add_generation_prompt is not False and not self.continue_final_message
        if not model.chat_template:
            lack = "chat template" if model.vocabulary else "tokenizer.json"
            raise InvalidRequestError(
                f"This model has no {lack}. Use /v1/completions, or start the server with --chat-template."
            )
        efforts = model.reply_format.syntax.efforts if model.reply_format else ()
        if efforts and self.reasoning_effort not in (None, *efforts):
            raise InvalidRequestError(f"For this model, reasoning_effort must be one of {', '.join(efforts)}.")
        effort = model.chat_template.effort_variables(self.reasoning_effort) if self.reasoning_effort else {}
        variables = {"add_generation_prompt": opens_turn} | effort | self.chat_template_kwargs
        render = model.chat_template.render_unfinished if self.continue_final_message else model.chat_template.render
        messages: Any = self.messages
        return render(messages, variables | {"tools": self.tools} if self.tools else variables, look)


class ChatRequest(Conversation, CallFields, SamplingFields):
    max_tokens: Int64 | None = None
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    add_special_tokens: bool = False  # the template writes them
    return_tokens_as_token_ids: bool = False
    tool_choice: ToolChoice = Field(default="auto", description="none, auto, required, or an object that names tools")
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True


class Chat(OpenAiStyle[ChatRequest]):
    def __init__(self, body: ChatRequest, model: ServedModel) -> None:
        super().__init__(body, model, body)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs. Set it to true.")
        if not (body.include_reasoning or body.separate_reasoning):
            raise InvalidRequestError("include_reasoning can be false only if separate_reasoning is true. Drop one.")
        offer = offer_of(body.tools, body.tool_choice, model)
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        scores = body.prompt_scores(), body.output_scores(body.top_logprobs if body.logprobs else None)

        whole = body.truncate_prompt_tokens is None
        if whole and len(body.messages) > model.max_model_len:  # each takes a token at least
            raise too_long(f"The conversation has {len(body.messages)} messages, of at least a token each", model)

        def look(start: str) -> None:
            prompt_tokens(Prompt(start, False), "The start of the conversation", model, may_be_empty=True)

        prompt = body.text(model, look if whole else len)
        self.translate([prompt], *scores, add_special_tokens=body.add_special_tokens)
        form = model.reply_format
        self._parser = self._plan(form, prompt, offer) if form and (form.reasons or offer.tools) else None
        self._parsers: dict[int, ReplyParser] = {}
        as_ids = body.return_tokens_as_token_ids
        self._shapes = Logprobs(model.vocabulary, body.top_logprobs, body.logprob_token_ids, as_ids)
        self._begun: set[int] = set()

    def _plan(self, form: ReplyFormat, prompt: str, offer: Offer) -> ReplyParser | None:
        """Gives the query the grammar of a whole reply, if it needs one. Returns the parser that choices start from."""
        body, query, tools = self.body, self.queries[0], list(offer.tools.values())
        written, stage = form.turn(prompt, is_chat=True)
        if len(written) > self.model.max_model_len and body.truncate_prompt_tokens is None:
            prompt_tokens(Prompt(written, False), "The last message", self.model)  # refuses it before it is parsed
        if body.reasoning_effort == "none" and not body.chat_template_kwargs.keys() & {"thinking", "enable_thinking"}:
            if stage is Stage.REASONING:
                raise InvalidRequestError("This model's chat template always opens reasoning. Drop reasoning_effort.")
            stage = Stage.REASONED if stage is Stage.START else stage
        content = grammar_of(query.sampling)
        one_call = offer.named or not (body.parallel_tool_calls and form.syntax.parallel)
        strict = bool(tools) and (offer.required or bool(content) or any(tool.strict for tool in tools))
        if strict and not form.syntax.call_open:
            raise InvalidRequestError(
                "This model's calls can be parsed but not forced. Use tool_choice 'auto', without strict and "
                "response_format, or start the server with a --response-template that has a syntax."
            )
        if strict or content:
            grammar = reply_grammar(form, stage, content, tools, offer.required, one_call)
            self.queries = [query._replace(reply_grammar=grammar)]
            if grammar == content:  # all of the output is content
                return None
        if not (tools or body.separate_reasoning):
            return None
        verbatim = bool(content) and not offer.required
        return ReplyParser(form, Expected(offer.tools, one_call, strict, verbatim, body.separate_reasoning), written)

    def receive(self, new: list[Part]) -> None:
        if self._parser is None:
            return
        for _, span in new:
            if isinstance(span, Span) and span.choice != PROMPT:
                if (parser := self._parsers.get(span.choice)) is None:
                    parser = self._parsers[span.choice] = self._parser.fork()
                parser.push(span.records["token_ids"].tolist(), span.texts or ())
                if span.finish_reason:
                    parser.finish(by_model=isinstance(span.stopped_by, int))

    def head(self) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self.streams else "chat.completion"
        return {"id": f"chatcmpl-{self.call.id}", "object": kind, "created": self.created, "model": self.model_name}

    def choices(self, results: Results) -> Iterator[dict[str, Any]]:
        if self.streams and not self._begun.issuperset(results.outputs):
            # A choice opens with its role alone. OpenAI's client counts anything else in that event twice.
            yield from super().choices(Results(0, outputs=dict.fromkeys(results.outputs.keys() - self._begun, Spans())))
        yield from super().choices(results)

    def choice(self, results: Results, index: int, output: Spans) -> dict[str, Any]:
        parser = self._parsers.get(index) if output else None
        message = self._message(parser) if parser else {"content": output.text}
        if index not in self._begun:
            self._begun.add(index)
            message = {"role": "assistant"} | message
        logprobs = {"content": output.rows(self._shapes.with_bytes)} if self.body.logprobs else None
        choice = {"delta" if self.streams else "message": message, "logprobs": logprobs}
        has_called = parser and parser.call_count and output.finish_reason == "stop"
        return choice | {"finish_reason": "tool_calls"} if has_called else choice

    def _message(self, parser: ReplyParser) -> dict[str, Any]:
        reasoning, content, calls = parser.take(with_reasoning=self.body.stream_reasoning or not parser.is_reasoning)
        message: dict[str, Any] = {"content": content or (None if calls else "")}
        if reasoning and self.body.include_reasoning:  # DeepSeek's and SGLang's name, and vLLM's
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if calls:
            message["tool_calls"] = [
                ({"index": number} if self.streams else {})
                | {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                for number, call in enumerate(calls, parser.call_count - len(calls))
            ]
        return message
