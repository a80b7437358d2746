"""Multi-item scoring. Each item becomes an ordinary prompt, and the prefix cache computes the context once."""

from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

import numpy as np

from common.protocol.jobs import PROMPT, Job, Lease, Scoring
from common.protocol.records import Columns, Records
from router.requests.calls import Call
from router.requests.validation import (
    MAX_NAMED_IDS,
    MAX_PROMPTS,
    MAX_TOKENS,
    Prepared,
    ServedModel,
    check_salt,
    checked_ids,
    prompt_tokens,
    within,
)
from splitfill.errors import InvalidRequestError
from splitfill.results import Usage
from splitfill.v1 import inference_pb2 as pb

_BATCH_BYTES = 1 << 20


def prepare_items(request: pb.ScoreItemsRequest, model: ServedModel, call_id: str, arrival_s: float) -> list[Prepared]:
    within("The number of items", len(request.items), 1, MAX_PROMPTS)
    check_salt(request.cache_salt)
    context, _ = prompt_tokens(request.context, "The context", model, may_be_empty=True)
    # After BOS alone, an item is the start of the text.
    continues = model.vocabulary is not None and not model.vocabulary.special.issuperset(context.tolist())
    read = partial(prompt_tokens, add_special_tokens=False, continues=continues)
    prepared, total = [], 0
    for index, item in enumerate(request.items):
        name, label_ids = f"Item {index}", item.label_ids or request.label_ids
        within("The number of label ids", len(label_ids), 0, MAX_NAMED_IDS)
        labels = checked_ids(f"The label_ids of item {index}", label_ids, model)
        own, _ = read(item.continuation, name, model, may_be_empty=bool(label_ids))
        if not len(context) and not (len(labels) and len(own)):
            raise InvalidRequestError("The context is empty, so nothing predicts an item. Give it at least BOS.")
        # Labels are named ids at the position after the item. Any token can stand there.
        tokens = np.concatenate([context, own, labels[:1]])
        whole = f"the context with item {index}" + (" and a label" if len(labels) else "")
        within(f"The length of {whole}", len(tokens), 1, model.max_model_len)
        within("The number of tokens in all items with their context", total := total + len(tokens), 1, MAX_TOKENS)
        scoring = Scoring(Columns(logprob=True, rank=True), start=len(context))
        if len(labels):
            scoring = Scoring(Columns(logprob=True, named=len(labels)), start=len(tokens) - 1, named_ids=labels[None])
        lease = Lease(f"{call_id}-{index:04}", 0)
        job = Job(
            lease, tokens, len(tokens), prompt_scoring=scoring, arrival_s=arrival_s, cache_salt=request.cache_salt
        )
        prepared.append(Prepared(job, None))
    return prepared


async def item_scores(call: Call) -> AsyncIterator[pb.ItemScores]:
    """Each item's scores, as soon as they are whole."""
    scored: dict[int, list[Records]] = defaultdict(list)
    async for batch in call.batches(_BATCH_BYTES):
        for index, content in batch:
            if isinstance(content, Usage):
                yield _summary(index, np.concatenate(scored.pop(index)), content)
            elif content.choice == PROMPT and content.scored:
                scored[index].append(content.records)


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
