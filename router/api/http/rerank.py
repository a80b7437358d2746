"""POST /rerank, in Cohere's and Jina's shape, and vLLM's POST /score, which leaves the scores unsorted."""

from typing import Any, Literal

import numpy as np
from pydantic import Field

from router.api.http.bodies import Body, Int64, Many, PerPrompt
from router.api.http.dialect import Dialect
from router.api.http.encoding import Array
from router.api.http.results import Results
from router.requests.calls import Calls, Jobs
from router.requests.model import ServedModel
from router.requests.rerank import Reranking, ranked
from splitfill.errors import InvalidRequestError

# vLLM has had each of these names for the two sides of a pair.
_QUERIES, _DOCUMENTS = ("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")
_Texts = str | PerPrompt[str] | None


class RankingFields(Body):
    model: str | None = None
    instruction: str = ""
    method: Literal["yes_no", "query_likelihood"] = "yes_no"
    max_tokens_per_doc: Int64 = 0
    max_tokens_per_query: Int64 = 0
    cache_salt: str = ""
    request_id: str | None = None
    use_activation: Literal[True] = True  # vLLM's word for a score from 0 to 1


class RerankRequest(RankingFields):
    query: str
    documents: str | PerPrompt[str | dict[str, Any]] = Field(description="a list of up to 4096 strings or objects")
    top_n: int = Field(default=0, ge=0)
    return_documents: bool = True
    rank_fields: Many[str] = Field(default=["text"], min_length=1, max_length=64)
    max_chunks_per_doc: Literal[1] = 1


class RerankV2Request(RerankRequest):
    max_tokens_per_doc: Int64 = 4096
    return_documents: bool = False


class PairScoreRequest(RankingFields):
    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    text_1: _Texts = None
    text_2: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None


def has_pairs(content: dict[str, Any]) -> bool:
    return any(name in content for name in _QUERIES)


class _Ranking(Dialect[Any]):
    def __init__(self, body: RankingFields, queries: list[str], documents: list[str], model: ServedModel) -> None:
        super().__init__(body, model)
        self._reranking = Reranking(body, queries, documents, model)
        self.adapter, self.repeated_bytes = self._reranking.adapter, self._reranking.repeated_bytes

    def jobs(self, calls: Calls) -> Jobs:
        return self._reranking.jobs

    def scores(self, results: list[Results]) -> list[float]:
        scored = (np.concatenate([span.records for span in each.prompt if span.scored]) for each in results)
        return list(map(self._reranking.relevance, scored))

    def usage(self) -> dict[str, object]:
        tokens = self._reranking.prompt_tokens(self.call)
        return super().usage() | {"prompt_tokens": tokens, "total_tokens": tokens}


class Rerank(_Ranking):
    def __init__(self, body: RerankRequest, model: ServedModel) -> None:
        given: Any = [body.documents] if isinstance(body.documents, str) else body.documents
        self._documents = [{"text": each} if isinstance(each, str) else each for each in given]
        fields = list(dict.fromkeys(body.rank_fields))
        texts = [each if isinstance(each, str) else _text(each, at, fields) for at, each in enumerate(given)]
        super().__init__(body, [body.query], texts, model)

    def document(self, results: list[Results]) -> object:
        scores, usage = self.scores(results), self.usage()

        def entry(index: int) -> dict[str, object]:
            shown = {"document": self._documents[index]} if self.body.return_documents else {}
            return {"index": index, "relevance_score": scores[index]} | shown

        best = Array([entry(index)] for index in ranked(scores, self.body.top_n))
        meta = {"tokens": {"input_tokens": usage["prompt_tokens"], "output_tokens": 0}}
        return {"id": self.call.id, "model": self.model_name, "results": best, "usage": usage, "meta": meta}


class PairScores(_Ranking):
    def __init__(self, body: PairScoreRequest, model: ServedModel) -> None:
        super().__init__(body, _side(body, _QUERIES), _side(body, _DOCUMENTS), model)

    def document(self, results: list[Results]) -> object:
        scores = enumerate(self.scores(results))
        data = Array([{"index": index, "object": "score", "score": score}] for index, score in scores)
        head = {"id": f"score-{self.call.id}", "object": "list", "created": self.created, "model": self.model_name}
        return head | {"data": data, "usage": self.usage()}


def _text(document: dict[str, Any], index: int, fields: list[str]) -> str:
    for name in fields:
        if not isinstance(document.get(name), str):
            raise InvalidRequestError(f"Document {index} has no text in its field {name[:100]!r}. See rank_fields.")
    return str(document[fields[0]]) if len(fields) == 1 else "\n".join(f"{name}: {document[name]}" for name in fields)


def _side(body: PairScoreRequest, names: tuple[str, ...]) -> list[str]:
    given: list[str | list[str]] = [texts for name in names if (texts := getattr(body, name)) is not None]
    if len(given) != 1:
        raise InvalidRequestError(f"Give exactly one of {', '.join(names)}.")
    return [given[0]] if isinstance(given[0], str) else given[0]
