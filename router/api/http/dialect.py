"""What a dialect is: a body translated to the internal request, and results translated back."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from typing import Generic

from router.api.http.bodies import Schema
from router.api.http.encoding import encode, encode_events, in_slices
from router.api.http.results import SPAN_BYTES, Results, gather
from router.requests.calls import Call, Calls, Jobs, Part
from router.requests.model import ServedModel
from router.requests.query import Query


class Dialect(ABC, Generic[Schema]):
    """One request in a dialect. Subclasses translate it as they are made."""

    queries: list[Query]
    call: Call
    # How much more there is to tokenize than the body holds.
    repeated_bytes = 0
    adapter = ""

    def __init__(self, body: Schema, model: ServedModel) -> None:
        self.body, self.model, self.created = body, model, int(time.time())
        self.streams: bool = getattr(body, "stream", False)
        # The client's name for the request, if the body has one.
        self.offered_id: str | None = getattr(body, "request_id", None)

    @property
    def model_name(self) -> str:
        return self.adapter or self.model.name

    def jobs(self, calls: Calls) -> Jobs:
        return calls.jobs(self.queries)

    @abstractmethod
    def document(self, results: list[Results]) -> object:
        """The plain reply."""

    def receive(self, new: list[Part]) -> None:
        """Sees each batch before it is rendered. Work that is done here does not pile up for a plain reply."""
        return

    def events(self, new: list[Part]) -> Iterable[object]:
        return ()

    def last_events(self) -> Iterable[object]:
        return ()

    def prompt_named(self, request_id: str) -> int | None:
        """The index of the prompt that has this id, in a dialect that gives each its own."""
        return None

    async def reply(self, call: Call) -> AsyncIterator[bytes]:
        self.call, call.prompt_named = call, self.prompt_named
        whole: dict[int, Results] = {}
        async for batch in call.batches(SPAN_BYTES):
            self.receive(batch)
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
