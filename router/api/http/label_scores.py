"""SGLang's POST /v1/score: how likely each label is to follow the query and an item."""

from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from router.api.http.bodies import Body, Ids, Many
from router.api.http.dialect import Dialect, bounded
from router.api.http.encoding import Array
from router.api.http.logprobs import finite
from router.api.http.results import Results
from router.requests.calls import Call, Calls
from router.requests.items import prepare_items
from router.requests.validation import MAX_PROMPTS, ServedModel, within
from splitfill import _messages
from splitfill.errors import InvalidRequestError


class LabelScoreRequest(Body):
    query: str | Ids = Field(description="text or a list of token ids")
    items: str | Many[str] | Many[Ids] = Field(description="text, a list of texts, or a list of lists of token ids")
    label_token_ids: Ids | Many[Ids] = Field(description="a list of token ids, or one such list for each item")
    apply_softmax: bool = False
    temperature: float = Field(default=1.0, gt=0)
    item_first: bool = False
    return_token_logprobs: bool = False
    cache_salt: str = ""
    rid: str | None = None
    model: str | None = None  # SGLang takes any name


class LabelScores(Dialect[LabelScoreRequest]):
    def __init__(self, body: LabelScoreRequest, model: ServedModel) -> None:
        super().__init__(body, model)
        self.streams, self.offered_id = False, body.rid
        query: Any = body.query
        items: list[Any] = [body.items] if isinstance(body.items, str) else body.items
        within("The number of items", len(items), 1, MAX_PROMPTS)
        if type(items[0]) is not type(query):
            raise InvalidRequestError("query and items must both be text, or both be token ids.")
        if body.temperature != 1 and not body.apply_softmax:
            raise InvalidRequestError("temperature only applies with apply_softmax. Set it to true.")
        self._request = _messages.items_request([], [[]] * len(items), body.label_token_ids, cache_salt=body.cache_salt)
        # Joined before they are tokenized, as SGLang does. The prefix cache still computes the query once.
        prompts = (_messages.prompt_message(item + query if body.item_first else query + item, True) for item in items)
        for item, prompt in zip(self._request.items, bounded(prompts), strict=True):
            item.continuation.CopyFrom(prompt)

    async def start(self, calls: Calls, call_id: str) -> Call:
        return await calls.start_prepared(partial(prepare_items, self._request, self.model), call_id)

    def document(self, results: list[Results]) -> object:
        logprobs = [each.prompt[-1].records["named_logprobs"][-1] for each in results]
        tokens = self.call.prompt_tokens - len(results)  # each item ends in a stand-in for its labels
        usage = self.usage() | {"prompt_tokens": tokens, "total_tokens": tokens}
        scores = Array([self._probabilities(row)] for row in logprobs)
        raw = Array([finite(row)] for row in logprobs) if self.body.return_token_logprobs else None
        return {"object": "scoring", "model": self.model.name, "scores": scores, "token_logprobs": raw, "usage": usage}

    def _probabilities(self, logprobs: Any) -> Any:
        logprobs = logprobs.astype(np.float64)
        if not self.body.apply_softmax:
            return np.exp(logprobs).tolist()
        weights = np.exp((logprobs - logprobs.max()) / self.body.temperature)
        return (weights / weights.sum()).tolist()
