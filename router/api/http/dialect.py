"""What a dialect is: a body translated to the internal request, and results translated back."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Generic, TypeVar

from google.protobuf.message import Message
from starlette.exceptions import HTTPException

from router.api.http.bodies import Schema
from router.api.http.encoding import encode, encode_events, in_slices
from router.api.http.results import SPAN_BYTES, Results, gather
from router.requests.calls import Call, Calls, Part
from router.requests.validation import MAX_BODY_BYTES, ServedModel, within
from splitfill.v1 import inference_pb2 as pb

_Message = TypeVar("_Message", bound=Message)


class Dialect(ABC, Generic[Schema]):
    """One request in a dialect. Subclasses translate it as they are made."""

    requests: list[pb.GenerateRequest]
    call: Call

    def __init__(self, body: Schema, model: ServedModel) -> None:
        self.body, self.model, self.created = body, model, int(time.time())
        self.streams: bool = getattr(body, "stream", False)
        # The client's name for the request, if the body has one.
        self.offered_id: str | None = getattr(body, "request_id", None)

    async def start(self, calls: Calls, call_id: str) -> Call:
        return await calls.start(*self.requests, call_id=call_id)

    @abstractmethod
    def document(self, results: list[Results]) -> object:
        """The plain reply."""

    def events(self, new: list[Part]) -> Iterable[object]:
        return ()

    def last_events(self) -> Iterable[object]:
        return ()

    async def reply(self, call: Call) -> AsyncIterator[bytes]:
        self.call = call
        whole: dict[int, Results] = {}
        async for batch in call.batches(SPAN_BYTES):
            if self.streams:
                async for piece in in_slices(encode_events(self.events(batch))):
                    yield piece
            else:
                gather(batch, whole)
        if self.streams:
            rest = encode_events(self.last_events())
        else:
            rest = encode(self.document([whole[index] for index in sorted(whole)]))
        async for piece in in_slices(rest):
            yield piece

    def usage(self) -> dict[str, object]:
        prompt, output = self.call.prompt_tokens, self.call.output_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return {**counts, "prompt_tokens_details": {"cached_tokens": self.call.cached_tokens}}


def check_model(asked: str | None, model: ServedModel) -> None:
    if asked and asked != model.name:
        raise HTTPException(404, f"The model {asked[:200]!r} is not served here. Ask for {model.name!r}.")


def bounded(messages: Iterable[_Message]) -> Iterator[_Message]:
    """For messages that each repeat a part of the body, and so could be far larger than it."""
    size = 0
    for message in messages:
        size += message.ByteSize()
        within("The size in bytes of the request, with shared parts counted for each prompt", size, 0, MAX_BODY_BYTES)
        yield message
