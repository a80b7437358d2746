"""Multi-item scoring. Each item becomes an ordinary prompt, and the prefix cache computes the context once."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import partial

import numpy as np

from common.protocol.jobs import PROMPT, Job, Lease, Scoring
from common.protocol.records import Columns, Records, Tokens
from router import work
from router.requests.calls import Call
from router.requests.limits import JOB_BYTES, MAX_NAMED_IDS, MAX_PROMPTS, MAX_TOKENS, check_salt, within
from router.requests.model import ServedModel
from router.requests.prompts import checked_ids, prompt_tokens, too_long
from router.requests.query import Item, Lazy, item_of, prompt_of
from router.requests.validation import Prepared
from splitfill.errors import InvalidRequestError
from splitfill.options import TokenIds
from splitfill.results import Usage
from splitfill.v1 import inference_pb2 as pb

_BATCH_BYTES = 1 << 20


def prepare_items(
    request: pb.ScoreItemsRequest, model: ServedModel, call_id: str, arrival_s: float, items: Sequence[Item] = ()
) -> list[Prepared]:
    """`items` are for a request whose own are kept apart from it."""
    items = items or Lazy(item_of, request.items)
    within("The number of items", len(items), 1, MAX_PROMPTS)
    check_salt(salt := request.cache_salt)
    adapter = model.adapter(request.model)
    context, _ = prompt_tokens(prompt_of(request.context), "The context", model, may_be_empty=True)
    # After BOS alone, an item is the start of the text.
    continues = model.vocabulary is not None and not model.vocabulary.special.issuperset(context.tolist())
    read = partial(prompt_tokens, add_special_tokens=False, continues=continues)
    prepared, total, shared_labels = [], 0, None
    for index, item in enumerate(items):
        if len(item.label_ids):
            labels = _labels(item.label_ids, index, model)
        else:
            labels = shared_labels = (
                _labels(request.label_ids, index, model) if shared_labels is None else shared_labels
            )
        own, _ = read(item.continuation, f"Item {index}", model, may_be_empty=bool(labels.size))
        work.spend(JOB_BYTES + context.nbytes)
        if not len(context) and not (labels.size and len(own)):
            raise InvalidRequestError("The context is empty, so nothing predicts an item. Give it at least BOS.")
        # Labels are named ids at the position after the item. Any token can stand there.
        tokens = np.concatenate([context, own, labels[0, :1]])
        whole = f"the context with item {index}" + (" and a label" if labels.size else "")
        if len(tokens) > model.max_model_len:
            raise too_long(f"The length of {whole} is {len(tokens)}", model)
        within("The number of tokens in all items with their context", total := total + len(tokens), 1, MAX_TOKENS)
        scoring = Scoring(Columns(logprob=True, rank=True), start=len(context))
        if labels.size:
            scoring = Scoring(Columns(logprob=True, named=labels.size), start=len(tokens) - 1, named_ids=labels)
        lease = Lease(f"{call_id}-{index:04}", 0)
        job = Job(
            lease, tokens, len(tokens), prompt_scoring=scoring, arrival_s=arrival_s, cache_salt=salt, adapter=adapter
        )
        prepared.append(Prepared(job, None))
    return prepared


def _labels(ids: TokenIds, index: int, model: ServedModel) -> Tokens:
    """As one row of named ids."""
    within("The number of label ids", len(ids), 0, MAX_NAMED_IDS)
    work.spend(4 * len(ids))
    return checked_ids(f"The label_ids of item {index}", ids, model)[None]


async def scored_prompts(call: Call) -> AsyncIterator[tuple[int, Records, Usage]]:
    """Each prompt's index and scores, as soon as they are whole."""
    scored: dict[int, list[Records]] = defaultdict(list)
    async for batch in call.batches(_BATCH_BYTES):
        for index, content in batch:
            if isinstance(content, Usage):
                yield index, np.concatenate(scored.pop(index)), content
            elif content.choice == PROMPT and content.scored:
                scored[index].append(content.records)


async def item_scores(call: Call) -> AsyncIterator[pb.ItemScores]:
    async for each in scored_prompts(call):
        yield _summary(*each)


def _summary(index: int, records: Records, usage: Usage) -> pb.ItemScores:
    item = pb.ItemScores(index=index, usage=pb.Usage(**vars(usage)))
    if "named_logprobs" in (records.dtype.names or ()):
        item.label_logprobs.extend(records["named_logprobs"][0].tolist())
        item.usage.prompt_tokens -= 1  # the stand-in
    else:
        item.token_ids.extend(records["token_ids"].tolist())
        item.logprobs.extend(records["logprobs"].tolist())
        item.total_logprob = float(records["logprobs"].sum(dtype=np.float64))
        item.greedy = bool((records["ranks"] == 1).all())
    return item
