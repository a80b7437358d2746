"""OpenAI's POST /v1/chat/completions, with vLLM's extensions."""

import contextlib
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field

from router.api.http.bodies import Body, Int64, Many
from router.api.http.logprobs import Logprobs
from router.api.http.openai_style import CallFields, OpenAiStyle, SamplingFields
from router.api.http.results import Results, Spans
from router.requests.validation import ServedModel
from splitfill.errors import InvalidRequestError


class Message(BaseModel):
    """Its other fields, such as `name`, go to the template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Many[dict[str, Any]] | None = None
    tool_calls: Many[dict[str, Any]] | None = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role in ("system", "user"):
            raise InvalidRequestError(f"A {self.role} message has no content. Put its text in the field 'content'.")
        content = self.content or ""
        if isinstance(content, list):
            if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in content):
                raise InvalidRequestError("Only text is supported in a message. Leave out its other parts.")
            content = "\n".join(part["text"] for part in content)
        message = self.model_dump(exclude_none=True, exclude={"content"})
        for call in message.get("tool_calls", ()):  # OpenAI sends arguments as JSON text, and templates want an object
            with contextlib.suppress(KeyError, TypeError, ValueError):
                call["function"]["arguments"] = orjson.loads(call["function"]["arguments"])
        return message | {"content": content}


class Conversation(Body):
    messages: Many[Message] = Field(default=[])
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def text(self, model: ServedModel) -> str:
        if not self.messages:
            raise InvalidRequestError("The request has no messages. Send at least one.")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError("continue_final_message and add_generation_prompt exclude each other. Drop one.")
        opens_turn = self.add_generation_prompt is not False and not self.continue_final_message
        assert model.chat_template
        render = model.chat_template.render_unfinished if self.continue_final_message else model.chat_template.render
        messages = [message.for_template() for message in self.messages]
        return render(messages, {"add_generation_prompt": opens_turn} | self.chat_template_kwargs)


class ChatRequest(Conversation, CallFields, SamplingFields):
    max_tokens: Int64 | None = None
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    add_special_tokens: bool = False  # the template writes them
    return_tokens_as_token_ids: bool = False


class Chat(OpenAiStyle[ChatRequest]):
    def __init__(self, body: ChatRequest, model: ServedModel) -> None:
        super().__init__(body, model, body)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs. Set it to true.")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        scores = body.prompt_scores(), body.output_scores(body.top_logprobs if body.logprobs else None)
        self.translate([body.text(model)], *scores, add_special_tokens=body.add_special_tokens)
        as_ids = body.return_tokens_as_token_ids
        self._shapes = Logprobs(model.vocabulary, body.top_logprobs, body.logprob_token_ids, as_ids)
        self._begun: set[int] = set()

    def head(self) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self.streams else "chat.completion"
        return {"id": f"chatcmpl-{self.call.id}", "object": kind, "created": self.created, "model": self.model.name}

    def choice(self, results: Results, index: int, output: Spans) -> dict[str, Any]:
        message = ({} if index in self._begun else {"role": "assistant"}) | {"content": output.text}
        self._begun.add(index)
        logprobs = {"content": output.rows(self._shapes.with_bytes)} if self.body.logprobs else None
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}
