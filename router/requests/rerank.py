"""Reranking. Each document becomes an ordinary prompt, and the prefix cache computes the query once."""

from collections.abc import AsyncIterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from common.protocol.jobs import Job, Lease, Scoring
from common.protocol.records import Columns, Records, Tokens
from router import work
from router.requests.calls import Call
from router.requests.items import scored_prompts
from router.requests.limits import JOB_BYTES, MAX_PROMPTS, MAX_TOKENS, check_salt, within
from router.requests.model import ServedModel
from router.requests.prompts import checked_ids, too_long
from router.requests.validation import Prepared
from splitfill.errors import InvalidRequestError
from splitfill.v1 import inference_pb2 as pb

METHODS = ("yes_no", "query_likelihood")


class Reranking:
    """`asked` has the settings of the public RerankRequest. There is one query, or one for each document."""

    def __init__(self, asked: Any, queries: Sequence[str], documents: Sequence[str], model: ServedModel) -> None:
        if not (model.vocabulary and model.rerank_template):
            raise InvalidRequestError(f"{model.name} has no tokenizer.json, which reranking needs.")
        within("The number of documents", len(documents), 1, MAX_PROMPTS)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequestError(f"There are {len(queries)} queries for {len(documents)} documents. Match them.")
        if not all(map(str.strip, queries)):
            raise InvalidRequestError("The query is empty.")
        if (method := asked.method or METHODS[0]) not in METHODS:
            raise InvalidRequestError(f"method is {method[:100]!r}; it must be {' or '.join(METHODS)}.")
        for name in ("max_tokens_per_doc", "max_tokens_per_query"):
            within(name, getattr(asked, name), 0, float("inf"))
        check_salt(asked.cache_salt)
        self._asked, self._queries, self._documents, self._model = asked, queries, documents, model
        self._vocabulary, self._template = model.vocabulary, model.rerank_template
        self.adapter, self._judges = model.adapter(asked.model), method == "yes_no"
        # "yes" and "no" are named ids at the position after the prompt, so some token must stand there.
        self._stand_ins = 1 if self._judges else 0
        self._form = self._template.judge if self._judges else self._template.likelihood
        if self._judges and not (self._template.yes and self._template.no):
            raise InvalidRequestError("The tokenizer begins yes and no alike. Start the server with --rerank-template.")
        if asked.instruction and "{instruction}" not in self._form.text:
            raise InvalidRequestError("The prompt of this method or --rerank-template has no instruction. Drop it.")
        self._instruction = asked.instruction or self._template.instruction
        # What is tokenized again for each document.
        self.repeated_bytes = len(documents) * (len(self._form.text) + len(self._instruction) + len(queries[0]))

    def jobs(self, call_id: str, arrival_s: float) -> list[Prepared]:
        asked, model = self._asked, self._model
        if self._vocabulary.head(self._instruction, model.max_model_len) != self._instruction:
            raise too_long(f"The instruction has over {model.max_model_len} tokens", model)
        shortened = cache(self._shortened)
        labels = np.array([self._template.yes + self._template.no], np.int32)
        prepared, total = [], 0
        for index, document in enumerate(self._documents):
            tokens, start = self._fitted(shortened(self._queries[index % len(self._queries)]), document)
            within("The number of tokens in all prompts", total := total + len(tokens), 1, MAX_TOKENS)
            work.spend(JOB_BYTES + tokens.nbytes)
            scoring = Scoring(Columns(logprob=True), start=start)
            if self._judges:
                scoring = Scoring(Columns(logprob=True, named=labels.size), start=len(tokens), named_ids=labels)
                tokens = np.append(tokens, labels[0, :1])
            job = Job(
                Lease(f"{call_id}-{index:04}", 0),
                checked_ids(f"Document {index}", tokens, model),
                len(tokens),
                prompt_scoring=scoring,
                arrival_s=arrival_s,
                cache_salt=asked.cache_salt,
                adapter=self.adapter,
            )
            prepared.append(Prepared(job, None))
        return prepared

    def relevance(self, scored: Records) -> float:
        """From 0 to 1."""
        if not self._judges:
            return float(np.exp(scored["logprobs"].mean(dtype=np.float64)))
        logprobs = scored["named_logprobs"][0].astype(np.float64)
        weights = np.exp(logprobs - logprobs.max())
        return float(weights[: len(self._template.yes)].sum() / weights.sum())

    def prompt_tokens(self, call: Call) -> int:
        return call.prompt_tokens - self._stand_ins * len(self._documents)

    async def replies(self, call: Call) -> AsyncIterator[pb.RerankReply]:
        scores, version = [0.0] * len(self._documents), ""
        async for index, scored, usage in scored_prompts(call):
            scores[index], version = self.relevance(scored), usage.weight_version
        best = ranked(scores, self._asked.top_n)
        yield pb.RerankReply(
            results=[pb.RankedDocument(index=index, relevance_score=scores[index]) for index in best],
            usage=pb.Usage(
                prompt_tokens=self.prompt_tokens(call), cached_tokens=call.cached_tokens, weight_version=version
            ),
        )

    def _shortened(self, query: str) -> str:
        half = self._model.max_model_len // 2  # as Cohere does, so that a document has room
        most = min(half, self._asked.max_tokens_per_query or half)
        if not (kept := self._vocabulary.head(query, most)).strip():
            raise InvalidRequestError(f"Cut to {most} token(s), the query is empty. See max_tokens_per_query.")
        return kept

    def _fitted(self, query: str, document: str) -> tuple[Tokens, int]:
        """The prompt with as much of the document as fits, and where the query's tokens start."""
        longest = self._model.max_model_len - self._stand_ins
        room = min(longest, self._asked.max_tokens_per_doc or longest)
        while True:
            kept = self._vocabulary.head(document, room)
            text, places = self._form.fill({"instruction": self._instruction, "query": query, "document": kept})
            literal = [place for _, place in places]
            tokens, cuts = self._vocabulary.encode_around(text, literal, self._form.add_special_tokens)
            if (excess := len(tokens) - longest) <= 0:
                return tokens, int(np.searchsorted(cuts, dict(places)["query"].start, "right"))
            if not kept:
                raise too_long(f"Without a document, the prompt has {len(tokens)} tokens", self._model)
            place = dict(places)["document"]
            # In proportion, since a control token that was spelled out counts once for `head` and often here.
            own = max(1, int(np.count_nonzero((place.start < cuts) & (cuts <= place.stop))))
            room = min(room, own) * max(0, own - excess) // own


def ranked(scores: Sequence[float], top_n: int) -> list[int]:
    """Best first. Ties go to the lower index."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]
