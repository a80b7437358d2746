"""SGLang's POST /v1/score: how likely each label is to follow the query and an item."""

from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from router import work
from router.api.http.bodies import Body, Ids, Many
from router.api.http.dialect import Dialect
from router.api.http.encoding import Array
from router.api.http.logprobs import finite
from router.api.http.rerank import PairScoreRequest, PairScores, has_pairs
from router.api.http.results import Results
from router.requests.calls import Calls, Jobs
from router.requests.items import prepare_items
from router.requests.limits import MAX_NAMED_IDS, MAX_PROMPTS, check_salt, within
from router.requests.model import ServedModel
from router.requests.prompts import checked_ids, too_long
from router.requests.query import Item, Lazy, Prompt
from splitfill.errors import InvalidRequestError
from splitfill.v1 import inference_pb2 as pb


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
    model: str | None = None

    @classmethod
    def form_of(cls, content: dict[str, Any]) -> type[Body]:
        return PairScoreRequest if has_pairs(content) else cls


def either_form(body: LabelScoreRequest | PairScoreRequest, model: ServedModel) -> Dialect[Any]:
    """vLLM has a route of the same name."""
    return PairScores(body, model) if isinstance(body, PairScoreRequest) else LabelScores(body, model)


class LabelScores(Dialect[LabelScoreRequest]):
    def __init__(self, body: LabelScoreRequest, model: ServedModel) -> None:
        super().__init__(body, model)
        self.streams, self.offered_id = False, body.rid
        query: Any = body.query
        items: list[Any] = [body.items] if isinstance(body.items, str) else body.items
        within("The number of items", len(items), 1, MAX_PROMPTS)
        if isinstance(items[0], str) != isinstance(query, str):
            raise InvalidRequestError("query and items must both be text, or both be token ids.")
        if body.temperature != 1 and not body.apply_softmax:
            raise InvalidRequestError("temperature only applies with apply_softmax. Set it to true.")
        check_salt(body.cache_salt)
        # SGLang takes any name. Where it could mean an adapter, the base model's scores must not pass for that one's.
        self.adapter = model.adapter(body.model) if model.may_load_adapters or model.adapters() else ""
        self._request = pb.ScoreItemsRequest(cache_salt=body.cache_salt, model=self.adapter)
        labels: Any = body.label_token_ids
        per_item = bool(labels) and not isinstance(labels[0], int)
        if not all(labels if per_item else [labels]):
            raise InvalidRequestError("A list of label ids is empty. Give at least one.")
        if not per_item:
            within("The number of label ids", len(labels), 0, MAX_NAMED_IDS)
            self._request.label_ids.extend(checked_ids("label_token_ids", labels, model).tolist())
        elif len(labels) != len(items):
            raise InvalidRequestError(f"There are {len(labels)} lists of label ids for {len(items)} items. Match them.")

        def item(index: int) -> Item:
            """Joined before they are tokenized, as SGLang does. The prefix cache still computes the query once."""
            first, second = (items[index], query) if body.item_first else (query, items[index])
            if isinstance(query, str):
                work.borrow(4 * (len(first) + len(second)))
            elif (length := len(first) + len(second)) > model.max_model_len:
                raise too_long(f"The length of the query with item {index} is {length}", model)
            joined = first + second if isinstance(query, str) else [*first, *second]
            return Item(Prompt(joined, True), labels[index] if per_item else ())

        self._items = Lazy(item, range(len(items)))
        self.repeated_bytes = len(items) * (64 + len(query))

    def jobs(self, calls: Calls) -> Jobs:
        return partial(prepare_items, self._request, self.model, items=self._items)

    def document(self, results: list[Results]) -> object:
        logprobs = [each.prompt[-1].records["named_logprobs"][-1] for each in results]
        tokens = self.call.prompt_tokens - len(results)  # each item ends in a stand-in for its labels
        usage = self.usage() | {"prompt_tokens": tokens, "total_tokens": tokens}
        scores = Array([self._probabilities(row)] for row in logprobs)
        raw = Array([finite(row)] for row in logprobs) if self.body.return_token_logprobs else None
        return {"object": "scoring", "model": self.model_name, "scores": scores, "token_logprobs": raw, "usage": usage}

    def _probabilities(self, logprobs: Any) -> Any:
        logprobs = logprobs.astype(np.float64)
        if not self.body.apply_softmax:
            return np.exp(logprobs).tolist()
        weights = np.exp((logprobs - logprobs.max()) / self.body.temperature)
        return (weights / weights.sum()).tolist()
