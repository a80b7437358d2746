"""OpenAI's POST /v1/chat/completions, with vLLM's extensions."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic does not take Python 3.11's

from router import work
from router.api.http.bodies import Body, Each, Int64, Many
from router.api.http.json_pieces import load
from router.api.http.logprobs import Logprobs
from router.api.http.openai_style import CallFields, OpenAiStyle, SamplingFields
from router.api.http.results import Results, Spans
from router.requests.model import ServedModel
from router.requests.prompts import prompt_tokens, too_long
from router.requests.query import Prompt
from splitfill.errors import InvalidRequestError

_MESSAGE_BYTES = 256


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict):
    """Its other fields, such as `name`, go to the template as they are."""

    role: str
    content: NotRequired[str | Many[Each[dict[str, Any]]] | None]
    tool_calls: NotRequired[Many[Each[dict[str, Any]]] | None]


def for_template(given: dict[str, Any]) -> dict[str, Any]:
    work.check()
    if len(given) == 2 and isinstance(given.get("content"), str):
        return given
    if given.get("content") is None and given["role"] in ("system", "user"):
        raise InvalidRequestError(f"A {given['role']} message has no content. Put its text in the field 'content'.")
    content = given.get("content") or ""
    if isinstance(content, list) and not all(
        part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    ):
        raise InvalidRequestError("Only text is supported in a message. Leave out its other parts.")
    message = {name: value for name, value in given.items() if value is not None and name != "content"}
    for call in message.get("tool_calls", ()):  # OpenAI sends arguments as JSON text, and templates want an object
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            text = call["function"]["arguments"].encode()
            call["function"]["arguments"] = load(text, len(text), verbatim=True)
    return message | {"content": content}


def _charged(messages: object) -> object:
    work.spend(_MESSAGE_BYTES * len(messages) if isinstance(messages, list) else 0)
    return messages


Messages = Annotated[Many[Annotated[Message, AfterValidator(for_template)]], BeforeValidator(_charged)]


class Conversation(Body):
    messages: Messages = Field(default=[])
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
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
        effort = model.chat_template.effort_variables(self.reasoning_effort) if self.reasoning_effort else {}
        render = model.chat_template.render_unfinished if self.continue_final_message else model.chat_template.render
        messages: Any = self.messages
        return render(messages, {"add_generation_prompt": opens_turn} | effort | self.chat_template_kwargs, look)


class ChatRequest(Conversation, CallFields, SamplingFields):
    max_tokens: Int64 | None = None
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    add_special_tokens: bool = False  # the template writes them
    return_tokens_as_token_ids: bool = False
    tools: Many[Each[dict[str, Any]]] = Field(default=[])
    tool_choice: Literal["none", "auto"] = "auto"


class Chat(OpenAiStyle[ChatRequest]):
    def __init__(self, body: ChatRequest, model: ServedModel) -> None:
        super().__init__(body, model, body)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs. Set it to true.")
        if body.tools:
            if body.tool_choice != "none":
                raise InvalidRequestError(
                    "Tool calls are not parsed. Set tool_choice to 'none', and tools only go to the chat template."
                )
            body.chat_template_kwargs["tools"] = body.tools
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        scores = body.prompt_scores(), body.output_scores(body.top_logprobs if body.logprobs else None)

        whole = body.truncate_prompt_tokens is None
        if whole and len(body.messages) > model.max_model_len:  # each takes a token at least
            raise too_long(f"The conversation has {len(body.messages)} messages, of at least a token each", model)

        def look(start: str) -> None:
            prompt_tokens(Prompt(start, False), "The start of the conversation", model, may_be_empty=True)

        self.translate([body.text(model, look if whole else len)], *scores, add_special_tokens=body.add_special_tokens)
        as_ids = body.return_tokens_as_token_ids
        self._shapes = Logprobs(model.vocabulary, body.top_logprobs, body.logprob_token_ids, as_ids)
        self._begun: set[int] = set()

    def head(self) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self.streams else "chat.completion"
        return {"id": f"chatcmpl-{self.call.id}", "object": kind, "created": self.created, "model": self.model_name}

    def choice(self, results: Results, index: int, output: Spans) -> dict[str, Any]:
        message = ({} if index in self._begun else {"role": "assistant"}) | {"content": output.text}
        self._begun.add(index)
        logprobs = {"content": output.rows(self._shapes.with_bytes)} if self.body.logprobs else None
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}
